"""Which of the left-over nodes are held as spares, and in which of the two reservations.

A rack's last spare stays open to short jobs. It is closed to them while a test or a borrower is to
start on it, as no job can be put in a floating reservation.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from slurm_nvl.model.actions import Action, Plan, Resume, SetSpares
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.history import History
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.model.snapshot import LAST_SPARES, SPARES, SPARES_LEASE, Job, Snapshot
from slurm_nvl.policy.drains.proofs import plan_tests
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.policy.spares.large_jobs import an_unsegmented_job_waits, is_large, large_jobs_in
from slurm_nvl.policy.spares.leftovers import Leftovers
from slurm_nvl.policy.spares.lending import is_borrower, plan_lending


def plan_spares(
    snapshot: Snapshot,
    config: Config,
    history: History,
    plan: Plan,
    *,
    failed: set[str],
    fences: Collection[Fence],
    resumes: Collection[Resume],
    racks: Collection[Rack] | None,
) -> None:
    """Hold, lend and test the spares, and then take the `resumes`, whose nodes they may include.

    With `racks`, every other rack keeps the spares that it has.
    """
    returning = {resume.node.name for resume in resumes}
    # A node that is to be tested is reserved with the spares, and is not one of them.
    unfit = snapshot.untested | returning if config.tests.command else snapshot.untested
    leftovers = Leftovers(snapshot, config, failed, fences, returning - unfit, history.returned)
    by_rack = leftovers.choose(snapshot.racks if racks is None else racks)
    left_over = frozenset(node for nodes in by_rack.values() for node in nodes)
    held = left_over if config.spares.hold == "all" else frozenset[str]()
    if config.spares.hold == "needed":
        held = _needed(by_rack, leftovers, fences)
    if racks is not None:
        held |= snapshot.reservations.spare_nodes.difference(*(rack.nodes for rack in racks))
    seen = replace(snapshot, untested=unfit) if unfit else snapshot
    offers = plan_lending(seen, config, held - returning, plan)
    tested = plan_tests(snapshot, config, history, (unfit | left_over) - offers.nodes, plan)
    last = held if config.spares.hold != "all" and config.lending.enabled else frozenset()
    closed = unfit | tested | offers.nodes | (held - last)
    plan.add(*_reserve(closed, last, snapshot, plan), *resumes)
    for offer in offers.new:
        plan.add(offer)
    for other in snapshot.reservations.foreign.values():
        plan.run_again_at(other.start, snapshot.now)
        plan.run_again_at(other.end, snapshot.now)


def _needed(
    by_rack: Mapping[Rack, list[str]], leftovers: Leftovers, fences: Collection[Fence]
) -> frozenset[str]:
    """Return the left-over nodes that protect a large job, or are to be kept out of one."""
    snapshot, config = leftovers.snapshot, leftovers.config
    waiting = (job for job in snapshot.jobs.values() if job.waits_for_nodes)
    one_waits = any(is_large(job, config) and _is_protected(job, config) for job in waiting)
    leave_whole = an_unsegmented_job_waits(snapshot, config)
    needed: list[str] = []
    for rack, nodes in by_rack.items():
        held = snapshot.reservations.spare_nodes.intersection(nodes)
        if large := nodes and large_jobs_in(rack, snapshot, config, fences):
            needed += _beside(large, rack, nodes, leftovers.shape_of(nodes), snapshot, config)
        elif held and leftovers.is_unsettled(rack):
            needed += held  # a large job may have just failed there
        elif nodes and not leave_whole:
            needed += _ahead(rack, nodes, leftovers, one_waits and not config.lending.small_jobs)
    return frozenset(needed)


def _ahead(rack: Rack, nodes: list[str], leftovers: Leftovers, one_waits: bool) -> list[str]:
    """Return what a rack holds while a large job could start in it: lemons, or that job's spare.

    By the next pass the job would have taken a lemon, and small jobs the rest. No node is held
    that the job would need.
    """
    wanted = [node for node in nodes if _is_a_lemon(node, leftovers)] or nodes[: int(one_waits)]
    if not wanted:
        return []
    free = sum(node not in leftovers.snapshot.occupants for node in leftovers.healthy(rack))
    return wanted[: max(0, free - leftovers.shape_of(nodes).slice)]


def _beside(
    large: list[Job], rack: Rack, nodes: list[str], shape: Shape, snapshot: Snapshot, config: Config
) -> list[str]:
    """Return the one spare of a rack with these large jobs, or none if it would protect nothing."""
    taken = {node for job in large for node in job.nodes}.intersection(rack.nodes)
    only_guests_yield = config.lending.small_jobs and len(taken) >= shape.slice
    if only_guests_yield or not any(_is_protected(job, config) for job in large):
        return []
    nodes = [node for node in nodes if node not in taken]
    # A borrower's node is as good as an idle one, which others can then have.
    guests = {node: snapshot.occupants.get(node) for node in nodes}
    lent = [n for n, jobs in guests.items() if jobs and all(is_borrower(j, config) for j in jobs)]
    return (lent or nodes)[:1]


def _is_protected(job: Job, config: Config) -> bool:
    """Whether a recovery would give the job a spare. One with standbys has brought its own."""
    return not (job.marks.standby or is_borrower(job, config) or restart_obstacle(job, config))


def _is_a_lemon(node: str, leftovers: Leftovers) -> bool:
    risk = leftovers.snapshot.risks.get(node, 0)
    return leftovers.is_doubtful(node) or risk >= leftovers.config.lemons.threshold


def _reserve(
    closed: frozenset[str], last: frozenset[str], snapshot: Snapshot, plan: Plan
) -> list[Action]:
    """Return the steps that give the two reservations these nodes."""
    reserved, steps = snapshot.reservations, list[Action]()
    if last != reserved.last_spares:
        new = not reserved.last_spares
        steps.append(SetSpares(last, new, LAST_SPARES, code=ReasonCode.SPARES_DUE))
    ending = (job for job in snapshot.jobs.values() if job.state == "COMPLETING")
    if not closed and any(job.reservation == SPARES for job in ending):
        return steps  # Slurm would neither delete the reservation, nor let the job out of it
    renewal = reserved.spares.end - SPARES_LEASE / 2 if reserved.spares else math.inf
    plan.run_again_at(renewal, snapshot.now)
    if closed != reserved.closed_spares or snapshot.now >= renewal:
        steps.append(SetSpares(closed, new=reserved.spares is None, code=ReasonCode.SPARES_DUE))
    return steps
