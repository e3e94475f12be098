"""The daemon, in a simulation: it shows the world to `make_plan`, and carries the plan out.

A pass over 128 racks at every event would take hours. So a pass is made only when something has
happened that could change the plan, and it is shown only the racks and jobs that matter then.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from slurm_nvl.model import actions
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.history import History
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.snapshot import HEAVY, SPARES, Job, Node, Reservation, Reservations, Snapshot
from slurm_nvl.policy.lemons import FAULT, Sign, score_nodes
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.policy.recovery.first_in_line import FIRST
from slurm_nvl.policy.spares.lending import is_borrower
from slurm_nvl.policy.spares.steering import plan_steering
from slurm_nvl.policy.swaps.lineup import lineup_of
from slurm_nvl.simulator.scheduler import Scheduler
from slurm_nvl.simulator.world import PARTITION, Task, World

_OFFERED_AT_ONCE = 16
_DOWN = frozenset({"down"})
_NEVER = 2**62


class SimulatedController:
    def __init__(self, world: World, scheduler: Scheduler) -> None:
        self._world, self._scheduler = world, scheduler
        self._config = replace(world.config, defrag=replace(world.config.defrag, enabled=True))
        partitions = frozenset({PARTITION})
        self._nodes = {name: Node(name, partitions=partitions) for name in world.rack_number}
        self._rack_of = {node: rack for rack in world.racks for node in rack.nodes}
        self._tasks: dict[str, Task] = {}  # those that run or have a fence
        self._jobs: dict[str, Job] = {}
        self._occupants: dict[str, list[Job]] = {}
        self._fences: dict[str, Fence] = {}
        self._closed_spares = frozenset[str]()
        self._stopping: set[str] = set()  # fenced jobs that were requeued a moment ago
        self._history = History()
        self._signs: dict[str, list[Sign]] = {}
        self._risks: dict[str, float] = {}
        self._changed = set(range(len(world.racks)))  # racks that need a pass
        self._awaiting_spares: set[int] = set()  # racks with a spare that a job has yet to leave
        self._holds_all = self._config.spares.hold == "all"
        self._behind: set[int] = set()  # racks that need one, after Slurm has started what it can
        self._steering_is_due, self._large_job_waited = False, False
        self._job_was_hit, self._next_run = False, math.inf
        self._next_defrag = 0.0, 0  # when, and for which job
        world.on_change = self._update_view

    def node_changed(self, name: str) -> None:
        world = self._world
        states = _DOWN if name in world.down else Node.states
        self._nodes[name] = replace(self._nodes[name], states=states)
        self._changed.add(world.rack_number[name])
        if world.policy.lemons:
            self._score(name)
        if world.policy.as_configured and name not in world.down:
            self._history.returned[name] = int(world.now)
            world.at(world.now + self._config.returns.probation, self._end_probation, name)
        if name in world.holder and world.policy.recovery:
            self._job_was_hit = True

    def _end_probation(self, name: str) -> None:
        world, returned = self._world, self._history.returned
        if world.now >= returned.get(name, math.inf) + self._config.returns.probation:
            del returned[name]
            self._changed.add(world.rack_number[name])

    def _score(self, name: str) -> None:
        """Score this node's rack anew. Scores fade alike, so only a change calls for that."""
        world, signs = self._world, self._signs.setdefault(name, [])
        if name in world.down:
            signs.append(Sign(name, FAULT, world.now))
        elif signs:
            signs[-1] = signs[-1]._replace(until=world.now)
        rack = self._rack_of[name].nodes
        own = [sign for node in rack for sign in self._signs.get(node, ())]
        scores = score_nodes(own, world.now, self._config.lemons, len(rack))
        self._risks |= dict.fromkeys(rack, 0.0) | {each.node: each.score for each in scores}

    def _has_a_lemon_at_work(self, rack: Rack) -> bool:
        """Whether a job in this rack runs on a node that is riskier than a spare there."""
        world, risks = self._world, self._risks
        if not risks:
            return False
        least = min((risks.get(n, 0) for n in rack.nodes if n in world.spares), default=math.inf)
        return any(risks.get(node, 0) > least for node in rack.nodes if node in world.holder)

    def recover_and_move(self) -> None:
        """Make passes until one has no step. Call it before Slurm has noticed a fault."""
        while self._job_was_hit or self._fences:
            self._job_was_hit = False
            if not self._make_pass():
                break

    def choose_spares(self) -> None:
        """Make a pass if a rack has changed. Call it after Slurm's own requeues."""
        if self._changed:
            self._make_pass()

    def after_scheduling(self) -> None:
        while not self._holds_all and self._follow_jobs():
            self._scheduler.schedule()
        if self._world.policy.lending and self._config.lending.enabled:
            while self._lend():
                pass
        if self._world.policy.defrag and not self._fences and (head := self._scheduler.head):
            self._defragment(head)

    def _follow_jobs(self) -> bool:
        """Plan for the jobs that have come and gone, and return whether that has freed a spare.

        The daemon learns of them in its next pass, by when Slurm has handed their nodes on.
        """
        world, before = self._world, self._world.room.total
        if bool(self._first_large_job()) != self._large_job_waited:
            self._large_job_waited = not self._large_job_waited
            self._behind |= set(range(len(world.racks)))
        self._changed |= self._behind
        self._behind = set()
        self.choose_spares()
        if self._steering_is_due and not world.assumed.packs_single_nodes:
            self._steering_is_due, plan, fences = False, actions.Plan(), self._fences.values()
            plan_steering(self._snapshot(self._jobs), self._config, fences, plan)
            for step in plan.actions:
                self._take(step)
        return world.room.total > before

    def _first_large_job(self) -> Task | None:
        size = self._config.rack.slice
        return next((task for task in self._scheduler.queue if task.size >= size), None)

    def _note_for_next_pass(self, job: Job) -> None:
        """Note the racks in which this job's start or end can change the spares."""
        world, size = self._world, self._config.rack.slice
        self._steering_is_due |= job.size >= size
        for number in {world.rack_number[node] for node in job.nodes}:
            nodes = world.racks[number].nodes
            holders = [world.holder.get(node) for node in nodes]
            spares = [world.holder.get(node) for node in world.spares.intersection(nodes)]
            if job.size >= size or any(spares) or is_borrower(job, self._config):
                matters = True
            elif any(task and task.size >= size for task in holders):
                matters = not spares
            else:
                matters = bool(spares) or holders.count(None) > size
            if matters:
                self._behind.add(number)

    def _make_pass(self) -> bool:
        """Plan for racks that changed or where a fence lost a node. Return whether it acted."""
        world = self._world
        lost = (node for fence in self._fences.values() for node in fence.involved & world.down)
        numbers = sorted(self._changed.union(map(world.rack_number.__getitem__, lost)))
        self._changed = set()
        hit = (str(world.holder[node].number) for node in world.down if node in world.holder)
        jobs = {n: self._jobs[n] for n in (*hit, *self._fences) if n in self._jobs}
        if not self._holds_all and (waiting := self._first_large_job()):
            jobs.setdefault(str(waiting.number), waiting.view())
        snapshot = self._snapshot(jobs, self._fences.values())
        racks = [world.racks[number] for number in numbers]
        plan = make_plan(snapshot, self._config, self._history, defragment=False, racks=racks)
        for step in plan.actions:
            self._take(step)
        for number, rack in zip(numbers, racks, strict=True) if self._holds_all else ():
            on_spares = map(world.holder.get, world.spares.intersection(rack.nodes))
            in_use = any(task and not task.work.borrow for task in on_spares)
            if in_use or self._has_a_lemon_at_work(rack):
                self._awaiting_spares.add(number)
            else:
                self._awaiting_spares.discard(number)
        if self._fences and not world.now < self._next_run <= plan.next_run:
            self._next_run = plan.next_run
            world.at(plan.next_run, lambda _: None)
        return bool(plan.actions)

    def _lend(self) -> bool:
        """Start borrowers on idle spares, and return whether any started.

        An offer is taken up at once or not at all, so no job is put in a reservation.
        """
        world, scheduler, idle = self._world, self._scheduler, self._world.idle_spares
        if not idle.total:
            return False
        scheduler.top_up()
        waiting = scheduler.borrowers[: world.assumed.backfill_depth] + scheduler.fillers
        fitting = [task for task in waiting if task.size == 1 or idle.fits(task.size, task.segment)]
        tasks = {str(task.number): task for task in fitting[: min(idle.total, _OFFERED_AT_ONCE)]}
        if not tasks:
            return False
        jobs = {n: task.view() for n, task in tasks.items()}
        snapshot = self._snapshot(jobs, only_spares=idle.nodes())
        plan = make_plan(snapshot, self._config, self._history, defragment=False, racks=())
        started = False
        for step in plan.actions:
            if isinstance(step, actions.Assign) and step.code is ReasonCode.SPARES_OFFERED:
                task = tasks[step.job.id]
                if nodes := idle.in_blocks(task.size, task.segment):
                    scheduler.start(task, nodes)
                    started = True
        return started

    def _defragment(self, head: Task) -> None:
        world, settings = self._world, self._config.defrag
        if not head.queued or head.size > world.room.total:
            return
        due, number = self._next_defrag
        if number != head.number:
            self._next_defrag = due, number = head.submitted + settings.min_wait, head.number
            world.at(max(due, world.now), lambda _: None)
        if world.now < due:
            return
        self._next_defrag = world.now + max(world.assumed.defrag_look, settings.interval), number
        waiting = head.view()
        snapshot = self._snapshot(self._jobs | {waiting.id: waiting})
        plan = make_plan(snapshot, self._config, self._history, defragment=True, racks=())
        if any(step.incident for step in plan.actions):
            self._tasks[waiting.id], self._jobs[waiting.id] = head, waiting
            for step in plan.actions:
                self._take(step)
            self.recover_and_move()

    def _snapshot(
        self,
        jobs: Mapping[str, Job],
        fences: Collection[Fence] = (),
        only_spares: Iterable[str] | None = None,
    ) -> Snapshot:
        world = self._world
        last = frozenset(world.last_spares if only_spares is None else ())
        reserved = Reservations(
            Reservation(
                SPARES,
                self._closed_spares if only_spares is None else frozenset(only_spares),
                0,
                _NEVER,
            ),
            {fence.job: fence for fence in fences if not fence.serves},
            moves={fence.job: fence for fence in fences if fence.serves},
            last_spares=last,
        )
        snapshot = Snapshot(
            world.now,
            world.racks,
            self._nodes,
            jobs,
            reserved,
            risks=self._risks,
            packs_single_nodes=world.assumed.packs_single_nodes,
        )
        vars(snapshot).update(rack_of=self._rack_of, occupants=self._occupants)  # its caches
        return snapshot

    def _update_view(self, task: Task) -> None:
        """Bring the planners' view of a job up to date."""
        number = str(task.number)
        if old := self._jobs.pop(number, None):
            del self._tasks[number]
            for node in old.nodes:
                del self._occupants[node]
            self._rechoose_spares(old.nodes)
        self._rechoose_spares(task.nodes)
        has_ended = not task.nodes and task.left < 1e-3
        if (task.nodes or number in self._fences) and not has_ended:
            job = task.view()
            if number in self._stopping and not task.nodes:
                job = replace(job, state="COMPLETING")
            self._jobs[number], self._tasks[number] = job, task
            self._occupants |= {node: [job] for node in task.nodes}
        if not self._holds_all:
            for each in filter(None, (old, self._jobs.get(number))):
                self._note_for_next_pass(each)

    def _rechoose_spares(self, nodes: Iterable[str]) -> None:
        """Mark for a pass the racks of these nodes that await a spare: a job came or went."""
        if self._awaiting_spares:
            self._changed |= self._awaiting_spares.intersection(
                map(self._world.rack_number.__getitem__, nodes)
            )

    def _take(self, step: actions.Action) -> None:
        world = self._world
        match step:
            case actions.SetFence(fence):
                self._set_fence(fence.job, fence)
            case actions.DropFence(fence):
                self._set_fence(fence.job, None)
                if task := self._tasks.get(fence.job):
                    self._update_view(task)
            case actions.SetSpares(nodes, _, reservation):
                if reservation == SPARES:
                    changed, self._closed_spares = self._closed_spares ^ nodes, nodes
                else:
                    changed, world.last_spares = nodes ^ world.last_spares, set(nodes)
                world.spares = world.last_spares | self._closed_spares
                world.refresh(changed)
            case actions.SetWeight(nodes, weight):
                self._nodes |= {name: replace(self._nodes[name], weight=weight) for name in nodes}
                racks = sum({1 << world.rack_number[name] for name in nodes})
                world.heavy_racks = world.heavy_racks & ~racks | (racks if weight >= HEAVY else 0)
            case actions.Requeue():
                self._requeue(step)
            case actions.Assign():
                self._assign(step)
            case actions.Tell(job, message):
                if task := self._tasks.get(job.id):  # an evicted borrower is not in view
                    task.marks = replace(task.marks, note=message)
                    self._update_view(task)
            case actions.Mark(job, marks):
                self._tasks[job.id].marks = marks
                self._update_view(self._tasks[job.id])
                self._job_was_hit = self._job_was_hit or bool(marks.swaps.leaving)
            case actions.EndSteps(job, steps):
                if steps:
                    lineup = lineup_of(self._jobs[job.id], self._snapshot({}))
                    world.swap(self._tasks[job.id], lineup.working)
            case actions.GiveBack(job, nodes):
                world.take_out(self._tasks[job.id], nodes)
            case actions.Warn():  # the hourly cap on moves is counted from the jobs' marks
                snapshot = replace(self._snapshot(self._jobs), nodes={})
                self._history.observe(snapshot, self._config.returns)
            case _:
                raise TypeError(f"the simulator has no model of this step: {step}")

    def _requeue(self, step: actions.Requeue) -> None:
        world, task, number = self._world, self._tasks[step.job.id], step.job.id
        moving = step.code is ReasonCode.MAKING_ROOM
        if moving:
            world.tally.moves += 1
        elif step.code is ReasonCode.EVICTED:
            world.tally.evictions += 1
        if number in self._fences:
            self._stopping.add(number)
            world.at(world.now + world.assumed.recovery_time, self._has_stopped, task)
        self._scheduler.requeue(task, checkpoints=moving and task.work.movable)

    def _has_stopped(self, task: Task) -> None:
        self._stopping.discard(str(task.number))
        self._update_view(task)

    def _set_fence(self, job: str, fence: Fence | None) -> None:
        world, old = self._world, self._fences.pop(job, None)
        if fence:
            self._fences[job] = fence
        world.fenced = {node for each in self._fences.values() for node in each.nodes}
        for each in filter(None, (old, fence)):
            world.refresh(each.nodes)
            if not each.serves:  # a move leaves the spares alone
                self._changed.update(map(world.rack_number.__getitem__, each.involved))

    def _assign(self, step: actions.Assign) -> None:
        world, task, fence = self._world, self._tasks[step.job.id], self._fences.get(step.job.id)
        task.reservation, task.marks = step.reservation, step.marks
        self._update_view(task)
        if step.priority == FIRST:
            task.marks = replace(task.marks, priority=0)  # the scheduler ends that at its start
            self._scheduler.put_first(task)
        elif step.start_at and not step.reservation:
            self._scheduler.enqueue(task)
        elif step.start_at and fence:
            free = [
                node for node in fence.nodes if not (node in world.holder or node in world.down)
            ]
            if len(free) == task.allocated:
                self._scheduler.start(task, free)
