"""Keeping a job first in line, once a fault has left it with no room and its fence has gone.

Its priority does that, and not a reservation, so that its other nodes need not idle meanwhile.
"""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.actions import Mark, Plan, RestorePriority
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.incident import Incident
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.restart import shows_trouble
from slurm_nvl.policy.spares.lending import is_borrower

FIRST = 4_000_000_000  # a priority near Slurm's highest
_DRIFT = 0.5  # of a priority, in a wait that can take days
_NO_ROOM = (ReasonCode.RESTART_TIMED_OUT, ReasonCode.NOTHING_TO_KEEP)


def goes_first(job: Job, incident: Incident, snapshot: Snapshot, config: Config) -> bool:
    """Whether the job is to be first in line when this incident has closed.

    No restart that a user asks for gets a job there, and no job that names the failed node.
    """
    if incident.reason.code not in _NO_ROOM or incident.is_requested or incident.is_move:
        return False
    waits = job.queued and job.priority > 0 and job.required.isdisjoint(incident.failed)
    for_a_fault = any(shows_trouble(node, snapshot) for node in incident.failed)
    is_owed = for_a_fault or incident.cause is Cause.EVACUATION
    return waits and is_owed and not is_borrower(job, config)


def plan_ends_of_waits(snapshot: Snapshot, plan: Plan) -> None:
    """Give each job that was first in line its own priority back, once it runs."""
    for job in snapshot.jobs.values():
        raised = job.marks.priority and job.id not in snapshot.reservations.fences
        if raised and job.state == "RUNNING" and not plan.changes(job):
            marks = replace(job.marks, priority=0, note="started again, after a wait for room")
            plan.add(
                RestorePriority(job, job.marks.priority, _DRIFT, code=ReasonCode.WAIT_OVER),
                Mark(job, marks, marks.note, code=ReasonCode.WAIT_OVER),
            )
