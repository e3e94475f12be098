"""Usable nodes by slice size, if nodes are unavailable independently and equally often."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.spans import DAY

DEFAULT_MTBF = 490 * DAY  # of a 4-GPU node: Meta's figure, as quoted by SkyPilot
DEFAULT_UNAVAILABLE = 0.02  # on production NVL72 racks, as reported by SkyPilot
DEFAULT_GROUP_GPUS = 8
HIGHEST_RATE = 0.2  # the curves end here


def healthy_chances(rack: int, unavailable: float) -> list[float]:
    """Return the chance of each number of healthy nodes in a rack."""
    if not 0 < unavailable < 1:
        certain = rack if unavailable == 0 else 0
        return [1.0 if healthy == certain else 0.0 for healthy in range(rack + 1)]
    up, down, log = math.log1p(-unavailable), math.log(unavailable), math.lgamma
    return [  # in logarithms, since the binomial coefficient of a large rack is no float
        math.exp(log(rack + 1) - log(h + 1) - log(rack - h + 1) + h * up + (rack - h) * down)
        for h in range(rack + 1)
    ]


def usable_by_size(rack: int, unavailable: float, sizes: Iterable[int]) -> dict[int, float]:
    """Return, for each size, the expected number of a rack's nodes that lie in whole slices."""
    chances = [(h, p) for h, p in enumerate(healthy_chances(rack, unavailable)) if p > 1e-15]
    return {size: math.fsum(p * (h - h % size) for h, p in chances) for size in sizes}


def fitting_sizes(rack: int, groups: Sequence[int]) -> list[int]:
    """Return the sizes that are a multiple of each group's nodes and take most of a rack."""
    unit = math.lcm(*groups)
    if unit > rack:
        raise UsageError(
            f"a slice that holds those groups whole has {unit} nodes, and a rack has {rack}: "
            "leave one group out"
        )
    return [size for size in range(unit, rack + 1, unit) if 2 * size > rack]


@dataclass(frozen=True)
class Switch:
    """The unavailability at which the best size changes from `below` to `above`."""

    unavailable: float
    below: int
    above: int


@dataclass(frozen=True)
class Capacity:
    racks: int
    rack: int
    unavailable: float
    mtbf: float  # seconds, of one node
    sizes: Sequence[int]  # that the site's jobs can use
    source: str = ""  # of the rates, in words

    @cached_property
    def usable(self) -> dict[int, float]:
        return self.usable_at(self.unavailable, range(1, self.rack + 1))

    def usable_at(self, unavailable: float, sizes: Iterable[int]) -> dict[int, float]:
        each = usable_by_size(self.rack, unavailable, sizes)
        return {size: self.racks * nodes for size, nodes in each.items()}

    def best_at(self, unavailable: float) -> int:
        usable = self.usable_at(unavailable, self.sizes)
        return max(usable, key=usable.__getitem__)

    @property
    def best(self) -> int:
        return self.best_at(self.unavailable)

    @property
    def healthy(self) -> float:
        return self.usable[1]

    @cached_property
    def switches(self) -> list[Switch]:
        """The points where the best size changes. It only falls, so bisection finds them."""
        found, low = [], 0.0
        while (size := self.best_at(low)) != self.best_at(high := HIGHEST_RATE):
            while high - low > 1e-7:
                middle = (low + high) / 2
                low, high = (middle, high) if self.best_at(middle) == size else (low, middle)
            found.append(Switch(low := high, size, self.best_at(high)))
        return found

    def between_interruptions(self, racks: int) -> float:
        return self.mtbf / (racks * self.rack)

    @property
    def advice(self) -> str:
        best, whole = self.best, self.usable[self.rack]
        gain = ""
        if best != self.rack and whole >= 1:
            gain = f", {self.usable[best] / whole - 1:.0%} more than whole racks"
        return (
            f"Use slices of {best} nodes (rack.spares: {self.rack - best}): "
            f"{self.usable[best]:,.0f} usable nodes{gain}."
        )

    @property
    def curves(self) -> tuple[list[float], dict[int, list[float]]]:
        """Rates, and the usable nodes at each for the largest sizes and the best."""
        top = min(1.0, max(HIGHEST_RATE / 2, 1.5 * self.unavailable))
        rates = [top * step / 60 for step in range(61)]
        sizes = sorted({*self.sizes[-3:], self.best, self.rack}, reverse=True)
        points = [self.usable_at(rate, sizes) for rate in rates]
        return rates, {size: [point[size] for point in points] for size in sizes}

    def record(self) -> dict[str, object]:
        return {
            "racks": self.racks,
            "rack_nodes": self.rack,
            "unavailable": self.unavailable,
            "source": self.source,
            "healthy_nodes": round(self.healthy, 1),
            "slices": self.rows(),
            "best_size": self.best,
            "switches": [
                {"unavailable": round(s.unavailable, 6), "below": s.below, "above": s.above}
                for s in self.switches
            ],
            "seconds_between_interruptions": {
                name: round(seconds) if math.isfinite(seconds) else None
                for name, seconds in (
                    ("node", self.mtbf),
                    ("rack", self.between_interruptions(1)),
                    ("cluster", self.between_interruptions(self.racks)),
                )
            },
        }

    def rows(self) -> list[dict[str, object]]:
        return [
            {"size": size, "usable_nodes": round(nodes, 2), "fits_jobs": size in self.sizes}
            for size, nodes in self.usable.items()
        ]
