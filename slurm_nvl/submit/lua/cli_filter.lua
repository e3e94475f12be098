-- In sbatch, salloc and srun, for a Slurm whose job_submit.lua can neither see nor set a segment.
-- It sets the segment and says so in --extra. Refusals and notices are left to the controller.

local function number(text)
  local value = tonumber(text or "")
  return value and value > 0 and value < slurm.NO_VAL16 and value or nil
end

local function read(options)
  local least, most = string.match(options["nodes"] or "", "^(%d+)%-?(%d*)$")
  local tasks = number(options["ntasks"])
  return {
    least = most ~= "0" and number(least) or nil,  -- unset reads "1-0"
    most = number(most),
    segment = number(options["segment"]),
    tasks = tasks ~= 1 and tasks or nil,
    tasks_per_node = number(options["ntasks-per-node"]),
    gpus = count_gpus(options["gpus"], true),
    gpus_per_node = count_gpus(options["gpus-per-node"], true) or count_gpus(options["gres"]),
    gpus_per_task = count_gpus(options["gpus-per-task"], true),
    names_nodes = options["nodelist"] or options["nodefile"],
  }
end

local function pre_submit(options)
  local is_step = options["type"] == "srun" and (os.getenv("SLURM_JOB_ID") or number(options["jobid"]))
  local shape = shape_of(options["partition"])
  if is_step or not shape then return end
  local extra = options["extra"]
  local marks, text = split_marks(extra)
  local job = read(options)
  local result = decide(job, shape, marks)
  if not (job.segment or result.segment) then return end
  local mark = job.segment and string.format("own=%d", job.segment) or "filtered"
  if not job.segment then options["segment"] = string.format("%d", result.segment) end
  options["extra"] = text and extra .. "," .. mark or (extra and extra .. " " or "") .. "nvl:" .. mark
end

local site_pre_submit
slurm_cli_setup_defaults, site_pre_submit, slurm_cli_post_submit =
  site_functions("slurm_cli_setup_defaults", "slurm_cli_pre_submit", "slurm_cli_post_submit")
slurm_cli_pre_submit = chained(site_pre_submit, pre_submit)
return slurm.SUCCESS
