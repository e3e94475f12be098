-- The rule that picks a job's segment size. policy/segments.py does the same in Python.
-- `settings` is defined at the top of the generated file.

local STRICTNESS = { enforce = 1, advise = 2, off = 3 }
local SMALL = 4  -- nodes. A job that declares nothing is told if its segments are smaller than this

-- The strictest limits among the job's partitions. Nil if it names none, the default partition is
-- not known, and partitions differ.
local function limits_of(partitions)
  partitions = partitions or settings.default_partition
  if not partitions then return not next(settings.partitions) and settings.others or nil end
  local best, best_rank
  for name in items(partitions) do
    local limits = settings.partitions[name] or settings.others
    local rank = (STRICTNESS[limits.mode] * 8192 + limits.slice) * 8192 + limits.gpus_per_node
    if not best or rank < best_rank then best, best_rank = limits, rank end
  end
  return best
end

local function lcm(a, b)
  local x, y = a, b
  while y > 0 do x, y = y, x % y end
  return math.floor(a / x) * b
end

local function group_size(hints)
  if not (hints.tp or hints.cp or hints.ep or hints.etp) then return nil end
  return lcm((hints.tp or 1) * (hints.cp or 1), (hints.etp or hints.tp or 1) * (hints.ep or 1))
end

local function default_unit(nodes, limit)
  local size = 1
  while nodes % (2 * size) == 0 and 2 * size <= limit do size = 2 * size end
  return size
end

local function refusal(...) return { refusal = string.format(...) } end

-- The largest and the smallest valid segment, or nil.
local function valid_segments(case, nodes)
  local unit = case.declared or (case.full_rack and 1) or default_unit(nodes, case.limit)
  if nodes % unit ~= 0 then return nil end
  for size = case.limit - case.limit % unit, unit, -unit do
    if nodes % size == 0 then return size, unit end
  end
end

local function wants_one_rack(case, nodes)
  return not case.declared and case.limit < nodes and nodes <= case.limits.rack
end

local function too_small(case, nodes, segment)
  return not case.declared and nodes > case.limits.rack and segment < math.min(SMALL, case.limit)
end

-- The good node counts on either side, as options. Their segments have `least` nodes.
local function nearest(case, nodes, least)
  local found = {}
  for way = -1, 1, 2 do
    for step = 1, case.limit + 1 do
      local other = nodes + way * step
      local segment = other > 1 and valid_segments(case, other) or 1
      if segment >= (least or 2) and not too_small(case, other, segment)
        and not wants_one_rack(case, other) then
        found[#found + 1] = string.format("-N%d", other)
        break
      end
    end
  end
  return found[1] and table.concat(found, " or ") or "-N1"
end

local function check_own(case, own, asked_full_rack, least, most)
  local limits = case.limits
  if own > limits.rack then
    return refusal("--segment=%d is larger than a rack of %d nodes: use --segment=%d or less, "
      .. "or leave it out", own, limits.rack, limits.slice)
  end
  if case.declared and own % case.declared ~= 0 then
    return refusal("--segment=%d would cut its groups of %d nodes: leave it out, "
      .. "or use a multiple of %d", own, case.declared, case.declared)
  end
  -- Slurm 26.05 ignores a segment that is larger than the job. A list such as 20,32 reaches a
  -- plugin as a range, so any multiple within the range will do.
  if least and least > own and most - most % own < least then
    local below = least - least % own
    return refusal("Slurm needs --segment=%d to divide the node count, which is %d: use -N%d or "
      .. "-N%d, or leave --segment out", own, least, below, below + own)
  end
  return { segment = own, notice = own > limits.slice and not asked_full_rack and string.format(
    "--segment=%d takes a rack's spares, as --nvl-full-rack does", own) or nil }
end

local function with_range_notice(notice, last, most, segment)
  if last == most then return notice end
  return string.format("%sonly sizes that suit segments of %d nodes are kept from the range",
    notice and notice .. "; " or "", segment)
end

-- Such a job most likely wants one NVLink domain, so it is never split.
local function one_rack(case, nodes, most)
  local limits = case.limits
  if not (limits.allow_full_rack and limits.run_one_rack) then
    local result = refusal("%d nodes in one rack leave it too few spares: use -N%d%s, or name a "
      .. "--segment to split the job",
      nodes, case.limit, limits.allow_full_rack and ", add --nvl-full-rack" or "")
    result.suggests_flag = limits.allow_full_rack
    return result
  end
  local notice = string.format("%d nodes run in one rack and take its spares, so the job has no "
    .. "spare to replace a failed node: use -N%d to have one", nodes, case.limit)
  return { segment = nodes, least = nodes, most = nodes, one_rack = true,
    notice = with_range_notice(notice, nodes, most, nodes) }
end

local function choose(case, nodes, most, names_nodes)
  local limits, shaped = case.limits, case.declared or case.full_rack
  if not shaped and most <= limits.slice and (nodes < most or names_nodes) then return {} end
  if wants_one_rack(case, nodes) then return one_rack(case, nodes, most) end
  if names_nodes and not shaped then
    return { notice = "a job that names its nodes gets no segments, so groups may straddle racks" }
  end
  local largest, smallest = valid_segments(case, nodes)
  if not largest then
    return refusal("groups of %d nodes do not tile %d nodes: use %s",
      case.declared, nodes, nearest(case, nodes))
  end
  local crowded = nodes > limits.slice * math.ceil(nodes / limits.rack)
  if largest == 1 and not (crowded and case.declared) then
    return { notice = string.format(
      "%d nodes cannot be cut into equal segments, so groups may straddle racks: consider %s%s",
      nodes, nearest(case, nodes),
      crowded and ". It cannot start beside the spares without --segment=1" or "") }
  end
  local segment = case.declared and limits.smallest and smallest or largest
  -- A plugin can give Slurm a range but no list, so the range ends before the first bad size.
  local any_multiple = shaped or segment % default_unit(2 * segment, case.limit) == 0
  local last = any_multiple and most - most % segment or nodes
  local small = too_small(case, nodes, segment) and string.format(
    "%d nodes allow segments of only %d, so larger groups may straddle racks: consider %s",
    nodes, segment, nearest(case, nodes, math.max(2, math.floor(case.limit / 2)))) or nil
  local whole_racks = nodes > limits.rack and nodes % limits.rack == 0
    and limits.rack % (case.declared or 1) == 0
  if whole_racks and segment < case.limit and limits.allow_full_rack and not case.full_rack then
    small = string.format("%d nodes get segments of %d, which leave each rack its spares: for %d "
      .. "whole racks, add --nvl-full-rack", nodes, segment, math.floor(nodes / limits.rack))
  end
  return { segment = segment, least = nodes, most = last,
    notice = with_range_notice(small, last, most, segment) }
end

local function enforce(job, hints, limits)
  local off, asked_full_rack = hints.off == 1, hints["full-rack"] == 1
  local gpus, group = job.gpus_per_node or limits.gpus_per_node, not off and group_size(hints)
  local case = { limits = limits, declared = group and math.floor(lcm(group, gpus) / gpus),
    full_rack = (asked_full_rack and not off) or (job.segment or 0) > limits.slice }
  case.limit = case.full_rack and limits.rack or limits.slice
  if case.full_rack and not limits.allow_full_rack then
    return refusal("this site keeps spares in every rack: ask for segments of at most %d nodes, "
      .. "without --nvl-full-rack", limits.slice)
  end
  local least, most = node_range(job, limits.gpus_per_node)
  if most == 1 and not job.segment then return {} end
  if case.declared and case.declared > case.limit then
    local fits = case.declared <= limits.rack and limits.allow_full_rack
    local result = refusal("its groups need %.0f nodes together, and a rack offers %d: use smaller "
      .. "groups, %sor add --nvl-off to submit it untouched",
      case.declared, case.limit, fits and "add --nvl-full-rack, " or "")
    result.suggests_flag = true
    return result
  end
  if job.segment then
    local result = check_own(case, job.segment, asked_full_rack, least, most)
    -- Slurm takes a segment only with the node count spelled out.
    if not job.most and limits.mode == "enforce" then result.least, result.most = least, most end
    return result
  end
  if off then return {} end
  if least then return choose(case, least, most, job.nodelist) end
  if case.declared or case.full_rack then
    return refusal("the hints need the job's node count: add --nodes")
  end
  return { notice = (job.tasks or 0) > limits.slice and
    "without a node count it gets no segments, so groups may straddle racks: add --nodes" or nil }
end

-- Returns a table with any of: refusal, suggests_flag (the refusal suggests adding an --nvl- flag),
-- notice, segment, full_rack, one_rack (it is a full-rack job by its size alone), and a new node
-- range `least` to `most`.
local function decide(job, hints, limits)
  if limits.mode == "off" then
    return { segment = job.segment, notice = (group_size(hints) or hints["full-rack"] == 1)
      and "slurm-nvl is off in this partition, so the hints choose no segment" or nil }
  end
  local result = enforce(job, hints, limits)
  if limits.mode == "advise" and result.refusal then
    return { segment = job.segment, notice = "advice: this job would be refused, as " .. result.refusal }
  end
  if limits.mode == "advise" and result.segment ~= job.segment then
    return { notice = string.format("advice: this job would get --segment=%d", result.segment) }
  end
  result.full_rack = (result.segment or 0) > limits.slice
  return result
end
