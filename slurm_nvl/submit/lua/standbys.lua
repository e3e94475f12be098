-- Whether a job may have standbys, and what it then holds. policy/standbys.py does the same.

local function standby_obstacle(job, hints)
  return (hints.off == 1 and "a job with --nvl-off")
    or (hints.borrow == 1 and "a borrower")
    or (hints.movable == 1 and "a movable job")
    or (job.heterogeneous and "a heterogeneous job")
    or (job.nodelist and "a job that names its nodes")
end

-- `result` is that of decide. Returns a table with a refusal, or else a notice and, if the job gets
-- them, `each` (the standbys of a segment), `segment` and `allocated` (with them) and `working`.
local function add_standbys(job, hints, limits, result)
  local each = hints.standby or 0
  if each == 0 or result.refusal then return {} end
  if limits.mode ~= "enforce" then
    return { notice = "this partition sets no segments, so the job gets no standbys" }
  end
  if each > limits.max_standby then
    return refusal("this site allows %s standbys in a segment: use --nvl-standby=%d",
      limits.max_standby > 0 and string.format("at most %d", limits.max_standby) or "no",
      limits.max_standby)
  end
  local obstacle = standby_obstacle(job, hints)
  if obstacle then return refusal("%s can have no standbys: use --nvl-standby=0", obstacle) end
  local nodes, most = node_range(job, limits.gpus_per_node)
  if not nodes or nodes ~= most then
    return refusal("standbys need one node count: give --nodes a single number")
  end
  local segment = math.min(result.segment or nodes, nodes)
  if segment + each > limits.rack then
    return refusal("%d nodes and %d more do not fit a rack of %d: use fewer standbys, or a smaller "
      .. "--segment", segment, each, limits.rack)
  end
  local shares_a_rack = nodes > segment and 2 * (segment + each) <= limits.rack
  if shares_a_rack and (job.network or ""):lower():find("unique-channel-per-segment", 1, true) then
    return refusal("segments in one rack share their standbys, which unique-channel-per-segment "
      .. "forbids: leave that out of --network, or use a larger --segment")
  end
  for _, total in ipairs({ { "tasks", job.tasks or 0 }, { "GPUs", job.gpus or 0 } }) do
    if total[2] % nodes ~= 0 then
      return refusal("a standby must be like every node, and %d nodes cannot share %d %s equally: "
        .. "ask for them by the node", nodes, total[2], total[1])
    end
  end
  local allocated = math.floor(nodes / segment) * (segment + each)
  return { each = each, segment = segment + each, allocated = allocated, working = nodes,
    notice = string.format("with its standbys the job holds %d nodes, and is charged for them all: "
      .. "it works on %d", allocated, nodes) }
end
