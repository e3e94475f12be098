-- How many nodes a job asks for. submit/sizes.py does the same in Python.

local function count(text)
  local digits, suffix = (text or ""):lower():match("^(%d+)([km]?)$")
  return digits and tonumber(digits) * (suffix == "k" and 1024 or suffix == "m" and 1048576 or 1)
end

local function is_gpu(item)
  return (item:gsub("^gres[/:]", "") .. ":"):find("^gpu[:=]")
end

-- The total of a list such as "gb200:4" (bare), or the GPUs in "gres/gpu:gb200=4,cpu=8"; or nil.
local function count_gpus(list, bare)
  local total = 0
  for item in items(list) do
    if bare or is_gpu(item) then
      total = total + (count((":" .. item):match("^.*[:=](.*)")) or 1)
    end
  end
  return total > 0 and total or nil
end

-- How many nodes a list such as "a[1-4,7],b1" names.
local function count_hosts(list)
  local total = 0
  for item in items(list and list:gsub("%b[]", function(ranges) return (ranges:gsub(",", ";")) end)) do
    local product = 1
    for ranges in item:gmatch("%b[]") do
      local sum = 0
      for low, high in ranges:gmatch("(%d+)%-?(%d*)") do sum = sum + (tonumber(high) or low) - low + 1 end
      product = product * sum
    end
    total = total + product
  end
  return total
end

local function needed_nodes(job, node_gpus)
  if job.gpus_per_socket then return 0 end
  node_gpus = job.gpus_per_node or node_gpus
  local gpus, per_task, per_gpu = job.gpus or 0, job.gpus_per_task, job.tasks_per_gpu
  local tasks = job.tasks or (per_task and math.floor(gpus / per_task)) or gpus * (per_gpu or 0)
  local function spread(each) return each and math.ceil(tasks / each) or 0 end
  return math.max(math.ceil(gpus / node_gpus), spread(job.tasks_per_node),
    spread(per_gpu and node_gpus * per_gpu),
    spread(per_task and math.max(1, math.floor(node_gpus / per_task))))
end

-- The fewest and the most nodes that the job takes, or nil if it does not say.
local function node_range(job, node_gpus)
  local needed = needed_nodes(job, node_gpus)
  local least, most = job.least, job.most
  if not most then  -- no --nodes, though Slurm may have worked out a least number
    least = math.max(least or 0, needed, count_hosts(job.nodelist))
    if least == 0 then return nil end
    return least, least
  end
  if job.tasks then least, most = math.min(least, job.tasks), math.min(most, job.tasks) end
  return needed <= most and math.max(least, needed) or least, most
end
