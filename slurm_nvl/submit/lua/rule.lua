-- The segment rule for a job that declares no parallelism: the twin of core/segments.py.
-- `settings` is defined above this text.

local function words(text)
  return string.gmatch(text or "", "[^,]+")
end

-- The tightest rack shape among the job's partitions, or nil if none is managed.
local function shape_of(partitions)
  if not next(settings.partitions) then return settings.rack end
  local best
  for name in words(partitions or settings.default_partition) do
    local shape = settings.partitions[name]
    if shape and (not best or shape.slice < best.slice) then best = shape end
  end
  return best
end

local function unit(nodes, limit)
  local size = 1
  while nodes % (2 * size) == 0 and 2 * size <= limit do size = 2 * size end
  return size
end

local function largest_segment(nodes, limit)
  local step = unit(nodes, limit)
  for size = limit - limit % step, step, -step do
    if nodes % size == 0 then return size end
  end
end

local function nearest(nodes, shape)
  local found = {}
  for direction = -1, 1, 2 do
    for step = 1, shape.slice + 1 do
      local other = nodes + direction * step
      if other > 1 and largest_segment(other, shape.slice) > 1
        and (other <= shape.slice or other > shape.nodes) then
        found[#found + 1] = string.format("-N%d", other)
        break
      end
    end
  end
  return found[1] and table.concat(found, " or ") or "-N1"
end

-- The total of a list such as "4", "gb200:4" or "gres/gpu:gb200=4,cpu=8", or nil.
local function count_gpus(text, bare)
  local total
  for item in words(text) do
    if bare or string.find(item .. ":", "^gres[/:]gpu[:=]") or string.find(item .. ":", "^gpu:") then
      total = (total or 0) + (tonumber(string.match(":" .. item, "[:=](%d+)$") or "") or 1)
    end
  end
  return total ~= 0 and total or nil
end

local function implied_nodes(job, shape)
  local gpus_per_node = job.gpus_per_node or shape.gpus_per_node
  if job.tasks and (job.tasks_per_node or job.gpus_per_task) then
    local per_node = job.tasks_per_node or math.max(1, math.floor(gpus_per_node / job.gpus_per_task))
    return math.ceil(job.tasks / per_node)
  end
  return job.gpus and math.ceil(job.gpus / gpus_per_node)
end

local function check_own(job, shape, marks)
  local own = job.segment
  if own <= shape.slice then return { segment = own } end
  if not settings.allow_full_rack then
    return { refusal = string.format(
      "this site keeps spares in every rack: ask for segments of at most %d nodes", shape.slice) }
  end
  if own > shape.nodes then
    return { refusal = string.format(
      "--segment=%d is larger than a rack of %d nodes: use --segment=%d or less, or leave it out",
      own, shape.nodes, shape.slice) }
  end
  return { segment = own, full_rack = true, notice = not marks["full-rack"] and string.format(
    "--segment=%d takes a rack's spares, as --nvl-full-rack does", own) }
end

-- Gives any of: refusal, notice, segment, full_rack, and the node range `least` to `most`.
local function decide(job, shape, marks)
  if job.segment then return check_own(job, shape, marks) end
  local nodes = job.least or implied_nodes(job, shape)
  local most = job.least and job.most or nodes
  if marks.off or not nodes or most == 1 or (nodes < most and most <= shape.slice) then
    return {}
  end
  if shape.slice < nodes and nodes <= shape.nodes then
    return { refusal = string.format(
      "%d nodes in one rack leave it too few spares: use -N%d%s, or name a --segment to split the job",
      nodes, shape.slice, settings.allow_full_rack and ", add --nvl-full-rack to nvl-sbatch" or "") }
  end
  local segment = largest_segment(nodes, shape.slice)
  if segment == 1 then
    local crowded = nodes > shape.slice * math.ceil(nodes / shape.nodes)
    return { notice = string.format(
      "%d nodes cannot be cut into equal segments, so groups may straddle racks: consider %s%s",
      nodes, nearest(nodes, shape),
      crowded and ". It cannot start beside the spares without --segment=1" or "") }
  end
  if job.names_nodes and segment < nodes then
    return { notice = "a job that names its nodes gets no segments, so groups may straddle racks" }
  end
  local last = nodes
  if segment % unit(2 * segment, shape.slice) == 0 then
    last = most - most % segment  -- every multiple of this segment is valid
  end
  return { segment = segment, least = nodes, most = last, notice = last < most and string.format(
    "only sizes that suit segments of %d nodes are kept from the range", segment) }
end

-- The wrapper and the filter reach the controller through a last word of --extra: "nvl:a,b=1".
local function split_marks(extra)
  local text, listed = string.match(" " .. (extra or ""), "^(.*) nvl:(%S*)$")
  local marks = {}
  for item in words(listed) do
    marks[string.match(item, "^[^=]*")] = tonumber(string.match(item, "=(%d%d?%d?%d?)$") or "") or true
  end
  return marks, text and string.sub(text, 2)
end

-- Runs the site's own plugin, if `slurm-nvl init` found one, and gives its functions.
local function site_functions(...)
  local found = {}
  if settings.site_plugin then dofile(settings.site_plugin) end
  for _, name in ipairs({ ... }) do
    found[#found + 1] = settings.site_plugin and _G[name] or function() return slurm.SUCCESS end
  end
  return (table.unpack or unpack)(found)
end

-- The site's function, then ours. An error of ours is logged, and the job goes through.
local function chained(sites, ours)
  return function(...)
    local status = sites(...)
    if type(status) == "number" and status ~= slurm.SUCCESS then return status end
    local ok, result = pcall(ours, ...)
    if ok then return result or slurm.SUCCESS end
    slurm.log_error("slurm-nvl left a job unchanged: %s", tostring(result))
    return slurm.SUCCESS
  end
end
