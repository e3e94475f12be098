"""What recoveries and moves share: keeping a fence up, and getting Slurm to start a job in it."""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.actions import Action, SetFence
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job

QUEUED = ("PENDING", "REQUEUED")

_LAUNCH_HOLD = "launch failed requeued held"  # Slurm's own words
_NUDGE_SECONDS = 5


def keep(fence: Fence, old: Fence | None, now: int, config: Config) -> list[Action]:
    """Make the fence so, and renew it once half of its lease is gone."""
    lease = config.recovery.fence_lease
    if fence == old and fence.until - now > lease / 2:
        return []
    return [SetFence(replace(fence, until=now + int(lease)), new=old is None)]


def earliest(job: Job, now: int) -> int:
    """A node refuses a launch in the same second as the requeue."""
    return max(now, job.submitted + 1)


def needs_nudge(job: Job, now: int) -> bool:
    """Slurm's scheduler runs only when an update wakes it, and its tick can come a moment before
    the job's start time. So the job is updated again: each second at first, and then less often.
    """
    return now - job.marks.moved >= (1 if now - job.submitted < _NUDGE_SECONDS else _NUDGE_SECONDS)


def held_on_purpose(job: Job) -> bool:
    return job.priority == 0 and job.reason.replace("_", " ") != _LAUNCH_HOLD


def obstacle(job: Job, config: Config, uncounted: int = 0) -> str | None:
    """Why a job that loses a node is not restarted, leaving so many restarts out of the count."""
    most = config.recovery.max_restarts
    if not job.batch:
        return "it is interactive"
    if not job.requeue:
        return "it may not be requeued"
    if job.marks.restarts - uncounted >= most:
        return f"it has reached the limit of {most} restarts"
    return None
