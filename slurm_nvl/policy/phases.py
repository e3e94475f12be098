"""The handler of each phase: the steps that are missing, in the order in which they must be taken.

A handler remembers nothing. It compares what the incident wants with what Slurm has, so it asks for
nothing once its work is done, and for the rest if a run was killed half way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from slurm_nvl.model.actions import (
    Action,
    Assign,
    Cancel,
    DropFence,
    DropTest,
    Postpone,
    Release,
    Requeue,
    RestoreComment,
    RestorePriority,
    SetLeastTime,
    Tell,
    Warn,
)
from slurm_nvl.model.causes import Cause, reason_for
from slurm_nvl.model.fence import PREFIX, Fence
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.incident import Incident, Phase
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.loops import with_this_restart
from slurm_nvl.policy.recovery.first_in_line import FIRST, goes_first
from slurm_nvl.policy.restart import earliest, keep, needs_nudge, old_run_may_work
from slurm_nvl.policy.spares.lending import is_test
from slurm_nvl.policy.swaps import phases as swap_phases
from slurm_nvl.policy.time_left import grown_limit, minutes_for

Handler = Callable[[Incident, Snapshot, Config], list[Action]]

# The ends of a recovery that leave the job without a restart, though a node has failed.
_NOT_RESTARTED = (
    ReasonCode.INTERACTIVE,
    ReasonCode.NO_REQUEUE,
    ReasonCode.RESTART_LIMIT,
    ReasonCode.REQUEUE_REFUSED,
    ReasonCode.REQUEUE_LIMIT,
    ReasonCode.SUCCESSOR_RELEASED,
)
_GIVEN_UP = (
    ReasonCode.RESTART_TIMED_OUT,
    ReasonCode.LIMIT_REACHED,
    ReasonCode.TIME_USED,
    ReasonCode.JOB_GREW,
)
_AGE_LOST = "Slurm counts its age from the requeue"
_POSTPONEMENT = 120  # seconds, as long as Slurm delays any other requeued job
_LEAVE_SLACK = 30  # seconds by which our own requeue of a signalled job may be late


def steps_for(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Return the incident's next steps, each tagged with it and, by default, its reason code."""
    return [
        replace(
            step,
            incident=incident,
            code=incident.reason.code if step.code is ReasonCode.UNSTATED else step.code,
        )
        for step in HANDLERS[incident.phase](incident, snapshot, config)
    ]


def _keep_fences(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Keep the fences as they should be, and clear borrowers out of them."""
    return [*_fence_steps(incident, snapshot, config), *_evictions(incident, config)]


def _stop(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Keep the fences, and add the steps of our own requeue, in case Slurm or the job made it."""
    steps = _keep_fences(incident, snapshot, config)
    if incident.failed or incident.cause not in (Cause.NODE_FAULT, Cause.JOB_FAILURE):
        steps += _deadline_steps(incident, snapshot, config) + postponements(incident, snapshot)
    return steps


def _requeue(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Fence the job and then requeue it, so that its nodes are never free for another to take."""
    return [
        *_fence_steps(incident, snapshot, config),
        *_deadline_steps(incident, snapshot, config),
        Requeue(incident.jobs[0], str(incident.reason)),
        *postponements(incident, snapshot),
        *_evictions(incident, config),
    ]


def _deadline_steps(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Lower the --time-min of each job that would otherwise overrun its deadline.

    Slurm ends such a job as soon as it waits. Its limit cannot be lowered yet: it would time out.
    """
    steps: list[Action] = []
    for fence in incident.fences:
        job = snapshot.jobs[fence.job]
        if not job.deadline:
            continue
        left = job.deadline - snapshot.now - config.recovery.give_up_after
        if (job.least_time or job.time_limit) > max(left, 60):
            steps.append(SetLeastTime(job, max(1, int(left // 60) - 2)))
    return steps


def postponements(incident: Incident, snapshot: Snapshot) -> list[Action]:
    """Delay expedited jobs, which would otherwise start outside their fences at once."""
    jobs = (snapshot.jobs[fence.job] for fence in incident.fences)
    return _postpone((job for job in jobs if job.marks.expedite), snapshot)


def _postpone(jobs: Iterable[Job], snapshot: Snapshot) -> list[Action]:
    """Put off the start of each of these jobs that Slurm could start soon."""
    now = int(snapshot.now)
    due = (job for job in jobs if job.eligible < now + _POSTPONEMENT / 2)
    return [Postpone(job, now + _POSTPONEMENT) for job in due]


def _await_nodes(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Keep the fences, and delay a job whose start was lost.

    With a short cred_expire, Slurm would start it outside its fence before our wait is over.
    """
    steps = _keep_fences(incident, snapshot, config)
    if incident.start_was_lost:
        steps += _postpone((snapshot.jobs[fence.job] for fence in incident.fences), snapshot)
    return steps


def _requeue_unfenced(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    return [Requeue(incident.jobs[0], str(incident.reason))]


def _signal(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Signal the job, after marking it to be requeued if the signal ends it, even without us."""
    job, fence, now = incident.jobs[0], incident.fences[0], int(snapshot.now)
    steps: list[Action] = []
    if incident.is_move:
        if job.marks.warned < fence.since:
            note = f"told to checkpoint, to make room for job {incident.serves}"
            marks = replace(job.marks, moves=job.marks.moves + 1, warned=now, note=note)
            leave = now + int(config.defrag.grace) + _LEAVE_SLACK
            steps.append(Assign(job, "", replace(marks, leave=leave, run=job.started)))
        steps.append(Warn(job, config.defrag.signal.upper(), config.defrag.signal_to))
    else:
        steps += _keep_fences(incident, snapshot, config)
        if job.marks.leave < now:
            leave = now + int(config.recovery.checkpoint_wait) + _LEAVE_SLACK
            note = f"told to checkpoint, because {incident.reason}"
            steps.append(
                Assign(
                    job,
                    job.reservation,
                    replace(job.marks, leave=leave, run=job.started, note=note),
                )
            )
        steps.append(Warn(job, str(job.marks.signal), "script" if job.marks.to_script else "tasks"))
    return steps + keep(replace(fence, signalled=now + 1), fence, now, config)


def _leave(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Requeue a job that moves. Its fence already stands, so the requeue waits for nothing."""
    (job,) = incident.jobs
    requeue = Requeue(job, str(incident.reason))
    if job.on_nodes:
        deadline_steps = _deadline_steps(incident, snapshot, config)
        return [*deadline_steps, requeue, *postponements(incident, snapshot)]
    if incident.fences:
        return [requeue, *_fence_steps(incident, snapshot, config)]
    lost = Reason(ReasonCode.NODES_LOST)
    return [requeue, DropFence(snapshot.reservations.moves[job.id], job, str(lost), code=lost.code)]


def _start(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Let the job into its fence, and lift Slurm's delay after a requeue."""
    now, steps = int(snapshot.now), _fence_steps(incident, snapshot, config)
    for fence in incident.fences:
        job = snapshot.jobs[fence.job]
        inside, held = job.reservation == fence.name, job.priority == 0
        if inside and not held and (incident.short or not needs_nudge(job, now)):
            continue
        marks = replace(job.marks, admitted=now, leave=0, run=0, note=_start_note(incident, job))
        priority, minutes = 0, minutes_for(job, fence, snapshot)
        if minutes:
            marks = replace(marks, limit=fence.limit // 60)
        minutes = minutes or grown_limit(job, fence)
        if not incident.is_move:
            marks = with_this_restart(marks, job, incident.is_requested)
            if not inside:
                home = snapshot.reservations.home_of(job)
                marks = replace(marks, restarts=marks.restarts + 1, home=home)
            if priority := _priority_ahead_of_home(job, snapshot):
                marks = replace(marks, priority=marks.priority or job.priority)
        steps.append(Assign(job, fence.name, marks, earliest(job, now), priority, minutes))
        if held:
            steps.append(Release(job))
    return steps


def _start_note(incident: Incident, job: Job) -> str:
    if not incident.is_move:
        return f"requeued because {incident.reason}"
    if job.id == incident.serves:
        return job.marks.note
    return f"moved to make room for job {incident.serves}"


def _priority_ahead_of_home(job: Job, snapshot: Snapshot) -> int:
    """A priority above every job that waits in its site reservation, or 0 if it needs none.

    Slurm keeps all of a reservation's nodes for the first job in it that cannot start.
    """
    homes = set(snapshot.reservations.home_of(job).split(",")) - {""}
    if not (homes and job.priority):
        return 0
    others = (each for each in snapshot.jobs.values() if each.reservation and each != job)
    rivals = (each for each in others if homes.intersection(each.reservation.split(",")))
    top = max((rival.priority for rival in rivals if rival.state == "PENDING"), default=0)
    return top + 1 if top >= job.priority else 0


def _close(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Tell the owner if there is bad news, undo what we did to the job, and drop its fence."""
    fences, why = _in_slurm(incident, snapshot), str(incident.reason)
    if not incident.jobs:
        return [DropFence(fences[incident.job_id], None, why)]
    steps: list[Action] = []
    first = [job for job in incident.jobs if goes_first(job, incident, snapshot, config)]
    message = _bad_news(incident, bool(first))
    if message and message != incident.jobs[0].marks.note:
        steps.append(Tell(incident.jobs[0], message))
    for job in incident.jobs:
        if not job.ended:
            steps += _restore(job, incident, snapshot, message, job in first)
            if job.own_comment is not None and not (job.failing or job.request):
                steps.append(RestoreComment(job))  # the requeue has killed its hold
        if job.id in fences:
            steps.append(DropFence(fences[job.id], job, why))
        # Slurm would have ended it, but for the --no-kill that comes with standbys.
        if job.has_standbys and job.lost_its_script and incident.reason.code in _NOT_RESTARTED:
            steps.append(Cancel(job))
    return steps


def _bad_news(incident: Incident, is_first: bool) -> str:
    fault = Reason(ReasonCode.NODE_FAILED, fold(incident.failed))
    if incident.is_requested:
        fault = reason_for(incident.cause, fold(incident.failed))
    elif incident.cause is Cause.EVACUATION and incident.reason.code in _GIVEN_UP:
        fault = reason_for(incident.cause)
    elif not incident.failed:
        return ""
    if incident.reason.code in _NOT_RESTARTED:
        return f"{fault}; slurm-nvl does not restart this job, as {incident.reason}"
    if is_first:
        return f"{fault}, and {incident.reason}; it stays first in line until it runs"
    if incident.reason.code in _GIVEN_UP:
        return f"{fault}, and {incident.reason}; it now queues as usual, and {_AGE_LOST}"
    return ""


def _restore(
    job: Job, incident: Incident, snapshot: Snapshot, message: str, is_first: bool
) -> list[Action]:
    """Give the job back its own reservation and, if it still waits, its time limit.

    Its priority too, unless it `is_first` in line.
    """
    fence = _in_slurm(incident, snapshot).get(job.id)
    at_once = incident.skip_delay and not (fence and old_run_may_work(fence, snapshot))
    start = earliest(job, int(snapshot.now)) if at_once and job.queued else 0
    inside, held = job.reservation == PREFIX + job.id, job.priority == 0
    steps: list[Action] = []
    minutes = job.marks.limit if job.queued and not job.deadline else 0
    if incident.is_move:
        marks = _marks_after_move(job, incident, snapshot.reservations.moves[job.id])
        marks = replace(marks, leave=0, run=0, limit=0)
        if start or inside or marks != job.marks:
            steps.append(Assign(job, "" if inside else job.reservation, marks, start, 0, minutes))
    elif is_first or start or inside or job.marks.home or job.marks.limit or job.marks.leave:
        note = message or _closing_note(job, snapshot)
        marks = replace(job.marks, home="", priority=0, leave=0, run=0, limit=0, note=note)
        if start:
            marks = with_this_restart(marks, job, incident.is_requested)
        if is_first:
            marks = replace(marks, priority=job.marks.priority or job.priority)
        elif job.marks.priority and not held:
            steps.append(RestorePriority(job, job.marks.priority))
        home, priority = snapshot.reservations.home_of(job), FIRST if is_first else 0
        steps.append(Assign(job, home, marks, start, priority, minutes))
    return [*steps, Release(job)] if start and held else steps


def _closing_note(job: Job, snapshot: Snapshot) -> str:
    """Only a job that is seen running again is said to have been restarted."""
    fence = snapshot.reservations.fences.get(job.id)
    if not (job.on_nodes and fence):
        return job.marks.note
    if fence.asked and job.started >= job.marks.admitted >= fence.since:
        note = f"restarted because {reason_for(fence.asked, fold(fence.failed))}"
        if not job.nodes.isdisjoint(fence.failed):
            note += ", though no node was free to replace that one"
    elif fence.failed and job.nodes.isdisjoint(fence.failed):
        note = f"restarted because {Reason(ReasonCode.NODE_FAILED, fold(fence.failed))}"
    elif fence.evacuates and job.nodes != fence.origin:
        note = "moved, because its rack was being emptied"
    else:
        return job.marks.note
    if job.marks.limit:
        return f"{note}, for the {job.time_limit // 60:.0f} minutes that it has left"
    return note


def _marks_after_move(job: Job, incident: Incident, fence: Fence) -> Marks:
    marks, inside = job.marks, job.reservation == fence.name
    if job.id == incident.serves and inside and incident.reason.code is ReasonCode.ROOM_UNUSED:
        return replace(marks, balked=True)
    signalled_in_vain = marks.warned >= fence.since and marks.warned > marks.admitted
    if marks.note and signalled_in_vain and not inside:
        return replace(marks, note=f"its move for job {incident.serves} was called off")
    return marks


def _in_slurm(incident: Incident, snapshot: Snapshot) -> Mapping[str, Fence]:
    """Return Slurm's fences of the incident's kind: those of moves, or of recoveries."""
    # A recovery does not take a move's fence over: the move drops it earlier in the same plan.
    return snapshot.reservations.moves if incident.is_move else snapshot.reservations.fences


def _fence_steps(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    old, now = _in_slurm(incident, snapshot), int(snapshot.now)
    steps: list[Action] = []
    for fence in incident.fences:
        steps += keep(fence, old.get(fence.job), now, config)
    return steps


def _evictions(incident: Incident, config: Config) -> list[Action]:
    steps: list[Action] = []
    for borrower, job in incident.evictions:
        why = Reason(ReasonCode.EVICTED, job.handle)
        if is_test(borrower, config):
            steps.append(DropTest(borrower, str(why), code=why.code))
            continue
        steps.append(Requeue(borrower, str(why), code=why.code))
        # As it is after the requeue, since only a running job can have a line in its output.
        waiting = replace(borrower, state="PENDING")
        steps.append(Tell(waiting, f"requeued because {why}; {_AGE_LOST}", code=why.code))
    return steps


HANDLERS: dict[Phase, Handler] = {
    Phase.AWAITING_VERDICT: _keep_fences,
    Phase.REQUEUEING: _requeue,
    Phase.REQUEUEING_UNFENCED: _requeue_unfenced,
    Phase.PREPARING: _keep_fences,
    Phase.SIGNALLING: _signal,
    Phase.CHECKPOINTING: _keep_fences,
    Phase.LEAVING: _leave,
    Phase.STOPPING: _stop,
    Phase.AWAITING_NODES: _await_nodes,
    Phase.STARTING: _start,
    Phase.LAUNCHING: _keep_fences,
    Phase.CLOSING: _close,
    Phase.SWAP_WAITING: swap_phases.put_off,
    Phase.SWAP_SIGNALLING: swap_phases.signal,
    Phase.SWAP_CHECKPOINTING: swap_phases.wait,
    Phase.SWAPPING: swap_phases.swap,
    Phase.SWAP_CLOSING: swap_phases.close,
}
