"""The incident that a node's Epilog opens for a job that has left RUNNING without us.

The job's nodes wait for the hook, so it reads only the reservations and blames no node. The daemon
derives the same incident from the fence, and goes on from there.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from slurm_nvl.model.actions import Action
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.incident import Incident, Phase, incident_id
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Reservations, Snapshot
from slurm_nvl.policy.phases import postponements, steps_for
from slurm_nvl.policy.spares.lending import is_borrower
from slurm_nvl.policy.time_left import with_run_of


class EndedJob(NamedTuple):
    """What Slurm tells an epilog."""

    id: str
    user: str
    nodes: frozenset[str]
    reservation: str
    started: int = 0
    failed: bool = True  # and was not ended by Slurm or by us
    left: frozenset[str] = frozenset()  # the nodes that it has lost in swaps


def plan_exit(
    job: EndedJob, held: Reservations, config: Config, now: int, listed: Job | None = None
) -> list[Action]:
    """Return the steps that fence an ended job's nodes. `listed` is the job as Slurm has it now."""
    if listed and (listed.preempted or not listed.batch):
        return []
    if listed and listed.on_nodes and 0 < job.started < listed.started:
        return []  # the Epilog is that of a node which was cut off from an earlier run
    if listed and listed.marks.standby:
        if listed.on_nodes:
            return []  # the Epilog is that of a node which the job has given back
        swaps = listed.marks.swaps
        if swaps.began == job.started:
            job = job._replace(left=swaps.origin - job.nodes)
    if listed and is_borrower(listed, config) and not job.failed:
        return []  # it was evicted
    # If the job was being moved, that fence becomes its recovery's.
    held = replace(held, fences={**held.fences, **held.moves}, moves={})
    incident = _incident(job, held, config, now, listed)
    if incident is None:
        return []
    jobs = {job.id: listed} if listed else {}
    snapshot = Snapshot(now, racks=(), nodes={}, jobs=jobs, reservations=held)
    steps = steps_for(incident, snapshot, config)
    return steps + postponements(incident, snapshot) if listed else steps


def _incident(
    job: EndedJob, reserved: Reservations, config: Config, now: int, listed: Job | None
) -> Incident | None:
    """Return the incident that fences the job, or None if the hook has nothing to do."""
    if config.daemon.observe_only or reserved.pause is not None:
        return None
    old, origin = reserved.fences.get(job.id), job.nodes | job.left
    if old and old.origin == origin and job.reservation != old.name:
        return None  # the daemon was first
    until = now + int(config.recovery.fence_lease)
    # Under maintenance the fence keeps no job out, but it is the only record of where this one ran.
    maintenance = (other.name for other in reserved.foreign.values() if other.maintenance)
    taken = reserved.site_nodes(now, until, but=",".join([job.reservation, *maintenance]))
    for other in reserved.fences.values():
        if other is not old:
            taken |= other.nodes
    nodes = job.nodes - taken or (old.nodes if old else frozenset())
    if not nodes:
        return None
    at_home = any(name in reserved.foreign for name in job.reservation.split(","))
    fence = Fence(job.id, job.user, nodes, origin, now, until)
    if listed:
        fence = with_run_of(replace(listed, started=job.started), fence)
    overlap, unknown = at_home or bool(reserved.partly_reserved), old.unknown if old else ()
    fence = replace(fence, overlap=overlap, unknown=unknown)
    return Incident(
        incident_id(job.id, now),
        Cause.JOB_FAILURE,
        Phase.AWAITING_VERDICT,
        now + config.recovery.give_up_after,  # the job is still ending
        Reason(ReasonCode.JOB_FAILED),
        job.id,
        fences=(fence,),
    )
