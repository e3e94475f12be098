"""Which nodes have failed, and taking them out of service."""

from __future__ import annotations

from slurm_nvl.core.actions import ClearReport, Drain, Plan, SetDown
from slurm_nvl.core.hostlist import fold
from slurm_nvl.core.reports import report_in
from slurm_nvl.core.settings import Config
from slurm_nvl.core.snapshot import Node, Snapshot

REASON_PREFIX = "nvl: "

_LOST = "Not responding"  # Slurm's own words


def plan_drains(snapshot: Snapshot, config: Config, plan: Plan) -> set[str]:
    """Add drains to the plan. Gives every node that counts as failed, drained just now or not."""
    fences = snapshot.reservations.fences.values()
    fenced_for = {node: snapshot.now - fence.since for fence in fences for node in fence.origin}
    overdue = {node for node, age in fenced_for.items() if age >= config.recovery.fault_grace}
    failed: set[str] = set()
    for rack in snapshot.racks:
        nodes = [snapshot.nodes[name] for name in rack.nodes]
        nodes = [node for node in nodes if config.shapes_of(node.partitions)]
        failed |= {node.name for node in nodes if "down" in node.states or _ours(node)}
        faults = {node: fault for node in nodes if (fault := _fault(node, node.name in overdue))}
        fresh = [node for node in faults if _may_drain(node)]
        if len(fresh) > max(len(nodes) // 2, 1):
            plan.notes.append(
                f"not draining {fold(node.name for node in fresh)}: over half of rack {rack.name} "
                "failed at once, so the cause is more likely the rack or the network"
            )
            continue
        failed |= {node.name for node in faults}
        for node in nodes:
            in_use = node.name in snapshot.occupants
            if node in fresh:
                plan.add(Drain(node, REASON_PREFIX + faults[node]))
            elif report_in(node.comment) and (
                _ours(node) or not (in_use or node.name in fenced_for)
            ):
                plan.add(ClearReport(node))
            elif node.name in failed and node.completing and not in_use:
                # One that answers gets time to end the old run, which could disturb the new one.
                stuck = fenced_for.get(node.name, 0) >= config.recovery.stuck_after
                if stuck or (node.name in overdue and "not_responding" in node.states):
                    plan.add(SetDown(node))
    return failed


def _ours(node: Node) -> bool:
    return "drain" in node.states and node.reason.startswith(REASON_PREFIX)


def _may_drain(node: Node) -> bool:
    """False where a drain would overwrite a reason that someone else gave."""
    return node.in_service or ("drain" not in node.states and node.reason == _LOST)


def _fault(node: Node, overdue: bool) -> str | None:
    # A down node that answers again is left to the site's ReturnToService.
    if node.states >= {"down", "not_responding"} and node.reason == _LOST:
        return "lost by Slurm, not responding"
    if overdue and node.completing and "not_responding" in node.states:
        return "not responding since its job failed"
    return report_in(node.comment)
