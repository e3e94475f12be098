"""Which jobs are to leave a rack that an administrator is emptying. recoveries.py moves them."""

from __future__ import annotations

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.restart import restart_obstacle


def nodes_to_leave(snapshot: Snapshot) -> set[str]:
    closures = snapshot.reservations.closed.values()
    return {node for closure in closures if closure.evacuates for node in closure.nodes}


def obstacle(job: Job, snapshot: Snapshot, config: Config) -> Reason | None:
    """Return why the job stays in such a rack, even if another has room for it."""
    if not config.manages(job.partitions):
        return Reason(ReasonCode.NOT_MANAGED)
    if job.state != "RUNNING" or job.failing or job.preempted:
        return Reason(ReasonCode.JOB_STATE, "ending" if job.state == "RUNNING" else job.state)
    if not job.required.isdisjoint(nodes_to_leave(snapshot)):
        return Reason(ReasonCode.NAMES_NODES)
    return restart_obstacle(job, config)


def evacuees(snapshot: Snapshot, config: Config) -> list[Job]:
    """Return the jobs that are to move, if there is room. A swap or another move ends first."""
    on_nodes = (snapshot.occupants.get(node, ()) for node in nodes_to_leave(snapshot))
    return [
        job
        for job in {job.id: job for jobs in on_nodes for job in jobs}.values()
        if not (job.swaps.leaving or job.id in snapshot.reservations.moves)
        if not obstacle(job, snapshot, config)
    ]


def is_committed(job: Job, fence: Fence | None) -> bool:
    """Whether the job's evacuation goes on in any case: it has had its signal, or has stopped."""
    if not (fence and fence.evacuates):
        return False
    return job.state == "COMPLETING" or job.queued or 0 < job.started < fence.signalled
