"""The handlers of a swap's phases. As in policy/phases.py, they remember nothing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from slurm_nvl.model.actions import (
    Action,
    Assign,
    Cancel,
    EndSteps,
    GiveBack,
    Mark,
    Plan,
    Requeue,
    Warn,
)
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.incident import Incident
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node, Snapshot
from slurm_nvl.model.swaps import Swaps
from slurm_nvl.policy.swaps.lineup import joining, lineup_of, record_of
from slurm_nvl.policy.swaps.swap import can_lose, running_with_standbys

RUNS_ON = "it runs on without"  # begins the note of a swap that is over

_MOST_LEMONS, _MOST_TOLD = 32, 4  # in a job's marks; and jobs in one pass


def plan_records(
    incidents: Iterable[Incident], snapshot: Snapshot, config: Config, plan: Plan
) -> None:
    """List each new run's nodes in its marks, as Slurm takes a dead one out and keeps no trace."""
    busy = {incident.job_id for incident in incidents}
    for job in running_with_standbys(snapshot, config):
        if not job.swaps.began and job.id not in busy:
            what = f"it has {fold(lineup_of(job, snapshot).standbys)} as standbys"
            marks = replace(job.marks, swaps=record_of(job))
            plan.add(Mark(job, marks, what, code=ReasonCode.STANDBYS_NOTED))
    _tell_of_lemons(busy, snapshot, config, plan)


def endings_of_lost_scripts(snapshot: Snapshot) -> list[Action]:
    """Return what Slurm would have done to jobs whose script has died, but for our --no-kill.

    These are the only steps of a pause, in which such a job would keep its nodes idle.
    """
    steps: list[Action] = []
    for job in snapshot.jobs.values():
        if job.has_standbys and job.lost_its_script:
            why = Reason(ReasonCode.NODE_FAILED, job.batch_host)
            ending = Requeue(job, str(why)) if job.requeueable else Cancel(job)
            steps.append(replace(ending, code=why.code))
    return steps


def _tell_of_lemons(busy: set[str], snapshot: Snapshot, config: Config, plan: Plan) -> None:
    """Mark waiting jobs with the lemons, as a supervisor picks standbys before a pass sees it."""
    risks = snapshot.risks
    worst = sorted(risks, key=risks.__getitem__, reverse=True)[:_MOST_LEMONS]
    lemons = frozenset(node for node in worst if risks[node] > config.lemons.threshold)
    waiting = (job for job in snapshot.jobs.values() if job.marks.standby) if lemons else ()
    stale = [
        j for j in waiting if j.waits_for_nodes and j.marks.shun != lemons and j.id not in busy
    ]
    for job in sorted(stale, key=lambda job: job.rank)[:_MOST_TOLD]:
        marks = replace(job.marks, shun=lemons, shun_at=int(snapshot.now))
        plan.add(Assign(job, job.reservation, marks, code=ReasonCode.STANDBYS_NOTED))


def put_off(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Tell the supervisor to start no step, as old tasks may still work on a silent node."""
    (job,), record = incident.jobs, incident.swaps
    note = f"{incident.reason}, and its swap waits for {fold(record.awaits)} to answer or stop"
    return _marked(job, record, note)


def signal(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Signal the job, after marking it so that its supervisor starts the ended step again."""
    (job,), record = incident.jobs, incident.swaps
    wait = config.recovery.checkpoint_wait
    return [
        *_marked(job, record, f"told to checkpoint, because {incident.reason}"),
        Warn(job, str(job.marks.signal), "script" if job.marks.to_script else "tasks"),
        *_marked(
            job,
            replace(record, ends=int(snapshot.now + wait) + 1),
            f"it has {wait:g} s to checkpoint, because {incident.reason}",
            code=ReasonCode.SIGNALLED,
        ),
    ]


def wait(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    return []


def swap(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """Mark the job, and then end its old steps.

    With no step to end, the job is still woken. A runner ends the plain steps itself, once it has
    ended the script, which would otherwise go on to its next line.
    """
    (job,) = incident.jobs
    ending = _ending(incident, only_supervised=job.reruns_its_script)
    if new := joining(job, snapshot, incident.swaps):
        change, code = f"it is swapped to {fold(new)}", ReasonCode.UNSTATED
    elif incident.failed.issubset(job.swaps.left):
        change, code = "the job still holds it", ReasonCode.UNSTATED
    else:
        change, code = "it loses that standby", ReasonCode.STANDBY_LOST
    marking = _marked(job, incident.swaps, f"{incident.reason}, and {change}", code)
    return [*marking, ending] if marking or ending.steps else []


def close(incident: Incident, snapshot: Snapshot, config: Config) -> list[Action]:
    """End what is left of the old steps, give back the nodes that may go, and close the record.

    A site may forbid the shrinking of any job. So past the deadline the record is closed first, and
    the rest is tried once more: the daemon may have been away until now.
    """
    (job,), record = incident.jobs, incident.swaps
    still_in = incident.failed & job.nodes
    going = frozenset(name for name in still_in if _may_give_back(job, snapshot.nodes[name]))
    steps: list[Action] = [ending] if (ending := _ending(incident)).steps else []
    if going:
        steps.append(GiveBack(job, going))
    kept = dict.fromkeys(sorted(still_in - going), int(snapshot.now)) | dict(record.kept)
    closed = replace(record, left=record.left + record.leaving, kept=tuple(sorted(kept.items())))
    closed = replace(closed, leaving=(), opened=0, ends=0)
    note = f"{RUNS_ON} {fold(incident.failed)}"
    reruns = job.marks.reruns + _has_rerun_its_script(job, snapshot, record)
    marks = replace(job.marks, swaps=closed, note=note, reruns=reruns)
    marking: list[Action] = [Mark(job, marks, note, code=ReasonCode.SWAPPED)]
    return steps + marking if snapshot.now <= incident.deadline else marking + steps


def _has_rerun_its_script(job: Job, snapshot: Snapshot, record: Swaps) -> bool:
    """Whether the swap has raised SLURM_RESTART_COUNT, which a later requeue must not lower."""
    supervised = any(step.supervised for step in job.steps)
    return job.reruns_its_script and not supervised and bool(joining(job, snapshot, record))


def _may_give_back(job: Job, node: Node) -> bool:
    """Whether the node may go. One in service would get the next job before its Epilog has run."""
    return can_lose(job, node.name) and not node.in_service


def _marked(
    job: Job, record: Swaps, note: str, code: ReasonCode = ReasonCode.UNSTATED
) -> list[Action]:
    if record == job.swaps:
        return []
    return [Mark(job, replace(job.marks, swaps=record, note=note), note, code=code)]


def _ending(incident: Incident, only_supervised: bool = False) -> EndSteps:
    (job,) = incident.jobs
    steps = (step for step in job.steps if step.supervised or not only_supervised)
    return EndSteps(job, tuple(step.number for step in steps if step.nodes & incident.failed))
