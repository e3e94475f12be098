-- In the controller: refuses, sets the segment where Slurm allows that, and records the marks.

local SPARES = "nvl-spares"

-- Slurm fills an unset number with one of the two highest values of its width.
local function given(number, unset)
  return number and number > 0 and number < (unset or slurm.NO_VAL) and number or nil
end

local function refuse(why)
  slurm.log_user("slurm-nvl: %s", why)
  return slurm.ERROR
end

local function is_ours(reservations)
  local list = "," .. (reservations or "") .. ","
  return string.find(list, ",nvl%-fence%-") or string.find(list, "," .. SPARES .. ",", 1, true)
end

local function default_partition(partitions)
  for name, partition in pairs(partitions) do
    if partition.flag_default == 1 then return name end
  end
end

local function read(desc, marks)
  return {
    least = given(desc.min_nodes),
    most = given(desc.max_nodes),
    segment = settings.sets_segment and given(desc.segment_size, slurm.NO_VAL16)
      or tonumber(marks.own or ""),
    tasks = given(desc.num_tasks),
    tasks_per_node = given(desc.ntasks_per_node, slurm.NO_VAL16),
    gpus = count_gpus(desc.tres_per_job),
    gpus_per_node = count_gpus(desc.tres_per_node),
    gpus_per_task = count_gpus(desc.tres_per_task),
    names_nodes = desc.req_nodes,
  }
end

local function submit(desc, partitions)
  local marks, extra = split_marks(desc.extra)
  local on_spares = desc.reservation == SPARES
  local borrow = marks.borrow or on_spares
  if is_ours(desc.reservation) and not on_spares then
    return refuse("that reservation is not for submitting to: leave --reservation out")
  end
  if borrow and (desc.requeue == 0 or not desc.script) then
    return refuse("a borrower must be a batch job that can be requeued: use sbatch, "
      .. "without --no-requeue")
  end
  local shape = shape_of(desc.partition or default_partition(partitions))
  local job = read(desc, marks)
  local result = shape and decide(job, shape, marks) or {}
  if result.refusal then return refuse(result.refusal) end
  if result.segment and not (settings.sets_segment or marks.own or marks.filtered) then
    slurm.log_info("slurm-nvl: a job of uid %s bypassed cli_filter.lua, and has no segment",
      tostring(desc.user_id))
    result = {}
  end

  local kept = {}
  if result.segment then kept[#kept + 1] = string.format("segment=%d", result.segment) end
  if borrow then kept[#kept + 1] = "borrow" end
  if result.full_rack then kept[#kept + 1] = "full-rack" end
  if marks.movable then kept[#kept + 1] = "movable" end
  local comment = (desc.admin_comment and desc.admin_comment .. " " or "") .. "nvl:"

  if result.least then desc.min_nodes, desc.max_nodes = result.least, result.most end
  if result.least and settings.sets_segment then desc.segment_size = result.segment end
  if extra then desc.extra = extra end
  if on_spares then desc.reservation = "" end  -- the daemon lends them, when they are idle
  if borrow then desc.requeue = 1 end
  if kept[1] then desc.admin_comment = comment .. table.concat(kept, ",") end
  if result.notice then slurm.log_user("slurm-nvl: %s", result.notice) end
end

local function modify(desc, job, _, uid)
  if uid == 0 or uid == settings.slurm_uid then return end
  if is_ours(desc.reservation) then
    return refuse("only the daemon puts jobs in that reservation: submit with --nvl-borrow")
  end
  if desc.requeue == 0 and string.find(job.admin_comment or "", "nvl:%S*borrow") then
    return refuse("a borrower must stay able to be requeued: cancel it and submit it anew")
  end
end

local site_submit, site_modify = site_functions("slurm_job_submit", "slurm_job_modify")
slurm_job_submit = chained(site_submit, submit)
slurm_job_modify = chained(site_modify, modify)
return slurm.SUCCESS
