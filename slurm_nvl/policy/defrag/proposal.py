"""Which waiting job to gather free nodes for, and which jobs to move."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, cached_property

from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.model.spans import HOUR
from slurm_nvl.policy.defrag.eligible_nodes import EligibleNodes
from slurm_nvl.policy.defrag.packing import Load, make_room
from slurm_nvl.policy.spares.lending import is_borrower

_DEPTH = 8  # waiting jobs looked at in each partition


@dataclass(frozen=True)
class Move:
    job: Job
    to: frozenset[str]
    cost: float  # node-hours


@dataclass(frozen=True)
class MoveProposal:
    """The moves that would make room for a waiting job. With no `job`, there is nothing to do."""

    job: Job | None = None
    nodes: frozenset[str] = frozenset()
    moves: tuple[Move, ...] = ()
    wait: float = 0  # seconds that the job would wait otherwise, going by time limits
    passed_over: dict[str, str] = field(default_factory=dict)  # by job id: why
    obstacle: str = ""  # why no job was looked at

    @property
    def cost(self) -> float:
        return sum(move.cost for move in self.moves)


def agrees_to_move(job: Job, config: Config) -> bool:
    settings = config.defrag
    agreed = job.marks.movable or job.named_by(settings.partitions, settings.qos)
    return (agreed and job.requeueable and not job.marks.standby) or is_borrower(job, config)


def move_cost(job: Job, now: float, config: Config) -> float:
    """Return the node-hours that a move loses if the job does not manage to checkpoint."""
    lost = min(max(now - job.started, 0), config.defrag.checkpoint_interval)
    return len(job.nodes) * (lost + config.defrag.restart_time) / HOUR


def propose(
    snapshot: Snapshot, config: Config, history: History, min_wait: float = 0
) -> MoveProposal:
    """Propose moves for the first job in the queue that is worth them.

    As in backfilling, a job gets ahead of a more deserving one only if it, and all that are moved
    for it, will have ended before that one could start.
    """
    reserved = snapshot.reservations
    if reserved.pause is not None:
        return MoveProposal(obstacle=f"slurm-nvl is paused ({reserved.pause})")
    if reserved.fences or reserved.moves:
        return MoveProposal(obstacle=f"a {'recovery' if reserved.fences else 'move'} is under way")
    budget = config.defrag.moves_per_hour - history.moves_within_the_hour(snapshot.now)
    passed_over: dict[str, str] = {}
    slack: dict[str, float] = {}  # by partition: until a more deserving job could start
    for job in _heads_of_queues(snapshot, config):
        limits = [slack[name] for name in job.partitions if name in slack]
        limit = min(limits) - config.defrag.grace if limits else None
        if limit is not None and job.time_limit >= limit:
            passed_over[job.id] = "it could delay a job that is ahead of it"
            slack |= dict.fromkeys(job.partitions, 0)
            continue
        search = _RoomSearch(job, snapshot, config)
        outcome = search.unfit(min_wait) or search.plan(budget, limit)
        if not isinstance(outcome, str):
            return MoveProposal(job, *outcome, search.wait or 0, passed_over)
        passed_over[job.id] = outcome
        if search.wait is not None:
            slack |= {name: min(slack.get(name, math.inf), search.wait) for name in job.partitions}
    if passed_over:
        return MoveProposal(passed_over=passed_over)
    return MoveProposal(obstacle="no job waits for nodes")


def _heads_of_queues(snapshot: Snapshot, config: Config) -> list[Job]:
    def order(job: Job) -> tuple[int, ...]:
        return -job.priority, *map(int, job.handle.split("_"))

    queues: dict[tuple[str, ...], list[Job]] = {}
    for job in snapshot.jobs.values():
        if job.waits_for_nodes and not job.reservation:
            queues.setdefault(job.partitions, []).append(job)
    managed = (queue for partitions, queue in queues.items() if config.manages(partitions))
    return sorted((j for q in managed for j in heapq.nsmallest(_DEPTH, q, key=order)), key=order)


class _RoomSearch(EligibleNodes):
    """One waiting job, and the moves that would make room for it."""

    def unfit(self, min_wait: float) -> str | None:
        """Return why moving other jobs would not help this one, or None if it might."""
        job, free = self.job, self.free_nodes
        if self.wait is None:
            return "too few of the nodes that it may use are in service and unreserved"
        if self.free_segments >= self.segments:
            return "there is room for it already"
        if free < job.size:
            return f"it needs {job.size} nodes, and only {free} are free in all"
        if job.required or job.het_leader or not job.plainly_constrained:
            return "it names nodes, has several components, or has a complex --constraint"
        if job.marks.balked:
            return "room was made for it before, and Slurm did not start it there"
        if is_borrower(job, self.config):
            return "no job is moved for a borrower"
        if self.snapshot.now - job.submitted < min_wait:
            return f"it has not yet waited {min_wait:g} s"
        return None

    def plan(
        self, budget: int, limit: float | None
    ) -> tuple[frozenset[str], tuple[Move, ...]] | str:
        """Return the waiting job's nodes and the moves that free them, or why there are none."""
        settings, jobs = self.config.defrag, self.snapshot.jobs
        if budget <= 0:
            return f"the cap of {settings.moves_per_hour} moves an hour is used up"
        saved = self.job.size * max((self.wait or 0) - settings.grace, 0) / HOUR
        if not saved:
            return "waiting is cheaper: time limits make room within the grace period"

        @cache
        def barred(load: Load) -> Collection[int]:
            return () if load is waiting else self._barred_racks(jobs[load.id])

        waiting = Load(self.job.id, self.segment, self.segments)
        places = make_room(list(map(len, self.free)), waiting, self._loads(limit), budget, barred)
        if places is None:
            return (
                "the jobs in its way may not be moved, have nowhere to go, or are more than the "
                f"{budget} moves left this hour"
            )
        nodes = self._nodes(places)
        moves = tuple(
            Move(jobs[load.id], nodes[load], load.cost)
            for load in sorted(places, key=lambda load: int(load.id))
            if load is not waiting and nodes[load] != jobs[load.id].nodes
        )
        cost = sum(move.cost for move in moves)
        if cost * settings.payoff >= saved:
            return (
                f"waiting is cheaper: the moves would lose {cost:.1f} node-hours, to save it "
                f"{saved:.1f} at most"
            )
        return nodes[waiting], moves

    def _loads(self, limit: float | None) -> list[Load]:
        """The jobs that may be moved now."""
        now, occupants = self.snapshot.now, self.snapshot.occupants
        number = {node: index for index, rack in enumerate(self.racks) for node in rack}
        loads = []
        for job in self.snapshot.jobs.values():
            if job.state != "RUNNING" or not self._may_move(job):
                continue
            size, frees = len(job.nodes), dict[int, int]()
            for node in job.nodes:
                if node in number:
                    frees[number[node]] = frees.get(number[node], 0) + 1
            segment = job.marks.segment or (size if size == 1 or self._in_one_rack(job) else 0)
            alone = all(len(occupants[node]) == 1 for node in job.nodes)
            in_time = limit is None or job.time_limit < limit
            if frees and alone and in_time and segment and size % segment == 0:
                cost, frees = move_cost(job, now, self.config), dict(sorted(frees.items()))
                loads.append(Load(job.id, segment, size // segment, cost, frees))
        return loads

    def _in_one_rack(self, job: Job) -> bool:
        return len(set(map(self.snapshot.rack_of.get, job.nodes))) == 1

    def _may_move(self, job: Job) -> bool:
        """Whether the job may move. The cooldown covers a job just served, so no move is undone."""
        settings, marks, now = self.config.defrag, job.marks, self.snapshot.now
        return (
            agrees_to_move(job, self.config)
            and not (job.reservation or job.required)
            and job.plainly_constrained
            and marks.moves < settings.moves_per_job
            and now - max(marks.admitted, marks.warned) >= settings.cooldown
            and job.due > now + settings.grace
            and not any(other.competes_with(job) for other in self._waiting_on_limits)
        )

    @cached_property
    def _waiting_on_limits(self) -> list[Job]:
        """The jobs that wait on a limit. One could take a mover's share, which no guard keeps."""
        return [job for job in self.snapshot.jobs.values() if job.waits_on_limit]

    def _barred_racks(self, job: Job) -> set[int]:
        """Return the numbers of the racks that have any node which the job may not use."""
        waiting, eligibility = self.job, self.eligibility(job)
        narrower = job.excluded or job.constraint not in ("", waiting.constraint)
        if not (narrower or job.partitions != waiting.partitions or eligibility.reserved):
            return set()  # it may use every node that the waiting job may
        return {n for n, rack in enumerate(self.racks) if eligibility.usable(rack) != rack}

    def _nodes(self, places: dict[Load, list[int]]) -> dict[Load, frozenset[str]]:
        """Turn each job's racks into node names: its own nodes first, then those free now."""
        own = {load: self.snapshot.jobs[load.id].nodes for load in places}
        vacated = frozenset().union(*own.values())
        offer = {
            rack: self.free[rack] + [node for node in self.racks[rack] if node in vacated]
            for racks in places.values()
            for rack in racks
        }
        chosen: dict[Load, set[str]] = {load: set() for load in places}
        for only_own in (True, False):
            for load in sorted(places, key=lambda load: load.id == self.job.id):
                for rack in set(places[load]):
                    need = places[load].count(rack) * load.segment
                    need -= len(chosen[load].intersection(self.racks[rack]))
                    taken = [n for n in offer[rack] if n in own[load] or not only_own][:need]
                    offer[rack] = [node for node in offer[rack] if node not in taken]
                    chosen[load].update(taken)
        return {load: frozenset(nodes) for load, nodes in chosen.items()}
