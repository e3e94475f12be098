"""Times when nodes are out of service: measured, generated, or laid over another cluster."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_nvl.model.errors import UsageError


class Outage(NamedTuple):
    node: str
    start: float
    end: float


def merged(outages: Iterable[Outage]) -> list[Outage]:
    """Return the outages in order, joining those of one node that overlap or touch."""
    result: list[Outage] = []
    for outage in sorted(outages):
        if result and result[-1].node == outage.node and outage.start <= result[-1].end:
            result[-1] = result[-1]._replace(end=max(outage.end, result[-1].end))
        else:
            result.append(outage)
    return result


@dataclass(frozen=True)
class FaultLog:
    """Merged outages, between the log's first and last moments. It names only nodes that failed."""

    outages: Sequence[Outage]
    start: float
    end: float
    credit: str = ""
    notes: Sequence[str] = field(default=(), compare=False)  # what was left out or assumed

    @property
    def length(self) -> float:
        return self.end - self.start

    @property
    def nodes(self) -> list[str]:
        return sorted({outage.node for outage in self.outages})

    def rates(self, fleet: int) -> tuple[float, float]:
        """Return the unavailability, and a node's seconds of service between faults."""
        if fleet < len(self.nodes):
            raise UsageError(
                f"the faults name {len(self.nodes):,} nodes, of a fleet of {fleet:,}: give the "
                "number of nodes that were watched with --fleet"
            )
        down = math.fsum(outage.end - outage.start for outage in self.outages)
        return down / (fleet * self.length), (fleet * self.length - down) / len(self.outages)

    def repeated(self, length: float, origin: float) -> list[Outage]:
        """Return the outages in the `length` seconds from `origin`, with times counted from it.

        The log is repeated as often as it takes to cover that period.
        """
        first = (self.start - origin) % self.length - self.length
        rounds = range(math.ceil((length - first) / self.length))
        shifts = [first + n * self.length - self.start for n in rounds]
        return [
            Outage(node, max(start + shift, 0), end + shift)
            for shift in shifts
            for node, start, end in self.outages
            if end + shift > 0 and start + shift < length
        ]

    def laid_over(self, nodes: Sequence[str], fleet: int, length: float, seed: int) -> list[Outage]:
        """Give each node the outages of a random node of the logged fleet.

        That keeps the log's bursts and repeated failures. A cluster that is larger than the fleet
        takes several copies of the log, each starting at a random moment.
        """
        chance, result = random.Random(f"faults {seed}"), list[Outage]()
        order = chance.sample(nodes, len(nodes))
        for at in range(0, len(order), fleet):
            lives = chance.sample(range(fleet), len(order[at : at + fleet]))
            chosen = dict(zip(lives, order[at : at + fleet], strict=True))
            names = {old: chosen[n] for n, old in enumerate(self.nodes) if n in chosen}
            copy = self.repeated(length, chance.uniform(self.start, self.end))
            result += [each._replace(node=names[each.node]) for each in copy if each.node in names]
        return result


def synthetic_faults(
    nodes: Sequence[str], unavailable: float, mtbf: float, length: float, seed: int
) -> list[Outage]:
    """Generate outages of independent nodes, with exponential times and in a steady state."""
    chance, result = random.Random(f"faults {seed}"), list[Outage]()
    repair = mtbf * unavailable / (1 - unavailable)
    for node in nodes if unavailable else ():
        start = 0.0 if chance.random() < unavailable else chance.expovariate(1 / mtbf)
        while start < length:
            end = start + chance.expovariate(1 / repair)
            result.append(Outage(node, start, end))
            start = end + chance.expovariate(1 / mtbf)
    return result
