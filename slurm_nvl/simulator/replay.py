"""One simulation: jobs and faults, under one policy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config, SpareSettings
from slurm_nvl.simulator.controller import SimulatedController
from slurm_nvl.simulator.faults import Outage, merged
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import Assumptions, SimulatedPolicy
from slurm_nvl.simulator.scheduler import Scheduler
from slurm_nvl.simulator.tally import Figures
from slurm_nvl.simulator.world import START, World


@dataclass(frozen=True)
class Scenario:
    racks: Sequence[Rack]
    jobs: Sequence[Work]  # in order of submission
    outages: Sequence[Outage]
    length: float
    config: Config = field(default_factory=Config)
    assumed: Assumptions = field(default_factory=Assumptions)


class Replay:
    def __init__(
        self, scenario: Scenario, policy: SimulatedPolicy, backlog: Iterator[Work] | None = None
    ) -> None:
        # There is one partition, and a job's own marks say what it agrees to.
        config = replace(scenario.config, partitions={}, default_partition=None)
        if not policy.as_configured:
            config = replace(config, spares=SpareSettings(hold="all"))
        if policy.evicts:
            config = replace(config, lending=replace(config.lending, small_jobs=True))
        self._scenario, self._arrivals = scenario, iter(scenario.jobs)
        self.world = World(scenario.racks, config, policy, scenario.assumed)
        self._scheduler = Scheduler(self.world, backlog)
        self._controller = (
            SimulatedController(self.world, self._scheduler) if policy.spares else None
        )
        self._failed: list[str] = []

    def run(self, progress: Callable[[float], None] = lambda share: None) -> Figures:
        world, scheduler, controller = self.world, self._scheduler, self._controller
        length = self._scenario.length
        for outage in merged(self._scenario.outages):
            world.at(START + outage.start, self._fail, outage.node)
            world.at(START + outage.end, self._repair, outage.node)
        for percent in range(100):
            world.at(START + length * percent / 100, progress, percent / 100)
        self._await_arrival()
        while world.advance(START + length):
            if controller:
                controller.recover_and_move()
            while self._failed:  # what no recovery has requeued, Slurm does
                if task := world.holder.get(self._failed.pop()):
                    scheduler.requeue(task)
            if controller:
                controller.choose_spares()
            scheduler.schedule()
            if controller:
                controller.after_scheduling()
        for task in list(world.running):
            world.stop(task, checkpoints=True)
        for task in scheduler.queue:
            world.count_time_out(task)
            if not task.runs:
                world.tally.waited(task.work.nodes, world.now - task.submitted)
        return world.tally.figures(length)

    def _await_arrival(self) -> None:
        if work := next(self._arrivals, None):
            self.world.at(START + work.submit, self._arrive, work)

    def _arrive(self, work: Work) -> None:
        self._scheduler.submit(work)
        self._await_arrival()

    def _fail(self, node: str) -> None:
        self.world.down.add(node)
        self._failed.append(node)
        self._changed(node)

    def _repair(self, node: str) -> None:
        self.world.down.discard(node)
        self._changed(node)

    def _changed(self, node: str) -> None:
        self.world.refresh([node])
        if self._controller:
            self._controller.node_changed(node)
