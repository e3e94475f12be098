"""Lending idle spares to jobs that agree to be evicted.

A borrower queues like any job, so it can use ordinary nodes. Only while it fits the idle spares
is it put in their reservation, and it is taken out again once it runs.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from slurm_nvl.model.actions import Assign, Plan
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import BARRED_USER, SPARES, Job, Snapshot

# A borrower that has not started this long after an offer has needs that we cannot see.
_OFFER_SECONDS = 10
_RETRY_SECONDS = 120


def is_borrower(job: Job, config: Config) -> bool:
    lending = config.lending
    return (job.marks.borrow or job.named_by(lending.partitions, lending.qos)) and job.requeueable


def plan_lending(snapshot: Snapshot, config: Config, spares: frozenset[str], plan: Plan) -> None:
    """Offer idle spares to waiting borrowers, and end the offers that are used or stale."""
    reservations = snapshot.reservations
    held = reservations.spare_nodes
    idle = {
        node
        for node in (spares & held if config.lending.enabled else ())
        if node not in snapshot.occupants and not snapshot.nodes[node].completing
    }
    jobs = [
        job
        for job in snapshot.jobs.values()
        if job.reservation == SPARES or (idle and job.state == "PENDING" and not job.reservation)
        if job.reservation or (is_borrower(job, config) and job.id not in reservations.moves)
    ]
    for job in sorted(jobs, key=lambda job: (not job.reservation, job.rank)):
        if not (idle or job.reservation):
            break
        age = snapshot.now - job.marks.moved
        due = age < _OFFER_SECONDS if job.reservation else age > _RETRY_SECONDS
        eligible = is_borrower(job, config) and job.waits_for_nodes and job.user != BARRED_USER
        nodes = _fit(job, idle, snapshot) if due and eligible else []
        idle.difference_update(nodes)
        if nodes and not job.reservation:
            plan.add(Assign(job, SPARES, replace(job.marks, moved=int(snapshot.now))))
        elif job.reservation and not nodes and (job.on_nodes or job.state == "PENDING"):
            ignored = job.state == "PENDING" and not due
            plan.add(Assign(job, "", replace(job.marks, moved=job.marks.moved * ignored)))


def _fit(job: Job, idle: set[str], snapshot: Snapshot) -> list[str]:
    """Idle spares enough for the job, in whole segments, or none."""
    if not 0 < job.size <= len(idle):
        return []
    # Slurm picks among all the spares, and would not mind that the site needs one of them later.
    reservations = snapshot.reservations
    if reservations.spare_nodes & reservations.site_nodes(
        snapshot.now, snapshot.now + job.time_limit
    ):
        return []
    usable = [node for node in sorted(idle) if job.suits(snapshot.nodes[node])]
    segment = job.marks.segment or job.size
    chosen: list[str] = []
    for rack, count in Counter(snapshot.rack_of[node] for node in usable).items():
        chosen += [node for node in usable if node in rack.nodes][: count - count % segment]
        if len(chosen) >= job.size:
            return chosen[: job.size]
    return []
