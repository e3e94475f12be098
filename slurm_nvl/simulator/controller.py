"""The daemon, in a simulation: it shows the world to the production planners and obeys them.

A pass over 128 racks at every event would take hours, so each planner is asked only when something
has happened that could change its answer, and is shown the part of the world that it decides on.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from slurm_nvl.model import actions
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.history import History
from slurm_nvl.model.snapshot import SPARES, Job, Node, Reservation, Reservations, Snapshot
from slurm_nvl.policy.defrag.planner import first_steps, plan_moves
from slurm_nvl.policy.defrag.proposal import propose
from slurm_nvl.policy.recovery.planner import plan_recoveries
from slurm_nvl.policy.spares.lending import plan_lending
from slurm_nvl.policy.spares.planner import choose_spares
from slurm_nvl.simulator.scheduler import Scheduler
from slurm_nvl.simulator.world import PARTITION, Task, World

_OFFERED_AT_ONCE = 16
_DRAINED = frozenset({"idle", "drain"})


class SimulatedController:
    def __init__(self, world: World, scheduler: Scheduler) -> None:
        self._world, self._scheduler, self._config = world, scheduler, world.config
        partitions = frozenset({PARTITION})
        self._nodes = {name: Node(name, partitions=partitions) for name in world.rack_number}
        self._rack_of = {node: rack for rack in world.racks for node in rack.nodes}
        self._tasks: dict[str, Task] = {}  # those that run or have a fence
        self._jobs: dict[str, Job] = {}
        self._occupants: dict[str, list[Job]] = {}
        self._fences: dict[str, Fence] = {}
        self._history = History()
        self._unsettled = set(range(len(world.racks)))  # racks whose spares may change
        self._hit, self._next_look = False, (0.0, 0)
        world.on_change = self._show

    def node_changed(self, name: str) -> None:
        down = name in self._world.down
        self._nodes[name] = replace(self._nodes[name], states=_DRAINED if down else Node.states)
        self._unsettled.add(self._world.rack_number[name])
        self._hit = self._hit or (name in self._world.holder and self._world.policy.recovery)

    def recover_and_move(self) -> None:
        """Until there is nothing to do but wait."""
        world = self._world
        while self._hit or self._fences:
            self._hit, plan, snapshot = False, actions.Plan(), self._snapshot()
            standing = plan_recoveries(snapshot, self._config, world.down, plan)
            plan_moves(snapshot, self._config, world.down, standing, plan)
            self._obey(plan.actions)
            if not plan.actions or any(isinstance(a, actions.Requeue) for a in plan.actions):
                break

    def after_scheduling(self) -> None:
        if self._world.policy.lending and self._config.lending.enabled:
            while self._lend():
                pass
        if self._world.policy.defrag and not self._fences and (head := self._scheduler.head):
            self._defragment(head)

    def choose_spares(self) -> None:
        world, again = self._world, set()
        for number in self._unsettled:
            rack = world.racks[number]
            held = world.spares.intersection(rack.nodes)
            jobs = {job.id: job for node in rack.nodes for job in self._occupants.get(node, ())}
            nodes = {name: self._nodes[name] for name in rack.nodes}
            part = Snapshot(world.now, (rack,), nodes, jobs, self._reservations(held))
            chosen = choose_spares(part, self._config, world.down, self._fences.values())
            world.spares ^= held ^ chosen
            world.refresh(held ^ chosen)
            if any(n in world.holder and not world.holder[n].work.borrow for n in chosen):
                again.add(number)
        self._unsettled = again

    def _lend(self) -> bool:
        world, scheduler, idle = self._world, self._scheduler, self._world.idle_spares
        if not idle.total:
            return False
        scheduler.top_up()
        waiting = scheduler.borrowers[: world.assumed.backfill_depth] + scheduler.fillers
        fitting = [task for task in waiting if task.size == 1 or idle.fits(task.size, task.segment)]
        tasks = {str(task.number): task for task in fitting[: min(idle.total, _OFFERED_AT_ONCE)]}
        if not tasks:
            return False
        spares, plan = frozenset(idle.nodes()), actions.Plan()
        jobs = {number: task.view() for number, task in tasks.items()}
        plan_lending(self._snapshot(jobs, spares), self._config, spares, plan)
        started = False
        for offer in plan.actions:
            task = tasks[offer.job.id] if isinstance(offer, actions.Assign) else None
            if task and (nodes := idle.in_blocks(task.size, task.segment)):
                scheduler.start(task, nodes)
                started = True
        return started

    def _defragment(self, head: Task) -> None:
        world, settings = self._world, self._config.defrag
        if not head.queued or head.size > world.room.total:
            return
        due, number = self._next_look
        if number != head.number:
            self._next_look = due, number = head.submitted + settings.min_wait, head.number
            world.at(max(due, world.now), lambda _: None)
        if world.now < due:
            return
        self._next_look = world.now + max(world.assumed.defrag_look, settings.interval), number
        snapshot = self._snapshot(self._jobs | {str(number): head.view()})
        proposal = propose(snapshot, self._config, self._history, settings.min_wait)
        if proposal.job:
            self._tasks[proposal.job.id], self._jobs[proposal.job.id] = head, proposal.job
            self._obey(first_steps(proposal, snapshot, self._config))
            self.recover_and_move()

    def _reservations(self, spares: Iterable[str]) -> Reservations:
        held = Reservation(SPARES, frozenset(spares), 0, 2**62)
        fences = {job: fence for job, fence in self._fences.items() if not fence.serves}
        moves = {job: fence for job, fence in self._fences.items() if fence.serves}
        return Reservations(held, fences, moves=moves)

    def _snapshot(
        self, jobs: Mapping[str, Job] | None = None, spares: Iterable[str] | None = None
    ) -> Snapshot:
        world = self._world
        held = self._reservations(world.spares if spares is None else spares)
        snapshot = Snapshot(world.now, world.racks, self._nodes, jobs or self._jobs, held)
        vars(snapshot).update(rack_of=self._rack_of, occupants=self._occupants)  # its caches
        return snapshot

    def _show(self, task: Task) -> None:
        """Bring the planners' view of a job up to date."""
        number = str(task.number)
        if old := self._jobs.pop(number, None):
            del self._tasks[number]
            for node in old.nodes:
                del self._occupants[node]
        if task.nodes or number in self._fences:
            job = self._jobs[number] = task.view()
            self._tasks[number] = task
            self._occupants |= {node: [job] for node in task.nodes}
            if not task.nodes and task.left < 1e-3:  # it has ended, and is no longer Slurm's
                del self._jobs[number], self._tasks[number]

    def _obey(self, steps: Iterable[actions.Action]) -> None:
        world, config = self._world, self._config
        for step in steps:
            match step:
                case actions.SetFence(fence, new):
                    self._set_fence(fence.job, fence)
                    if new:
                        self._wake(config.recovery.give_up_after + 2 * config.defrag.grace + 2)
                        self._wake(config.recovery.give_up_after + 1)
                case actions.DropFence(fence):
                    self._set_fence(fence.job, None)
                    if task := self._tasks.get(fence.job):
                        self._show(task)
                case actions.Requeue(job):
                    task, fence_of_job = self._tasks[job.id], self._fences.get(job.id)
                    moving = bool(fence_of_job and fence_of_job.serves)
                    world.tally.moves += moving
                    world.tally.evictions += not moving and job.nodes.isdisjoint(world.down)
                    self._scheduler.requeue(task, checkpoints=moving and task.work.movable)
                    self._wake(world.assumed.recovery_time)
                case actions.Assign():
                    self._assign(step)
                case actions.Warn():
                    self._history.observe(replace(self._snapshot(), nodes={}), config.returns)
                    self._wake(config.defrag.grace + 2)

    def _wake(self, seconds: float) -> None:
        self._world.at(self._world.now + seconds, lambda _: None)

    def _set_fence(self, job: str, fence: Fence | None) -> None:
        world, old = self._world, self._fences.pop(job, None)
        if fence:
            self._fences[job] = fence
        world.fenced = {node for each in self._fences.values() for node in each.nodes}
        for each in filter(None, (old, fence)):
            world.refresh(each.nodes)
            if not each.serves:
                self._unsettled.update(map(world.rack_number.__getitem__, each.nodes | each.origin))

    def _assign(self, step: actions.Assign) -> None:
        world, task, fence = self._world, self._tasks[step.job.id], self._fences.get(step.job.id)
        task.reservation, task.marks = step.reservation, step.marks
        self._show(task)
        if step.start_at and not step.reservation:
            self._scheduler.enqueue(task)
        elif step.start_at and fence:
            free = [
                node for node in fence.nodes if not (node in world.holder or node in world.down)
            ]
            if len(free) == task.size:
                self._scheduler.start(task, free)
