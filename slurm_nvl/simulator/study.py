"""Replays of several policies over several seeds, side by side."""

from __future__ import annotations

import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.racks import Rack, racks_of
from slurm_nvl.model.settings import Config
from slurm_nvl.model.spans import span
from slurm_nvl.simulator import jobs
from slurm_nvl.simulator.capacity import DEFAULT_MTBF, DEFAULT_UNAVAILABLE
from slurm_nvl.simulator.faults import FaultLog, Outage, synthetic_faults
from slurm_nvl.simulator.policies import ALL_POLICIES, POLICIES, Assumptions
from slurm_nvl.simulator.replay import Replay, Scenario
from slurm_nvl.simulator.tally import Figures

MAX_EVENTS = 5_000_000  # jobs or faults in one replay


@dataclass(frozen=True)
class Study:
    """What to replay. Without a log of jobs or of faults, those are synthetic."""

    racks: Sequence[Rack]
    length: float
    config: Config = field(default_factory=Config)
    assumed: Assumptions = field(default_factory=Assumptions)
    policies: Sequence[str] = tuple(POLICIES)
    seeds: Sequence[int] = (1, 2, 3)
    job_log: jobs.JobLog | None = None
    workload: str = "mixed"
    load: float = 0.8
    job_count: int | None = None
    borrow_share: float = 0.3
    movable_share: float = 0.5
    backlog: bool = False
    fault_log: FaultLog | None = None
    fleet: int = 0  # the nodes that the fault log watched, if not these
    unavailable: float = DEFAULT_UNAVAILABLE
    mtbf: float = DEFAULT_MTBF

    @property
    def nodes(self) -> list[str]:
        return [node for rack in self.racks for node in rack.nodes]

    def check(self) -> None:
        node_seconds = len(self.nodes) * self.length
        synthetic = jobs.usual_count(self.workload, node_seconds, self.config.rack.slice, self.load)
        for what, count in (
            ("faults", node_seconds / self.mtbf),
            ("jobs", len(self.job_log.jobs) if self.job_log else self.job_count or synthetic),
        ):
            if count > MAX_EVENTS:
                raise UsageError(
                    f"that is {count:,.0f} {what}, and the limit is {MAX_EVENTS:,}: lower --days "
                    "or --racks"
                )

    def scenario(self, seed: int) -> Scenario:
        if self.job_log:
            found = [job for job in self.job_log.jobs if job.submit < self.length]
        else:
            nodes, size = len(self.nodes), self.config.rack.slice
            found = jobs.synthetic_jobs(
                self.workload, nodes, size, self.length, self.load, self.job_count, seed
            )
        found = jobs.with_habits(found, self.borrow_share, self.movable_share, seed)
        mishaps, outages = self.assumed.mishaps, self._outages(seed)
        hang_rate = mishaps.hangs_per_fault / self.mtbf
        work = jobs.with_mishaps(found, mishaps.failing_share, hang_rate, seed)
        return Scenario(self.racks, work, outages, self.length, self.config, self.assumed)

    @property
    def _own_faults(self) -> bool:
        log = self.fault_log
        return log is not None and not self.fleet and set(log.nodes) <= set(self.nodes)

    def _outages(self, seed: int) -> list[Outage]:
        log, nodes = self.fault_log, self.nodes
        if log is None:
            return synthetic_faults(nodes, self.unavailable, self.mtbf, self.length, seed)
        if self._own_faults:
            return log.repeated(self.length, self.job_log.start if self.job_log else log.start)
        return log.laid_over(nodes, self.fleet or len(nodes), self.length, seed)

    def in_words(self) -> list[str]:
        """Describe the inputs, and then each assumption."""
        return [*self.inputs_in_words(), *self.assumptions_in_words()]

    def inputs_in_words(self) -> list[str]:
        """Describe the racks, the jobs and the faults, in a line each."""
        if self.job_log:
            work = f"{len(self.job_log.jobs):,} jobs from a log, which arrive as they did"
            work += f" ({self.job_log.skipped:,} that never ran, or ran elsewhere, are left out)"
            if late := sum(job.submit > self.length for job in self.job_log.jobs):
                work += f"; {late:,} of them come after the replay ends"
        else:
            work = f"synthetic, '{self.workload}', asking for {self.load:.0%} of all the nodes"
        backlog = " Behind them is a backlog of one-node borrowers." if self.backlog else ""
        rates = f"{self.unavailable:.1%} unavailable, {span(self.mtbf)} between a node's faults"
        if not self.fault_log:
            faults = f"synthetic and independent, {rates}"
        else:
            where = "on their own nodes" if self._own_faults else "laid over the racks at random"
            faults = f"from {self.fault_log.credit or 'a log'}, {where}; {rates}"
        return [
            f"{racks_of(len(self.racks), self.config.rack.nodes)} for {span(self.length)}, "
            f"with {self.config.rack.spares} spares a rack where a policy keeps any.",
            f"Jobs: {work}.{backlog}",
            f"Faults: {faults}.",
        ]

    def assumptions_in_words(self) -> list[str]:
        return [
            f"Unless a log marks some, {self.borrow_share:.0%} of jobs of up to 2 nodes borrow, "
            f"and {self.movable_share:.0%} of those of up to {jobs.SMALL} are movable.",
            *self.assumed.in_words(self.config),
            *[self.assumed.swaps_in_words] * any(ALL_POLICIES[p].standby for p in self.policies),
        ]


_worker: dict[str, Any] = {}


def _join(study: Study, shares: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _worker.update(study=study, shares=shares)


def _replay(slot: int, policy: str, seed: int) -> Figures:
    study, shares = _worker["study"], _worker["shares"]
    backlog = jobs.backlog(seed) if study.backlog else None
    replay = Replay(study.scenario(seed), ALL_POLICIES[policy], backlog)
    return replay.run(lambda share: shares.__setitem__(slot, share))


def run_study(
    study: Study, workers: int = 1, progress: Callable[[float], None] = lambda share: None
) -> dict[str, list[Figures]]:
    """Return each policy's figures, seed by seed. A seed gives all the same jobs and faults."""
    study.check()
    runs = [(policy, seed) for policy in study.policies for seed in study.seeds]
    shares = multiprocessing.RawArray("d", len(runs))
    with multiprocessing.Pool(min(workers, len(runs)), _join, (study, shares)) as pool:
        pending = pool.starmap_async(_replay, [(n, *run) for n, run in enumerate(runs)], 1)
        while not pending.ready():
            progress(sum(shares) / len(runs))
            time.sleep(0.1)
        figures = iter(pending.get())
    progress(1)
    return {policy: [next(figures) for _ in study.seeds] for policy in study.policies}
