"""Whether a job's end has set another one going, beside which it must not be started again."""

from __future__ import annotations

import re

from slurm_nvl.model.snapshot import Job, Snapshot


def released_by(job: Job, snapshot: Snapshot) -> Job | None:
    """Return a job that may have been waiting for this one to reach FAILED, or None.

    Slurm forgets a dependency once it is met. So another job of the same owner counts if it became
    eligible only after this one's end, or has since been submitted or started under its name.
    """
    numbers = "|".join(filter(None, (job.id, job.array_task)))
    names_it = re.compile(rf"after(any|notok)(:[0-9_]+)*:({numbers})(?![0-9_])")
    for other in snapshot.jobs.values():
        if other.id == job.id or other.state == "CANCELLED":
            continue
        if other.queued and names_it.search(other.dependency):
            return other
        siblings = any(mine and mine == its for mine, its in _families(job, other))
        if other.user != job.user or siblings or not job.finished:
            continue
        same_name = bool(job.name) and other.name == job.name
        if other.queued and "singleton" in other.dependency and same_name:
            return other
        if other.troubled and not other.ended:
            continue  # a requeue, too, makes a job eligible anew
        was_released = other.submitted <= job.finished <= other.eligible <= snapshot.now
        began = other.submitted if other.queued else other.started
        took_over = same_name and began >= job.finished
        if not other.dependency and (was_released or took_over):
            return other
    return None


def _families(job: Job, other: Job) -> list[tuple[str, str]]:
    return [(job.array, other.array), (job.het_leader, other.het_leader)]
