"""The incident that the controller's hook opens for a job that has just failed.

The job's nodes wait for the hook, so it reads only the reservations and blames no node. The daemon
derives the same incident from the fence, and goes on from there.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from slurm_nvl.model.actions import Action
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.incident import Cause, Incident, Phase, incident_id
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Reservations, Snapshot
from slurm_nvl.policy.phases import steps_for


class EndedJob(NamedTuple):
    """What Slurm tells an epilog."""

    id: str
    user: str
    nodes: frozenset[str]
    reservation: str


def plan_exit(job: EndedJob, held: Reservations, config: Config, now: int) -> list[Action]:
    # If the job was being moved, that fence becomes its recovery's.
    held = replace(held, fences={**held.fences, **held.moves}, moves={})
    incident = _incident(job, held, config, now)
    snapshot = Snapshot(now, racks=(), nodes={}, jobs={}, reservations=held)
    return steps_for(incident, snapshot, config) if incident else []


def _incident(job: EndedJob, held: Reservations, config: Config, now: int) -> Incident | None:
    """None if there is nothing for the hook to do."""
    if config.daemon.observe_only or held.pause is not None:
        return None
    old = held.fences.get(job.id)
    if old and old.origin == job.nodes and job.reservation != old.name:
        return None  # the daemon was first
    until = now + int(config.recovery.fence_lease)
    # In a closed rack the fence keeps no job out, but it is the only record of where this one ran.
    closures = {closure.name for closure in held.closed.values()}
    sites = replace(held, foreign={n: r for n, r in held.foreign.items() if n not in closures})
    taken = sites.site_nodes(now, until, but=job.reservation)
    for other in held.fences.values():
        if other is not old:
            taken |= other.nodes
    nodes = job.nodes - taken or (old.nodes if old else frozenset())
    if not nodes:
        return None
    overlap, unknown = job.reservation in held.foreign, old.unknown if old else ()
    fence = Fence(job.id, job.user, nodes, job.nodes, now, until, overlap=overlap, unknown=unknown)
    return Incident(
        incident_id(job.id, now),
        Cause.JOB_FAILURE,
        Phase.AWAITING_VERDICT,
        now + config.recovery.give_up_after,  # the job is still ending
        Reason(ReasonCode.JOB_FAILED),
        job.id,
        fences=(fence,),
    )
