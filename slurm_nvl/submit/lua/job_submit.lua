-- Runs in slurmctld. It refuses unsafe jobs, sets the segment where Slurm allows that, and records
-- the job's marks in its AdminComment. It runs inside the controller's lock, so it does no I/O.
-- A job is changed only after every check, so that an error here leaves it as it was submitted.

local SPARES, RUNNING = "nvl-spares", 1
local SHARED_TOPO, EXCLUSIVE_TOPO_BIT, EXPEDITE_BIT = 4, 16, 45  -- from slurm.h
local USE_WRAPPER = ": submit it with nvl-sbatch, nvl-salloc or nvl-srun"

-- Slurm fills an unset number with one of the two highest values of its width.
local function given(number, unset)
  return number and number > 0 and number < (unset or slurm.NO_VAL) and number or nil
end

local function tell(message)
  slurm.log_user("slurm-nvl: %s", message)
end

-- Plain sbatch rejects our flags, so a refusal that suggests one also says where it goes.
local function refuse(why, suggests_flag)
  if suggests_flag then why = why .. " (flags go to nvl-sbatch, or on a #NVL line of the script)" end
  tell(why)
  return slurm.ERROR
end

-- Whether a list of reservations names the spares, or a fence (which holds nodes for one job).
local function is_ours(reservations)
  local list = "," .. (reservations or "") .. ","
  return list:find(",nvl-fence-", 1, true) or list:find("," .. SPARES .. ",", 1, true)
end

local function default_partition(partitions)
  if not next(settings.partitions) then return nil end  -- every partition has the same limits
  for name, partition in pairs(partitions) do
    if partition.flag_default == 1 then return name end
  end
end

local function read_job(desc, handover)
  local own = handover.own
  if settings.sets_segment and not handover.set then own = given(desc.segment_size, slurm.NO_VAL16) end
  return {
    least = given(desc.min_nodes),
    most = given(desc.min_nodes) and given(desc.max_nodes),
    segment = given(own),
    tasks = given(desc.num_tasks),
    tasks_per_node = given(desc.ntasks_per_node, slurm.NO_VAL16),
    tasks_per_gpu = given(desc.ntasks_per_tres, slurm.NO_VAL16),
    gpus = count_gpus(desc.tres_per_job),
    gpus_per_node = count_gpus(desc.tres_per_node),
    gpus_per_socket = count_gpus(desc.tres_per_socket),
    gpus_per_task = count_gpus(desc.tres_per_task),
    nodelist = desc.req_nodes,
    network = desc.network,
    heterogeneous = given((desc.het_job_offset or -1) + 1),
  }
end

-- Slurm shows the script and the environment only for the first component of a batch job.
local function read_hints(desc, script, handover)
  local hints, mistake, later = {}
  if script and not handover.wrapped then
    local environment = desc.environment
    mistake, later = read_script(hints, script, 0)
    mistake = mistake or read_variables(hints, function(name) return environment[name] end)
    if later and not handover.script then
      mistake = mistake or "the #NVL lines of a later component cannot be read here" .. USE_WRAPPER
    end
  end
  take_handed_over(hints, handover)
  return hints, mistake
end

-- Before Slurm 25.11.2 only the client can set a segment. If it did not set the right one, a job
-- with hints is refused, and any other is accepted with a notice.
local function without_segment(desc, result, hints, handover)
  -- Slurm keeps this job in one rack by itself, and without its marks no rack would open for it.
  if result.one_rack and not handover.set then return result end
  if group_size(hints) or hints["full-rack"] == 1 or hints.off == 1 then
    return refusal("this Slurm cannot honour the hints as they were given%s", USE_WRAPPER)
  end
  slurm.log_info("slurm-nvl: a job of uid %s went through unsegmented, past cli_filter.lua",
    tostring(desc.user_id))
  return { segment = given(handover.set), notice = result.segment and string.format(
    "this job did not get segments of %d nodes, so groups may straddle racks: add --segment=%d",
    result.segment, result.segment) }
end

-- Splits a list of resources into the name of its GPUs, such as "gres/gpu:gb200", and the rest.
local function without_gpus(list)
  local rest, name = {}
  for item in items(list) do
    if is_gpu(item) then name = item:gsub("[:=]%d+[kKmM]?$", ""):gsub("^gres:", "gres/")
    else rest[#rest + 1] = item end
  end
  return table.concat(rest, ","), name
end

-- Before 26.05.5, Slurm looks for a job's whole GPU count in each segment, and so rejects it. Since
-- then it rejects a count that the segments cannot share equally. Asked for by the node, the same
-- GPUs are granted. Steps still bind by task, from the job's environment. Returns the changes, and
-- any notice. A job with standbys asks for a total by the node, so that they get as many.
local function gpus_by_node(desc, job, segment, limits, always)
  local nodes = node_range(job, limits.gpus_per_node)
  -- Its tasks grow with its standbys, and so do their GPUs.
  if always and settings.shares_gpus and not (job.gpus or job.tasks_per_gpu) then return {} end
  if not (always or (nodes and segment and segment < nodes)) then return {} end
  local tasks = job.tasks or (job.gpus and job.tasks_per_gpu and job.gpus * job.tasks_per_gpu)
    or (job.gpus and job.gpus_per_task and math.floor(job.gpus / job.gpus_per_task))
    or nodes * (job.tasks_per_node or 1)
  local tasks_per_node = job.tasks_per_node or math.ceil(tasks / nodes)
  local each = (job.gpus_per_task and job.gpus_per_task * tasks_per_node)
    or (job.gpus and math.ceil(job.gpus / nodes))
    or (job.tasks and job.tasks_per_gpu and math.ceil(tasks_per_node / job.tasks_per_gpu))
  if not each then return {} end
  local total = (job.gpus_per_task and job.gpus_per_task * tasks) or job.gpus
    or math.ceil(tasks / job.tasks_per_gpu)
  if settings.shares_gpus and not always then
    if total % math.floor(nodes / segment) == 0 then return {} end
  elseif not always and each * nodes <= segment * limits.gpus_per_node and not job.gpus_per_task then
    return {}
  end
  local per_job, job_name = without_gpus(desc.tres_per_job)
  local per_task, task_name = without_gpus(desc.tres_per_task)
  local changes = { tres_per_job = per_job, tres_per_task = per_task }
  if not job.gpus_per_node then
    changes.tres_per_node = string.format("%s%s:%d",
      desc.tres_per_node and desc.tres_per_node .. "," or "", job_name or task_name or "gres/gpu", each)
  end
  if job.gpus_per_task or job.tasks_per_gpu then
    changes.num_tasks, changes.ntasks_per_node = tasks, tasks_per_node
    changes.ntasks_per_tres = slurm.NO_VAL16
  end
  return changes, each * nodes > total and not job.gpus_per_node and string.format(
    "its %d GPUs are asked for as %d on each of %d nodes, so that Slurm takes it in segments",
    total, each, nodes)
end

-- Makes the job as large as it is with its standbys, in `changes` and `result`.
local function grow(job, standbys, changes, result)
  local tasks = changes.num_tasks or job.tasks
  result.tasks = tasks and math.floor(tasks / standbys.working) or job.tasks_per_node
  if tasks then
    changes.num_tasks, changes.ntasks_per_node = result.tasks * standbys.allocated, result.tasks
  end
  result.least, result.most = standbys.allocated, standbys.allocated
  result.segment, result.standby, result.full_rack = standbys.segment, standbys.each, nil
end

local function has_bit(flags, bit)
  return math.floor((flags or 0) / 2 ^ bit) % 2 == 1
end

-- Whether the job is to share no rack, which squeue does not show in every case.
local function wants_racks_alone(desc, partitions)
  if desc.shared == SHARED_TOPO then return true end
  for name, partition in pairs(partitions) do
    local asked = desc.partition and ("," .. desc.partition .. ","):find("," .. name .. ",", 1, true)
    if asked or (not desc.partition and partition.flag_default == 1) then
      if has_bit(partition.flags, EXCLUSIVE_TOPO_BIT) then return true end
    end
  end
end

local function admin_comment(desc, result, hints, partitions)
  local kept, group = {}, hints.off ~= 1 and group_size(hints)
  if result.segment then kept[#kept + 1] = string.format("segment=%d", result.segment) end
  for _, name in ipairs({ "standby", "tasks" }) do
    if result[name] then kept[#kept + 1] = string.format("%s=%d", name, result[name]) end
  end
  if result.runner then kept[#kept + 1] = "runner" end
  if group then kept[#kept + 1] = string.format("group=%.0f", group) end
  if result.full_rack then kept[#kept + 1] = "full-rack" end
  for _, hint in ipairs(settings.hints) do
    if hint.marked and hints[hint.name] == 1 then kept[#kept + 1] = hint.name end
  end
  local signal = hints.signal or 0
  if signal % TO_SCRIPT > 0 then
    kept[#kept + 1] = string.format("signal=%d", signal % TO_SCRIPT)
    if signal > TO_SCRIPT then kept[#kept + 1] = "to-script" end
  end
  if wants_racks_alone(desc, partitions) then kept[#kept + 1] = "topo" end
  if has_bit(desc.bitflags, EXPEDITE_BIT) then kept[#kept + 1] = "expedite" end
  if not kept[1] then return nil end
  -- The twin of Marks.__str__ in model/marks.py.
  local sites, ours = desc.admin_comment, "nvl:" .. table.concat(kept, ",")
  local start, members, ending = (sites or ""):match("^(%s*{)(.*)(}%s*)$")
  if start then
    return start .. members .. (members:find("%S") and "," or "") .. '"nvl":" ' .. ours .. ' "' .. ending
  end
  return (sites and sites .. " " or "") .. ours
end

-- Returns the script without the runner's line, which one that was stored by Slurm may have.
local function without_runner(script)
  return (script:gsub("^#![^\n]* slurm_nvl%.job%.runner [^\n]*\n", ""))
end

-- Whether Slurm or pyxis starts the script itself in a container, where there is no runner.
local function starts_in_a_container(desc)
  local environment = desc.environment
  return (desc.container or "") ~= "" or environment.PYXIS_CONTAINER_IMAGE
    or environment._SLURM_SPANK_OPTION_pyxis_container_image
    or environment._SLURM_SPANK_OPTION_pyxis_container_name
end

local function submit(desc, partitions, uid)
  local by_the_daemon = uid == 0 or uid == settings.slurm_uid
  if by_the_daemon and desc.reservation == SPARES and (desc.name or ""):find("^nvl%-test%-") then
    return  -- a test of a spare
  end
  local handover, extra = split_handover(desc.extra)
  local script, on_spares = desc.script, desc.reservation == SPARES
  local hints, mistake = read_hints(desc, script, handover)
  if mistake then return refuse(mistake) end
  if on_spares then
    hints.borrow = 1  -- only the daemon puts jobs on the spares, so this one queues as a borrower
  elseif is_ours(desc.reservation) then
    return refuse("that reservation is not for submitting to: leave --reservation out")
  end
  if hints.borrow == 1 and (desc.requeue == 0 or not script or given((desc.het_job_offset or -1) + 1)) then
    return refuse("a borrower must be a batch job of one component that can be requeued: "
      .. "drop --nvl-borrow")
  end
  local limits = limits_of(desc.partition or default_partition(partitions)) or settings.others
  local job = read_job(desc, handover)
  local result = decide(job, hints, limits)
  if not (settings.sets_segment or result.refusal) and result.segment ~= (handover.own or handover.set) then
    result = without_segment(desc, result, hints, handover)
  end
  if result.refusal then return refuse(result.refusal, result.suggests_flag) end
  local standbys = add_standbys(job, hints, limits, result)
  if standbys.refusal then return refuse(standbys.refusal) end
  if standbys.each and not (settings.sets_segment or handover.grown) then
    return refuse("this Slurm cannot honour the hints as they were given" .. USE_WRAPPER)
  end
  local changes, rounded_up = {}
  if limits.mode == "enforce" then
    changes, rounded_up = gpus_by_node(desc, job, result.segment, limits, standbys.each)
  end
  if standbys.each then grow(job, standbys, changes, result) end
  result.runner = standbys.each and script and not starts_in_a_container(desc)
  if hints.keep == 1 and (job.heterogeneous or (script and starts_in_a_container(desc))) then
    return refuse("a heterogeneous job, or one whose script starts in a container, can have no kept "
      .. "folder: use --nvl-keep=none")
  end
  hints.keep = script and hints.keep  -- an interactive job may have NVL_KEEP from its user's shell
  local own_script = script and without_runner(script)
  changes.script = (result.runner or hints.keep == 1) and settings.runner_line .. own_script
    or own_script ~= script and own_script or nil
  local comment = admin_comment(desc, result, hints, partitions)

  if standbys.each and script then desc.environment.SLURM_NVL_STANDBY = "1" end
  for field, value in pairs(changes) do desc[field] = value end
  if result.least then desc.min_nodes, desc.max_nodes = result.least, result.most end
  if result.least and settings.sets_segment then desc.segment_size = result.segment end
  if extra then desc.extra = extra end
  if on_spares then desc.reservation = "" end
  if hints.borrow == 1 then desc.requeue = 1 end
  -- For agent/stopper.py. It is always set, as a job that this one submits would inherit it.
  if script then desc.environment.SLURM_NVL_REQUEUE = desc.requeue == 0 and "0" or "1" end
  -- These would be those of the job that has submitted this one.
  for _, name in ipairs({ "SLURM_NVL_KEEP", "SLURM_NVL_KEEP_RECORD" }) do
    if script and desc.environment[name] then desc.environment[name] = "" end
  end
  if comment then desc.admin_comment = comment end
  if result.notice and not handover.told then tell(result.notice) end
  if rounded_up then tell(rounded_up) end
  if standbys.notice then tell(standbys.notice) end
end

-- No update changes a job's segment, so a new size must suit the one that it has.
local function check_size(desc, job, marks)
  local limits = limits_of(desc.partition or job.partition)
  local least = given(desc.min_nodes)
    or (job.job_state == RUNNING and desc.req_nodes and count_hosts(desc.req_nodes))
  if not (least and limits) or limits.mode == "off" or marks.off then return end
  local segment, most = marks.segment, given(desc.max_nodes) or least
  for nodes = least, most, segment or most do
    local fits = most <= limits.slice and not marks.group
    if segment then
      local unit = (marks.group or marks["full-rack"]) and 1 or default_unit(nodes, limits.slice)
      fits = nodes % segment == 0 and segment % unit == 0
    end
    if not fits and most > 1 then
      local why = string.format("%d nodes do not suit this job's segments, which cannot change: "
        .. "cancel it and submit it at the new size", nodes)
      if limits.mode == "enforce" then return refuse(why) end
      return tell("advice: " .. why)
    end
    if nodes > least + 16 * (segment or 0) then break end  -- the pattern only repeats from here
  end
end

local function modify(desc, job, _, uid)
  local marks = read_fields((" " .. (job.admin_comment or "")):match(" nvl:(%S*)"))
  local trusted = uid == 0 or uid == settings.slurm_uid
  if marks.standby and not trusted and (given(desc.min_nodes) or desc.req_nodes) then
    return refuse("a job with standbys keeps its size: cancel it and submit it anew")
  end
  -- The daemon takes failed nodes out of a job with standbys.
  local status = not marks.standby and check_size(desc, job, marks) or nil
  if status or trusted then return status end
  if is_ours(desc.reservation) then
    return refuse("only the daemon puts jobs in that reservation: submit with --nvl-borrow")
  end
  if desc.requeue == 0 and marks.borrow then
    return refuse("a borrower must stay able to be requeued: cancel it and submit it anew")
  end
end

local site_submit, site_modify = site_functions("slurm_job_submit", "slurm_job_modify")
slurm_job_submit = chained(site_submit, submit)
slurm_job_modify = chained(site_modify, modify)
return slurm.SUCCESS
