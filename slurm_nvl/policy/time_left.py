"""The time limit of a restart, where the job's own no longer fits.

A requeued job asks for its whole limit again. Before a maintenance window or a deadline it would
then wait, or be ended, although the run that it lost had time to finish.
"""

from __future__ import annotations

import math

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.snapshot import Job, Snapshot

_MARGIN = 10  # seconds that Slurm may take to start a job that has been let in


def own_limit(job: Job) -> float:
    return 60 * job.marks.limit or job.time_limit


def due_time(job: Job) -> int:
    """For the fence of a job that is running."""
    return int(job.due) if job.started and math.isfinite(job.due) else 0


def restart_limit(job: Job, origin: frozenset[str], due: int, snapshot: Snapshot) -> float:
    """In seconds. `origin` and `due` are the nodes of the lost run, and the end of its limit.

    Only a boundary that the lost run kept to shortens it, so the job gets the time that it had left
    (to within a minute, as Slurm's limits are whole minutes).
    """
    homes = snapshot.reservations.home_of(job).split(",")
    boundaries = [
        other.start
        for other in snapshot.reservations.foreign.values()
        if other.whole_nodes and other.name not in homes and other.start > snapshot.now
        if not other.nodes.isdisjoint(origin)
    ]
    end = min([*boundaries, job.deadline or math.inf])
    if not due or math.isinf(end) or end < due - 60:
        return own_limit(job)
    left = (end - snapshot.now - _MARGIN) // 60 * 60
    return min(own_limit(job), left) if left > 0 else own_limit(job)


def minutes_for(job: Job, fence: Fence, snapshot: Snapshot) -> int:
    """The limit to set as the job is let into its fence, or 0 if it has that already."""
    limit = restart_limit(job, fence.origin, fence.due, snapshot)
    return int(limit // 60) if limit != job.time_limit else 0
