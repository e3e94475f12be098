"""What recoveries and moves share: keeping a fence up, and getting Slurm to start a job in it."""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.actions import Action, SetFence
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.reports import asks_for_a_drain, found_suspect
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.loops import limit_reached

_NUDGE_SECONDS = 5


def keep(fence: Fence, old: Fence | None, now: int, config: Config) -> list[Action]:
    """The step that makes Slurm's fence, `old`, equal to this one, or that renews it when due."""
    if fence == old and now < renewal_time(fence, config):
        return []
    return [SetFence(replace(fence, until=now + int(config.recovery.fence_lease)), new=old is None)]


def renewal_time(fence: Fence, config: Config) -> float:
    """When half of its lease is gone."""
    return fence.until - config.recovery.fence_lease / 2


def earliest(job: Job, now: int) -> int:
    """A start time for the job. A node refuses a launch in the same second as the requeue."""
    return max(now, job.submitted + 1)


def needs_nudge(job: Job, now: int) -> bool:
    """Slurm's scheduler runs only when an update wakes it, and its tick can come a moment before
    the job's start time. So the job is updated again: each second at first, and then less often.
    """
    return now >= nudge_time(job, now)


def nudge_time(job: Job, now: int) -> int:
    return job.marks.moved + (1 if now - job.submitted < _NUDGE_SECONDS else _NUDGE_SECONDS)


def restart_obstacle(job: Job, config: Config) -> Reason | None:
    """Why a job that loses a node is not restarted."""
    if not job.batch:
        return Reason(ReasonCode.INTERACTIVE)
    if not job.requeue:
        return Reason(ReasonCode.NO_REQUEUE)
    return limit_reached(job, config)


def old_run_may_work(fence: Fence, snapshot: Snapshot) -> bool:
    """Whether the job is to wait, as a node that is out of reach may still have its tasks at work.

    That lasts no longer than Slurm's own delay after a requeue, of which an expedited job has none.
    """
    job, silences = snapshot.jobs.get(fence.job), snapshot.silences
    if not job or job.marks.expedite or snapshot.now >= job.eligible:
        return False
    return any(node in silences and silences[node].may_work for node in fence.origin)


def shows_trouble(name: str, snapshot: Snapshot) -> bool:
    """Whether Slurm, its checks or the roll call speak against a node. No user's word counts."""
    node = snapshot.nodes.get(name)
    if node is None:
        return False
    reported = asks_for_a_drain(node.comment) or found_suspect(node.comment)
    return bool(reported) or not node.healthy or name in snapshot.silences
