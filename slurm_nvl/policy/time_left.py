"""The time limit of a restart, where the job's own no longer fits.

A requeued job asks for its whole limit again. Before a maintenance window or a deadline it would
then wait, or be ended, although the run that it lost had time to finish.
"""

from __future__ import annotations

import math
from dataclasses import replace

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.snapshot import Job, Snapshot

_MARGIN = 10  # seconds that Slurm may take to start a job that has been let in


def with_run_of(job: Job, fence: Fence) -> Fence:
    """The fence with a record of this run, which Slurm forgets at the requeue."""
    if job.started and math.isfinite(job.time_limit):
        return replace(fence, ran=job.started, limit=int(job.time_limit))
    return replace(fence, ran=0, limit=0)


def time_left(fence: Fence, now: float) -> float:
    """Return the seconds until the lost run would have met its time limit."""
    return fence.ran + fence.limit - now if fence.limit else math.inf


def restart_limit(job: Job, fence: Fence, snapshot: Snapshot) -> float:
    """Return the time limit of the job's next run, in seconds.

    Only a request, or a boundary that the lost run kept to, shortens it. The job then gets the time
    that it had left (to within a minute, as Slurm's limits are whole minutes).
    """
    if not fence.limit:
        return job.time_limit
    homes = snapshot.reservations.home_of(job).split(",")
    boundaries = [
        other.start
        for other in snapshot.reservations.foreign.values()
        if other.whole_nodes and other.name not in homes and other.start > snapshot.now
        if not other.nodes.isdisjoint(fence.origin)
    ]
    end, whole = min([*boundaries, job.deadline or math.inf]), _present_limit(job, fence)
    if fence.asked:  # or a job could keep its nodes for ever, by asking for restarts
        whole = min(whole, max(60, time_left(fence, snapshot.now) // 60 * 60))
    if math.isinf(end) or end < fence.ran + fence.limit - 60:
        return whole
    left = (end - snapshot.now - _MARGIN) // 60 * 60
    return min(whole, left) if left > 0 else whole


def minutes_for(job: Job, fence: Fence, snapshot: Snapshot) -> int:
    """The limit to set as the job is let into its fence, or 0 if it needs no shorter one."""
    limit = restart_limit(job, fence, snapshot)
    return int(limit // 60) if limit < _present_limit(job, fence) else 0


def grown_limit(job: Job, fence: Fence) -> int:
    """Return the minutes to set the job's limit back to if that has grown since its run, or 0.

    At a requeue, Slurm replaces a limit that an administrator has set with its association's
    MaxWall.
    """
    return fence.limit // 60 if fence.limit < job.time_limit < math.inf else 0


def _present_limit(job: Job, fence: Fence) -> float:
    """Return the job's time limit, or that of its last run if that is less."""
    # A limit that came from a QOS is unset by a requeue, and set again only as the job starts.
    return min(job.time_limit, fence.limit or math.inf)
