"""Making drains and a recovery's first steps again, if a controller died before it saved them.

Slurm saves its state every five seconds. A requeue ends the job's processes at once, so the next
controller may find a job that is dead, with no fence or only an Epilog's, and with its failed node
in service or its request for a restart gone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from slurm_nvl.model.actions import Action, Assign, Drain, DropFence, Plan, Requeue, SetFence
from slurm_nvl.model.causes import Cause, reason_for
from slurm_nvl.model.fence import PREFIX, Fence, read_fence
from slurm_nvl.model.history import History, UnsavedDrain, UnsavedFence
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.recovery.successors import released_by

_SAVED_WITHIN = 10  # seconds
# Seconds for which a job whose start was lost waits. Slurm ends the forgotten run once its nodes
# have registered, and a new run that is launched there meanwhile can be killed along with it.
_ORPHAN_ENDS_WITHIN = 30


def record(done: Action, plan: Plan, snapshot: Snapshot, history: History) -> bool:
    """Remember a step that a controller's crash could lose. Return whether to save the history."""
    if isinstance(done, Drain):
        now = int(snapshot.now)
        history.unsaved_drains[done.node.name] = UnsavedDrain(now, done.reason, seen=now)
        return False  # the pass's own save will do, as the node too reports a fault that was lost
    if isinstance(done, Assign) and done.start_at and done.reservation.startswith(PREFIX):
        history.unsaved_starts[done.job.id] = done.marks.admitted
        return False
    if isinstance(done, DropFence):
        return history.unsaved.pop(done.fence.job, None) is not None
    if isinstance(done, Requeue) and (unsaved := history.unsaved.get(done.job.id)):
        history.unsaved[done.job.id] = replace(unsaved, requeued=done.job.started)
        return True
    if not (isinstance(done, SetFence) and done.fence.has_a_cause):
        return False
    fence = done.fence
    blamed = (snapshot.nodes[name] for name in fence.failed if name in snapshot.nodes)
    drains = {node.name: node.reason for node in blamed if node.drained_by_us}
    for step in plan.actions:
        if isinstance(step, Drain) and step.node.name in fence.failed:
            drains[step.node.name] = step.reason
    now, earlier = int(snapshot.now), history.unsaved.get(fence.job)
    requeued = earlier.requeued if earlier else 0
    history.unsaved[fence.job] = UnsavedFence(
        now, fence.user, fold(fence.nodes), fence.overlap, fence.comment, drains, requeued
    )
    return True


def take_lost_steps(
    snapshot: Snapshot, config: Config, history: History, controller_start: Callable[[], int]
) -> list[Action]:
    """Return the steps that a controller's crash has lost, once each."""
    _note_lost_starts(snapshot, history)
    steps: list[Action] = []
    for job_id, unsaved in list(history.unsaved.items()):
        job, nodes = snapshot.jobs.get(job_id), frozenset(expand(unsaved.nodes))
        ours = read_fence(PREFIX + job_id, unsaved.user, nodes, 0, unsaved.overlap, unsaved.comment)
        if not (job and ours):
            del history.unsaved[job_id]
            continue
        fence_is_lost = _fence_is_lost(ours, snapshot) and not unsaved.retried
        if lost := fence_is_lost or _requeue_is_lost(job, unsaved):
            steps += _made_again(job, ours, unsaved, snapshot, config)
        if _cause(ours) and job.state == "COMPLETING" and job.started == unsaved.requeued:
            # Only its next state will show whether Slurm knows of the requeue.
            history.unsaved[job_id] = replace(unsaved, retried=unsaved.retried or lost)
        elif lost or snapshot.now >= unsaved.at + _SAVED_WITHIN:
            del history.unsaved[job_id]
    steps = _lost_drains(snapshot, config, history, steps, controller_start) + steps
    # The parts of a heterogeneous job are requeued together, so all of their fences come first.
    return sorted(steps, key=lambda step: isinstance(step, Requeue))


def _note_lost_starts(snapshot: Snapshot, history: History) -> None:
    """Keep in `History.lost_starts` each job that may have a run which Slurm has forgotten."""
    now = int(snapshot.now)
    for job_id, at in list(history.unsaved_starts.items()):
        job = snapshot.jobs.get(job_id)
        if lost := job is not None and job.marks.admitted < at:
            history.lost_starts[job_id] = now
        if lost or now >= at + _SAVED_WITHIN:
            del history.unsaved_starts[job_id]
    recent = history.lost_starts.items()
    history.lost_starts = {job: at for job, at in recent if now < at + _ORPHAN_ENDS_WITHIN}


def _lost_drains(
    snapshot: Snapshot,
    config: Config,
    history: History,
    planned: list[Action],
    controller_start: Callable[[], int],
) -> list[Action]:
    """Return the drains that a controller's restart has undone. Any other was undone by hand."""
    steps: list[Action] = []
    drained = {step.node.name for step in planned if isinstance(step, Drain)}
    for name, drain in list(history.unsaved_drains.items()):
        node = snapshot.nodes.get(name)
        if node and node.in_service:
            redo = name not in drained and _may_redo(drain.at, snapshot, config)
            if redo and controller_start() >= drain.seen:
                steps.append(Drain(node, drain.reason, code=ReasonCode.STATE_LOST))
        elif snapshot.now < drain.at + _SAVED_WITHIN:
            history.unsaved_drains[name] = replace(drain, seen=int(snapshot.now))
            continue
        del history.unsaved_drains[name]
    return steps


def _may_redo(taken_at: int, snapshot: Snapshot, config: Config) -> bool:
    """Whether we act, and the step is within a fence's lease. An older fence has just expired."""
    stopped = config.daemon.observe_only or snapshot.reservations.pause is not None
    return not stopped and int(snapshot.now) < taken_at + config.recovery.fence_lease


def _fence_is_lost(ours: Fence, snapshot: Snapshot) -> bool:
    """Whether our fence is gone, or is replaced by the same run's Epilog's, which has no cause."""
    found = snapshot.reservations.fences.get(ours.job)
    return found is None or (found.origin == ours.origin and not found.has_a_cause)


def _requeue_is_lost(job: Job, unsaved: UnsavedFence) -> bool:
    return job.state in ("RUNNING", "FAILED") and job.started == unsaved.requeued != 0


def _made_again(
    job: Job, fence: Fence, unsaved: UnsavedFence, snapshot: Snapshot, config: Config
) -> list[Action]:
    now, lease = int(snapshot.now), int(config.recovery.fence_lease)
    if not _may_redo(unsaved.at, snapshot, config):
        return []
    if job.on_nodes and job.started > unsaved.at:  # it is past that recovery
        return []
    code, new = ReasonCode.STATE_LOST, job.id not in snapshot.reservations.fences
    steps: list[Action] = [
        Drain(node, reason, code=code)
        for name, reason in unsaved.drains.items()
        if (node := snapshot.nodes.get(name)) and node.in_service
    ]
    steps.append(SetFence(replace(fence, until=now + lease), new=new, code=code))
    # A drain leads to the requeue by itself. A request went with the job's state.
    has_a_successor = job.state == "FAILED" and released_by(job, snapshot)
    if (cause := _cause(fence)) and _requeue_is_lost(job, unsaved) and not has_a_successor:
        steps.append(Requeue(job, str(reason_for(cause, fold(fence.failed))), code=code))
    return steps


def _cause(fence: Fence) -> Cause | None:
    """Return the cause of a restart that no node's fault would bring about again."""
    return fence.asked or (Cause.EVACUATION if fence.evacuates and not fence.failed else None)
