"""What recoveries and moves share: keeping a fence up, and getting Slurm to start a job in it."""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.actions import Action, SetFence
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.reports import asks_for_a_drain, found_suspect
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node, Snapshot
from slurm_nvl.policy.loops import limit_reached

_NUDGE_SECONDS = 5
MISSED_WITHIN = 3  # seconds in which the roll call misses a node, from a time in whole seconds


def keep(fence: Fence, old: Fence | None, now: int, config: Config) -> list[Action]:
    """The step that makes Slurm's fence, `old`, equal to this one, or that renews it when due."""
    if fence == old and now < renewal_time(fence, config):
        return []
    return [SetFence(replace(fence, until=now + int(config.recovery.fence_lease)), new=old is None)]


def renewal_time(fence: Fence, config: Config) -> float:
    """Return when the fence is due for renewal: once half of its lease is gone."""
    return fence.until - config.recovery.fence_lease / 2


def earliest(job: Job, now: int) -> int:
    """Return the job's earliest start. A node refuses a launch in the second of the requeue."""
    return max(now, job.submitted + 1)


def needs_nudge(job: Job, now: int) -> bool:
    """Whether to update the job again, to wake Slurm's scheduler: each second, then less often.

    The scheduler runs only at an update, and its tick can come just before the job's start time.
    """
    return now >= nudge_time(job, now)


def nudge_time(job: Job, now: int) -> int:
    return job.marks.admitted + (1 if now - job.submitted < _NUDGE_SECONDS else _NUDGE_SECONDS)


def restart_obstacle(job: Job, config: Config) -> Reason | None:
    """Return why the job would not be restarted after losing a node, or None if it would."""
    if not job.batch:
        return Reason(ReasonCode.INTERACTIVE)
    if not job.requeue:
        return Reason(ReasonCode.NO_REQUEUE)
    return limit_reached(job, config)


def old_run_may_work(fence: Fence, snapshot: Snapshot) -> bool:
    """Whether the job is to wait, as a node that is out of reach may still have its tasks at work.

    That lasts no longer than Slurm's own delay after a requeue, of which an expedited job has none.
    """
    job = snapshot.jobs.get(fence.job)
    if not job or job.marks.expedite or snapshot.now >= job.eligible:
        return False
    return any(_may_be_at_work(name, snapshot) for name in fence.origin)


def _may_be_at_work(name: str, snapshot: Snapshot) -> bool:
    """Whether old tasks may run on. Slurm does not wait for a cut-off node that is set down."""
    if silence := snapshot.silences.get(name):
        return silence.may_work
    return name in snapshot.nodes and snapshot.now < missed_by(snapshot.nodes[name])


def missed_by(node: Node) -> int:
    """Return when the roll call will know of a node that someone has set down, or else 0."""
    return node.since + MISSED_WITHIN if "down" in node.states and not node.lost else 0


def shows_trouble(name: str, snapshot: Snapshot) -> bool:
    """Whether Slurm, its checks or the roll call speak against a node. No user's word counts."""
    node = snapshot.nodes.get(name)
    if node is None:
        return False
    reported = asks_for_a_drain(node.comment) or found_suspect(node.comment)
    return bool(reported) or not node.healthy or name in snapshot.silences
