"""A model of Slurm's queue: first come, first served, with backfilling behind one reservation."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from operator import attrgetter

from slurm_nvl.model.marks import Marks
from slurm_nvl.model.snapshot import SHORT
from slurm_nvl.simulator.free_nodes import EVERY_RACK, FreeNodeIndex
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import shaped
from slurm_nvl.simulator.world import PARTITION, Task, World

_BACKLOG_WAITING = 16
_FIRST_FILLER = 10**9
_NO_LIMIT, _NEVER = 1e18, math.inf
_place_in_line = attrgetter("place_in_line")
_marks = cache(Marks)


class Scheduler:
    def __init__(self, world: World, backlog: Iterator[Work] | None) -> None:
        self._world, self._backlog = world, backlog
        self.queue: list[Task] = []
        self.fillers: list[Task] = []
        self.borrowers: list[Task] = []  # those of the queue that could fit on spares
        self.head: Task | None = None  # the job that nodes are being kept for
        self._numbers, self._filler_numbers = itertools.count(1), itertools.count(_FIRST_FILLER)
        # By rack, when it will have one node free, two nodes, and so on.
        longest = max(len(rack.nodes) for rack in world.racks)
        self._free_at = [[_NEVER] * len(world.racks) for _ in range(longest)]

    def submit(self, work: Work) -> None:
        task = self._task(next(self._numbers), work)
        shape, racks = self._world.config.rack, self._world.racks
        most = shape.slice if self._world.policy.spares else math.inf
        unit = task.segment or 1
        if task.size > len(racks) * shape.nodes // 2 and task.size > sum(
            min(len(rack.nodes), most) // unit * unit for rack in racks
        ):
            self._world.tally.too_large += 1
        else:
            self.enqueue(task)

    def _task(self, number: int, work: Work) -> Task:
        world = self._world
        size, segment, group = shaped(world.policy, world.config.rack, work.nodes, work.group)
        scale = work.nodes / size
        marks = _marks(segment, borrow=work.borrow, movable=work.movable)
        shape, standby = world.config.rack, world.policy.standby
        if segment == shape.slice and 0 < standby <= shape.spares:
            marks = _marks(segment + standby, standby=standby)
        runtime, limit, filler = work.runtime * scale, work.limit * scale, number >= _FIRST_FILLER
        task = Task(number, work, size, segment, group, runtime, limit, marks, world.now, filler)
        task.hangs_with = runtime * (1 - work.hangs_at) if work.hangs_at < 1 else 0
        return task

    def _lists(self, task: Task) -> tuple[list[Task], ...]:
        if task.filler:
            return (self.fillers,)
        config = self._world.config
        named = config.lending.small_jobs and config.is_small(task.size, [PARTITION])
        lendable = named or (task.work.borrow and (task.segment or task.size) <= config.rack.spares)
        return (self.queue, self.borrowers) if lendable else (self.queue,)

    def enqueue(self, task: Task) -> None:
        if not (task.queued or task.nodes):
            task.queued = True
            for tasks in self._lists(task):
                bisect.insort(tasks, task, key=_place_in_line)

    def put_first(self, task: Task) -> None:
        self._dequeue(task)
        task.first = True
        self.enqueue(task)

    def _dequeue(self, task: Task) -> None:
        for tasks in self._lists(task) if task.queued else ():
            del tasks[bisect.bisect_left(tasks, task.place_in_line, key=_place_in_line)]
        task.queued = False

    def start(self, task: Task, nodes: list[str]) -> None:
        self._dequeue(task)
        task.first = False
        self._world.start(task, nodes)

    def requeue(self, task: Task, checkpoints: bool = False) -> None:
        world = self._world
        world.stop(task, checkpoints)
        if world.policy.own_segments and world.assumed.can_expedite:
            self.put_first(task)  # Slurm gives its nodes to no other job before it has had its turn
            return
        due = world.now + world.assumed.requeue_delay
        world.at(due, lambda runs: self.enqueue(task) if task.runs == runs else None, task.runs)

    def top_up(self) -> None:
        while self._backlog and len(self.fillers) < _BACKLOG_WAITING:
            self.enqueue(self._task(next(self._filler_numbers), next(self._backlog)))

    def schedule(self) -> None:
        self.head, kept = None, None
        if not self._world.room_for_short_jobs.total:
            return
        tasks = self.queue[: self._world.assumed.backfill_depth]
        while tasks and (nodes := self._place(tasks[0], EVERY_RACK)):
            self.start(tasks[0], nodes)
            tasks = self.queue[: self._world.assumed.backfill_depth]
        self.head = tasks[0] if tasks else None
        self.top_up()
        candidates = [task for task in tasks[1:] if task.size <= self._room(task).total]
        if candidates or self.fillers:
            kept = next(filter(None, map(self._reserve, tasks)), None)
            self._backfill(candidates, kept)
        while self.fillers and self._backfill(list(self.fillers), kept):
            self.top_up()

    def _backfill(self, tasks: list[Task], kept: tuple[float, int] | None) -> bool:
        world, started = self._world, False
        until, reserved = kept or (math.inf, 0)
        hopeless = set()
        for task in tasks:
            racks = EVERY_RACK if world.now + task.limit < until else ~reserved
            if (key := (task.size, task.segment, racks, task.limit <= SHORT)) not in hopeless:
                if nodes := self._place(task, racks):
                    self.start(task, nodes)
                    started = True
                else:
                    hopeless.add(key)
        return started

    def _place(self, task: Task, racks: int) -> list[str] | None:
        world = self._world
        if standby := task.marks.standby:
            racks &= world.idle_spares.racks_having(standby)
            nodes = world.room.in_blocks(task.size, task.segment, racks)
            chosen = sorted({world.rack_number[node] for node in nodes or ()})
            return nodes and nodes + world.idle_spares.some_of(chosen, standby)
        if world.policy.blocks:
            return self._room(task).in_blocks(task.size, task.segment, racks, world.heavy_racks)
        return world.room.anywhere(task.size) if racks else None

    def _room(self, task: Task) -> FreeNodeIndex:
        return self._world.room_for_short_jobs if task.limit <= SHORT else self._world.room

    def _reserve(self, task: Task) -> tuple[float, int] | None:
        """Return when and in which racks time limits make room, or None if it takes repairs."""
        world = self._world
        if not world.policy.blocks:
            need = task.size - world.room.total
            for other in sorted(world.running, key=attrgetter("due")):
                if (need := need - other.size) <= 0:
                    return other.due, EVERY_RACK
            return None
        self._update_times()
        racks = len(world.racks)
        count = -(-task.size // (task.segment or world.config.rack.nodes))
        size = -(-task.size // count)
        slots = list(itertools.chain(*self._free_at[size - 1 :: size]))
        if task.marks.standby:  # then there is one slot for each rack
            out = Counter(map(world.rack_number.__getitem__, world.down))
            for rack, down in out.items():
                if len(world.racks[rack].nodes) - down < task.marks.segment:
                    slots[rack] = _NEVER
        if count == 1 and slots:
            first = [slots.index(min(slots))]
        else:
            first = sorted(range(len(slots)), key=slots.__getitem__)[:count]
        if len(first) < count or slots[first[-1]] == _NEVER:
            return None
        return slots[first[-1]], sum({1 << slot % racks for slot in first})

    def _update_times(self) -> None:
        world, holder = self._world, self._world.holder
        for rack in world.changed:
            times = [
                min(holder[node].due, _NO_LIMIT) if node in holder else 0
                for node in world.racks[rack].nodes
                if not (node in world.down or node in world.spares or node in world.fenced)
            ]
            times.sort()
            times += [_NEVER] * (len(self._free_at) - len(times))
            for by_rack, time in zip(self._free_at, times, strict=True):
                by_rack[rack] = time
        world.changed.clear()
