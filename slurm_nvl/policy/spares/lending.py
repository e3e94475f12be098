"""Lending idle spares to jobs that agree to be evicted.

A borrower queues like any job, so it can use ordinary nodes. Only while it fits the idle spares
is it put in their reservation, and it is taken out again once it runs.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from slurm_nvl.model.actions import Assign, Plan
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import BARRED_USER, SPARES, Job, Snapshot
from slurm_nvl.policy.eligibility import Eligibility

TEST_PREFIX = "nvl-test-"  # and then the name of the node that it tests

# A borrower that has not started this long after an offer has needs that we cannot see.
_OFFER_SECONDS = 10
_RETRY_SECONDS = 120


def is_test(job: Job, config: Config) -> bool:
    """Whether the job is a node's test that the daemon submitted; see policy/drains/proofs.py."""
    return job.user in (config.tests.user, "root") and job.name.startswith(TEST_PREFIX)


def is_borrower(job: Job, config: Config) -> bool:
    if is_test(job, config):
        return True
    lending = config.lending
    small = lending.small_jobs and config.is_small(job.size, job.partitions)
    named = small or job.named_by(lending.partitions, lending.qos)
    return (job.marks.borrow or named) and job.requeueable


class Offers(NamedTuple):
    nodes: frozenset[str]  # those that the new offers, and the ones that stand, are for
    new: list[Assign]  # to be made once the nodes are in the reservation


def plan_lending(snapshot: Snapshot, config: Config, spares: frozenset[str], plan: Plan) -> Offers:
    """End the offers that are used or stale, and return those for the borrowers that wait."""
    lendable = _idle_spares(snapshot, config, spares)
    idle, new = set(lendable), []
    for job in _candidates(snapshot, config, len(idle), plan):
        if not (idle or job.reservation):
            break
        if offer := _follow_offer(job, idle, snapshot, config, plan):
            new.append(offer)
    return Offers(frozenset(lendable - idle), new)


def _idle_spares(snapshot: Snapshot, config: Config, spares: frozenset[str]) -> set[str]:
    """Return the spares that may be lent now."""
    # Under the quota guard a borrower may be after a quota too. Beside a node that has yet to pass
    # its test, Slurm would pick among all the spares.
    if not config.lending.enabled or snapshot.reservations.guard or snapshot.untested:
        return set()
    return {
        node
        for node in spares & snapshot.reservations.spare_nodes
        if node not in snapshot.occupants and not snapshot.nodes[node].completing
    }


def _candidates(snapshot: Snapshot, config: Config, idle: int, plan: Plan) -> list[Job]:
    """Return the jobs that have an offer, so that none is made twice, and then those that wait."""
    moves = snapshot.reservations.moves
    jobs = [
        job
        for job in snapshot.jobs.values()
        if job.reservation == SPARES or (idle and job.state == "PENDING" and not job.reservation)
        if job.reservation or (is_borrower(job, config) and job.id not in moves)
    ]
    evicted = {each.borrower.id for incident in plan.incidents for each in incident.evictions}
    jobs = [job for job in jobs if job.id not in evicted]  # whose marks this plan changes already
    jobs = [job for job in jobs if not job.name.startswith(TEST_PREFIX) or job.marks.borrow]
    # An array's waiting tasks are one job here, and passes are too far apart to take one in each.
    for job in [job for job in jobs if job.later_tasks and not job.reservation]:
        jobs += [replace(job, array_task=task) for task in job.later_tasks[:idle]]
    return sorted(jobs, key=lambda job: (not job.reservation, job.rank))


def _follow_offer(
    job: Job, idle: set[str], snapshot: Snapshot, config: Config, plan: Plan
) -> Assign | None:
    """Keep or end the job's offer, or return a new one. Its nodes are taken out of `idle`."""
    now, has_offer = snapshot.now, bool(job.reservation)
    age = now - job.marks.admitted
    timely = age < _OFFER_SECONDS if has_offer else age > _RETRY_SECONDS
    plan.run_again_at(
        job.marks.admitted + (_OFFER_SECONDS if has_offer else _RETRY_SECONDS + 1), now
    )
    wanting = is_borrower(job, config) and job.waits_for_nodes and job.user != BARRED_USER
    nodes = _fit(job, idle, snapshot) if timely and wanting else []
    idle.difference_update(nodes)
    if nodes and not has_offer:
        marks = replace(job.marks, admitted=int(now))
        return Assign(job, SPARES, marks, code=ReasonCode.SPARES_OFFERED)
    if has_offer and not nodes and (not job.ended or job.state == "SPECIAL_EXIT"):
        # A job that let its offer lapse keeps the offer's time, which delays its next one.
        lapsed = job.state == "PENDING" and not timely
        marks = job.marks if lapsed else replace(job.marks, admitted=0)
        plan.add(Assign(job, "", marks, code=ReasonCode.OFFER_OVER))
    return None


def _fit(job: Job, idle: set[str], snapshot: Snapshot) -> list[str]:
    """Return enough idle spares for the job, in whole segments, or none."""
    if not 0 < job.size <= len(idle):
        return []
    eligibility = Eligibility(job, snapshot, job.time_limit)
    # Slurm picks among all the spares, and would not mind that the site needs one of them later.
    if snapshot.reservations.spare_nodes & eligibility.reserved:
        return []
    usable = eligibility.usable(sorted(idle))
    segment = job.marks.segment or job.size
    chosen: list[str] = []
    for rack, count in Counter(snapshot.rack_of[node] for node in usable).items():
        chosen += [node for node in usable if node in rack.nodes][: count - count % segment]
        if len(chosen) >= job.size:
            return chosen[: job.size]
    return []
