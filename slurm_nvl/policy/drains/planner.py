"""Which nodes have failed, and taking them out of service."""

from __future__ import annotations

from slurm_nvl.model.actions import ClearReport, Drain, Plan, SetDown, Trip
from slurm_nvl.model.history import History
from slurm_nvl.model.reports import report_in
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import REASON_PREFIX, Node, Snapshot
from slurm_nvl.policy.drains.guardrails import Guardrails

_LOST = "Not responding"  # Slurm's own words


def plan_drains(snapshot: Snapshot, config: Config, history: History, plan: Plan) -> set[str]:
    """Add drains to the plan, or else the breaker's trip.

    Gives every node that counts as failed, drained just now or not.
    """
    fences = snapshot.reservations.fences.values()
    fenced_for = {node: snapshot.now - fence.since for fence in fences for node in fence.origin}
    overdue = {node for node, age in fenced_for.items() if age >= config.recovery.fault_grace}
    guardrails = Guardrails(config.guardrails, history, snapshot.now)
    failed: set[str] = set()
    for rack in snapshot.racks:
        nodes = [snapshot.nodes[name] for name in rack.nodes]
        nodes = [node for node in nodes if config.manages(node.partitions)]
        busy = {n.name for n in nodes if n.name in snapshot.occupants or n.name in fenced_for}
        failed |= {node.name for node in nodes if node.failed}
        faults = {n: fault for n in nodes if (fault := _fault(n, n.name in overdue, config))}
        # Someone else's drain is new for as long as it would make us restart a job.
        new = {
            node: fault
            for node, fault in faults.items()
            if _may_drain(node) or (node.name in busy and node.name not in failed)
        }
        admitted = guardrails.admit(rack.name, nodes, new)
        failed |= {node.name for node in faults if node in admitted or node not in new}
        for node in nodes:
            if _may_drain(node) and node in new:
                plan.add(*[Drain(node, REASON_PREFIX + new[node])] * (node in admitted))
            elif report_in(node.comment) and (node.drained_by_us or node.name not in busy):
                plan.add(ClearReport(node))
            elif node.name in failed and node.completing and node.name not in snapshot.occupants:
                # One that answers gets time to end the old run, which could disturb the new one.
                stuck = fenced_for.get(node.name, 0) >= config.recovery.stuck_after
                if stuck or (node.name in overdue and "not_responding" in node.states):
                    plan.add(SetDown(node))
    plan.alerts |= {f"rack {rack}": text for rack, text in guardrails.incidents.items()}
    plan.waits = guardrails.settling
    if breach := guardrails.breach():
        plan.stop(Trip(breach))
    return failed


def _may_drain(node: Node) -> bool:
    """False where a drain would overwrite a reason that someone else gave."""
    return node.in_service or ("drain" not in node.states and node.reason == _LOST)


def _fault(node: Node, overdue: bool, config: Config) -> str | None:
    # A down node that answers again is left to the site's ReturnToService.
    if node.states >= {"down", "not_responding"} and node.reason == _LOST:
        return "lost by Slurm, not responding"
    if overdue and node.completing and "not_responding" in node.states:
        return "not responding since its job failed"
    if "drain" in node.states and node.reason.startswith(config.health.fault_reasons):
        return node.reason[:100]
    return report_in(node.comment)
