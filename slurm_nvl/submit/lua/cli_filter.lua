-- Runs in sbatch, salloc and srun. It hands over the hints that Slurm would not show to
-- job_submit.lua, and sets the segment on a Slurm where that plugin cannot. Whether the job is
-- accepted is still decided by job_submit.lua.

local function say(message)
  io.stderr:write("slurm-nvl: ", message, "\n")
end

local function contents(path)
  -- "r+" first, because that does not wait on a named pipe. A pipe cannot be read again anyway.
  local file = path and (io.open(path, "r+b") or io.open(path, "rb"))
  if not file then return nil end
  local text = file:seek("set") and file:read(2 ^ 26)
  file:close()
  return text
end

local function warn_of_misspelled_variables()
  for name in ("\0" .. (contents("/proc/self/environ") or "")):gmatch("[^%w%p ]+(NVL_[%w_]*)=") do
    if os.getenv(name) and not VARIABLES[name] then
      say(quoted(name) .. " is not a hint, and is ignored: use " .. every_hint("", "variable"))
    end
  end
end

local function number(text)
  local value = tonumber(text or "")
  return value and value > 0 and value < slurm.NO_VAL - 1 and value or nil
end

local function read_job(options)
  local least, most = (options["nodes"] or ""):match("^(%d+)%-?(%d*)$")  -- unset reads "1-0"
  local tasks = number(options["ntasks"])  -- and unset here reads "1"
  if tasks == 1 and not slurm.json_cli_options(options):find('[{,]%s*"ntasks"%s*:') then tasks = nil end
  local nodelist, file = options["nodelist"], options["nodefile"]
  if file or (nodelist and nodelist:find("/", 1, true)) then
    nodelist = (contents(file or nodelist) or ""):gsub("[#*][^\n]*", ""):gsub("%s+", ",")
  end
  return {
    least = most ~= "0" and number(least) or nil,
    most = most ~= "0" and (number(most) or number(least)) or nil,
    segment = number(options["segment"]),
    tasks = tasks,
    tasks_per_node = number(options["ntasks-per-node"]),
    tasks_per_gpu = number(options["ntasks-per-gpu"]) or number(options["ntasks-per-tres"]),
    gpus = count_gpus(options["gpus"], true),
    gpus_per_node = count_gpus(options["gpus-per-node"], true) or count_gpus(options["gres"]),
    gpus_per_socket = options["gpus-per-socket"],
    gpus_per_task = count_gpus(options["gpus-per-task"], true) or count_gpus(options["tres-per-task"]),
    nodelist = nodelist,
    network = options["network"],
  }
end

-- Returns the hints and the fields to add to the handover, or nil after reporting a user's mistake.
local function read_hints(options, component, handover)
  local hints, added = {}, {}
  if handover.wrapped then
    take_handed_over(hints, handover)
    return hints, added
  end
  if component == 0 then warn_of_misspelled_variables() end
  local script = options["type"] == "sbatch" and not options["wrap"] and contents(options["argv"][1])
  local mistake, later = read_script(hints, script or "", component)
  mistake = mistake or read_variables(hints, os.getenv)
  if mistake then return say(mistake) end
  for name, value in pairs(hints) do added[#added + 1] = string.format("%s=%d", name, value) end
  if later then added[#added + 1] = "script" end
  return hints, added
end

-- Slurm gives --signal back as "[R][B]:NAME[@TIME]", or with a number where it knows no name.
local function own_signal(options)
  local flags, name = (options["signal"] or ""):match("^(R?B?):(%w+)")
  name = name or (options["signal"] or ""):match("^%w+")
  local to_script, plain = flags and flags:find("B"), tonumber(name or "")
  if plain then return plain > 0 and plain < TO_SCRIPT and plain + (to_script and TO_SCRIPT or 0) end
  return name and signal_number(name, to_script)
end

-- Slurm carries --extra over to a job's later components, which must not inherit an earlier one's
-- handover. So the value that we last wrote is remembered, beside the one that the user typed.
local written, typed

local function for_a_shell(word)
  return "'" .. tostring(word):gsub("'", "'\\''") .. "'"
end

-- Whether a step is to share its nodes with others, and so must wait for its turn.
local function asks_for_a_share(options)
  local given = slurm.json_cli_options(options)
  return given:find('[{,]%s*"exact"%s*:') or given:find('[{,]%s*"exclusive"%s*:')
    or (contents("/proc/self/cmdline") or ""):find("\0--mem-per-", 1, true)
end

local written_exclude, typed_exclude  -- which Slurm carries over too, in a heterogeneous step

-- Keeps a step of a script that the runner has started on the working nodes: see job/plain_step.py.
local function place_step(options)
  if (tonumber(options["relative"]) or -1) >= 0 then
    say("Slurm cannot keep a step with --relative off this job's standbys: name its nodes with "
      .. "--nodelist, from $SLURM_JOB_NODELIST, or use 'nvl-srun --relative'")
    return slurm.ERROR
  end
  local step = read_job(options)
  local named = step.nodelist or (os.getenv("SLURM_HOSTFILE") and os.getenv("SLURM_JOB_NODELIST"))
  if options["exclude"] ~= written_exclude then typed_exclude = options["exclude"] end
  local words = { step.least or 0, step.most or 0, step.tasks or 0, named or "", typed_exclude or "" }
  for index, word in ipairs(words) do words[index] = for_a_shell(word) end
  local answer = io.popen(string.format("exec %s -I -m slurm_nvl.job.plain_step $PPID %s",
    for_a_shell(settings.python), table.concat(words, " ")))
  local option, nodes, overlap = answer:read("*a"):match("^(%a+) (%S*) (%a*)")
  answer:close()
  if not option then return slurm.ERROR end  -- it has said why
  if written_exclude then options["exclude"] = typed_exclude or "" end
  if nodes ~= "" then options[option] = nodes end
  written_exclude = options["exclude"]
  if overlap ~= "" and not asks_for_a_share(options) then
    options["overlap"] = "set"
    -- Even with --overlap, Slurm finds no CPU whose memory the old step has not taken.
    if os.getenv("SLURM_MEM_PER_CPU") then options["mem"] = "0" end
  end
end

-- A plain srun would put tasks on the standbys. Only a job that may have some is asked about.
local function check_step(options)
  local job = os.getenv("SLURM_JOB_ID") or ""
  local may_have = os.getenv("SLURM_NVL_STANDBY") or os.getenv("NVL_STANDBY")
  if not (may_have and job:find("^%d+$")) or os.getenv("SLURM_NVL_ATTEMPT") then return end
  if (number(options["jobid"]) or tonumber(job)) ~= tonumber(job) then return end
  if (os.getenv("SLURM_NVL_NODES") or ""):match("^%d+") == job then return place_step(options) end
  local given = slurm.json_cli_options(options)
  if TRUTH[(os.getenv("NVL_OFF") or ""):lower()] == 1 or given:find('[{,]%s*"interactive"%s*:') then return end
  local listed = io.popen("squeue --noheader --jobs=" .. job .. " --Format=admin_comment:0 2>/dev/null")
  local marks = read_fields((" " .. listed:read("*a")):match(" nvl:(%S*)"))
  listed:close()
  if not marks.standby then return end
  say("this job has standbys, which srun would use too outside its batch script: "
    .. "start its work with nvl-srun, or use 'nvl-srun --nvl-off' for a step on every node")
  return slurm.ERROR
end

-- Whether the job can lose a node and run on, with no harm to accounting or to its array. The twin
-- of Job.may_resize. By now the options include those of the script and of the environment.
local function may_resize(options)
  return settings.may_resize and not (options["type"] == "sbatch" and options["array"])
end

local function pre_submit(options, component)
  if options["type"] == "srun" and (os.getenv("SLURM_JOB_ID") or number(options["jobid"])) then
    return check_step(options)
  end
  local current = options["extra"]
  if current ~= written then typed = current end
  local handover, text = split_handover(typed)
  local hints, added = read_hints(options, component, handover)
  if not hints then return slurm.ERROR end
  local warns = options["type"] == "sbatch" and own_signal(options)
  if warns then added[#added + 1] = string.format("warns=%d", warns) end
  local limits, wants_standbys = limits_of(options["partition"]), (hints.standby or 0) > 0
  if wants_standbys and options["type"] == "srun" then
    say("a job that srun makes can have no standbys: use --nvl-standby=0, or sbatch or salloc")
    return slurm.ERROR
  end
  local job = not settings.sets_segment and read_job(options)
  local result = job and limits and (wants_standbys or not job.segment) and decide(job, hints, limits)
  local segment = result and not job.segment and result.segment
  if job and (job.segment or segment) then
    added[#added + 1] = string.format("%s=%d", segment and "set" or "own", segment or job.segment)
  end
  local grown = result and add_standbys(job, hints, limits, result).segment
  if grown then segment, added[#added + 1] = grown, "grown" end
  local start = text and typed .. "," or (typed and typed .. " " or "") .. "nvl:"
  written = added[1] and start .. table.concat(added, ",") or typed

  if segment then options["segment"] = string.format("%d", segment) end
  -- Without this, Slurm requeues the job when it loses a node. job_submit.lua cannot set it.
  if wants_standbys and limits and limits.mode == "enforce" and may_resize(options) then
    options["no-kill"] = "set"
  end
  if written ~= current then
    written = written or "nvl:"  -- an option cannot be unset
    options["extra"] = written
  end
end

local site_pre_submit
slurm_cli_setup_defaults, site_pre_submit, slurm_cli_post_submit =
  site_functions("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit")
slurm_cli_pre_submit = chained(site_pre_submit, pre_submit)
return slurm.SUCCESS
