"""A job whose tasks each log the time, so that their pauses and overlaps can be read afterwards."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from harness.cluster import Cluster, wait
from slurm_nvl.lab.layout import USER_HOME

TICKING = """#!/bin/bash
[ -p never ] || mkfifo never
srun bash -c 'exec 3<>never
while echo ${SLURM_RESTART_COUNT:-0} $SLURMD_NODENAME $EPOCHREALTIME >>ticks-$SLURM_JOB_ID; do
    read -t 0.25 -u 3
done'
"""


class Tick(NamedTuple):
    run: int
    node: str
    at: float


class Ticks:
    def __init__(self, cluster: Cluster, job: str) -> None:
        self._cluster, self.job = cluster, job
        self.nodes: list[str] = []  # of the run that was last waited for

    def read(self) -> list[Tick]:
        lines = self._cluster.read(f"{USER_HOME}/ticks-{self.job}").split("\n")[:-1]
        return [Tick(int(run), node, float(at)) for run, node, at in map(str.split, lines)]

    def wait_for_run(self, run: int, limit: float = 60) -> set[str]:
        """Wait until each node of that run has ticked, and return those nodes."""
        wait(f"run {run} to tick", lambda: any(tick.run == run for tick in self.read()), limit)
        nodes = self._cluster.job(self.job).nodes
        wait("every rank", lambda: nodes == {tick.node for tick in self.read() if tick.run == run})
        self.nodes = sorted(nodes)
        return nodes

    def wait_until(self, moment: float, node: str = "", limit: float = 60) -> None:
        """Wait for a tick after that moment, from this node or from any."""

        def has_ticked() -> bool:
            return any(tick.at > moment and node in ("", tick.node) for tick in self.read())

        wait(f"a later tick from {node or 'any node'}", has_ticked, limit)

    def longest_pause(self, node: str) -> float:
        """In seconds, counting one that lasts until the latest tick of any node."""
        ticks = self.read()
        times = [tick.at for tick in ticks if tick.node == node] + [ticks[-1].at]
        return max(later - earlier for earlier, later in pairwise(times))

    def overlap(self) -> bool:
        """Whether a run has ticked after a later one had begun."""
        runs = [tick.run for tick in sorted(self.read(), key=lambda tick: tick.at)]
        return runs != sorted(runs)
