"""When the quota guard (model/guard.py) stands, and over which nodes.

It delays every user's jobs. So it stands only where a node has really failed or an administrator
empties a rack, and for no more than `recovery.quota_hold` in any hour.
"""

from __future__ import annotations

from slurm_nvl.model.actions import Action, DropGuard, Plan, SetGuard
from slurm_nvl.model.causes import Cause, traits_of
from slurm_nvl.model.guard import Guard
from slurm_nvl.model.history import History
from slurm_nvl.model.incident import Incident, Phase
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.restart import shows_trouble

LEASE = 20  # seconds for which a guard outlives the daemon, at most

# A job that has had its signal may requeue itself at any moment.
_AT_RISK = (
    *(Phase.SIGNALLING, Phase.CHECKPOINTING, Phase.REQUEUEING),
    *(Phase.STOPPING, Phase.AWAITING_NODES, Phase.STARTING),
)


def plan_guard(
    incidents: list[Incident], snapshot: Snapshot, config: Config, history: History, plan: Plan
) -> list[Action]:
    """Return the steps that set or drop the guard, which must come before the incidents' own."""
    old, now = snapshot.reservations.guard, int(snapshot.now)
    guarded: dict[str, Incident] = {}
    partitions: set[str] = set()
    ends = now + int(config.recovery.quota_hold) - history.guarded_within_the_hour(now)
    for incident in incidents if now < ends else ():
        is_real = any(shows_trouble(node, snapshot) for node in incident.failed)
        if _at_risk(incident) and (is_real or incident.cause is Cause.EVACUATION):
            rivals = _rivals(incident, snapshot)
            # Behind a guard, rivals wait for nodes and no longer show which limit they had met.
            if rivals or (old and incident.job_id in old.jobs):
                guarded[incident.job_id] = incident
                partitions.update(name for rival in rivals for name in rival.partitions)
    nodes = {name for name, node in snapshot.nodes.items() if node.partitions & partitions}
    if guarded and old:
        nodes |= old.nodes
    nodes -= {node for each in incidents for node in _needed_by(each, snapshot)}
    drop: list[Action] = [DropGuard(old, code=ReasonCode.QUOTA_SAFE)] if old else []
    if not (guarded and nodes):
        return drop
    guard = Guard(frozenset(guarded), frozenset(nodes), min(now + LEASE, ends))
    plan.run_again_at(ends, now)
    same = old and (old.jobs, old.nodes) == (guard.jobs, guard.nodes)
    if old and same and old.until > min(now + LEASE / 2, ends - 1):
        plan.run_again_at(old.until - LEASE / 2, now)
        return []
    first = guarded[min(guarded)]
    new = old is None or old.until <= now  # Slurm lists one that has ended for a while
    step = SetGuard(guard, new, code=ReasonCode.QUOTA_AT_RISK, incident=first)
    return [*drop, step] if new else [step]


def _at_risk(incident: Incident) -> bool:
    """Whether the job needs the guard. Not while it waits for room, which would stall the queue."""
    if not traits_of(incident.cause).keeps_quota or incident.phase not in _AT_RISK:
        return False
    return bool(incident.fences and incident.jobs) and not incident.short


def _rivals(incident: Incident, snapshot: Snapshot) -> list[Job]:
    reservations = snapshot.reservations
    return [
        other
        for other in snapshot.jobs.values()
        if any(map(other.competes_with, incident.jobs))
        if other.id not in reservations.fences and other.id not in reservations.moves
    ]


def _needed_by(incident: Incident, snapshot: Snapshot) -> set[str]:
    """Return the nodes to leave unguarded: even in its fence, a job avoids other reservations."""
    nodes = {node for fence in incident.fences for node in fence.nodes}
    if any(job.marks.topo for job in incident.jobs):
        racks = filter(None, map(snapshot.rack_of.get, nodes))
        return nodes.union(*(rack.nodes for rack in racks))
    return nodes
