"""Telling a loop of restarts from a job that makes progress, so that only loops meet a limit.

The daemon reads no job's output, so its evidence is how long it sees a run last. A run that gets
under way shows that the job can start. Only one that lasts shows that it does not break its nodes,
or ask for restarts, as soon as it gets to work. Each clears a count in the job's marks.
"""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.actions import Mark, Plan
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot

UNDER_WAY = 3  # seconds
LASTED = 600  # seconds
_FAULTS_PER_REQUEST = 10  # a request's weight in `Marks.unproven`, as faults can come in bursts


def is_counted(job: Job) -> bool:
    """Whether the job waits after a requeue that its marks have already counted."""
    return job.queued and job.marks.counted == job.submitted != 0


def with_this_restart(marks: Marks, job: Job, asked: bool) -> Marks:
    """Return the marks with the job's last requeue counted, once."""
    if is_counted(job):
        return marks
    return replace(
        marks,
        early=marks.early + 1,
        unproven=marks.unproven + (_FAULTS_PER_REQUEST if asked else 1),
        counted=job.submitted,
        progressed=marks.progressed and not job.at_requeue_limit,
    )


def limit_reached(job: Job, config: Config) -> Reason | None:
    """Why the job is taken to be in a loop, if it is."""
    marks, most = job.marks, config.recovery.max_restarts
    if is_counted(job):
        return None
    # Slurm counts failed launches over a job's whole life, and anew after each such hold. They
    # were all in a row only if no restart in between has got under way.
    if job.at_requeue_limit and not marks.progressed:
        return Reason(ReasonCode.REQUEUE_LIMIT)
    if marks.early >= most or marks.unproven >= most * _FAULTS_PER_REQUEST:
        return Reason(ReasonCode.RESTART_LIMIT, most)
    return None


def plan_progress(snapshot: Snapshot, plan: Plan) -> None:
    """Clear the counts of the jobs that have run for long enough. It comes after other planners."""
    jobs = [job for job in snapshot.jobs.values() if job.marks.unproven and job.state == "RUNNING"]
    hit = {job.id for incident in plan.incidents if incident.failed for job in incident.jobs}
    for job in jobs:
        marks, age = job.marks, snapshot.now - job.started
        plan.run_again_at(job.started + (UNDER_WAY if marks.early else LASTED), snapshot.now)
        plan.waits |= bool(marks.early) and age < UNDER_WAY
        if age < UNDER_WAY or job.id in hit or not _works(job, snapshot):
            continue
        marks, what = replace(marks, early=0, progressed=True), "it has got under way again"
        if age >= LASTED:
            marks = replace(marks, unproven=0, counted=0)
            what = "it has run for ten minutes, so its earlier restarts count against no limit"
        if marks != job.marks and not plan.changes(job):
            plan.add(Mark(job, marks, what, code=ReasonCode.PROGRESS_MADE))
            plan.run_again_at(job.started + LASTED, snapshot.now)


def _works(job: Job, snapshot: Snapshot) -> bool:
    in_use = job.nodes.difference(job.swaps.left)
    return not (job.failing or job.in_prolog) and in_use.isdisjoint(snapshot.silences)
