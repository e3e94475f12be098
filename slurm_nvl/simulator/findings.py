"""What a study's replays show: means with intervals, a recommendation, and where we lose."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slurm_nvl.simulator.policies import ALL_POLICIES
from slurm_nvl.simulator.tally import METRICS, Figures

# Student's t at 97.5%, by degrees of freedom. The last one that is not above them is used.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}

LEVEL = 0.01  # policies whose goodput differs by less are as good as each other

WAIT_METRICS = tuple(name for name in METRICS if name.startswith("wait_"))
UNUSED_NODE_METRICS = ("slowed_nodes", "redone_nodes", "idle_spare_nodes", "idle_other_nodes")
TABLES = {
    "Outcome": ("goodput_nodes", "occupancy", "groups_cut", "recovered_in_place"),
    "After a fault, jobs of a slice or more": ("large_in_place", "large_minutes_out"),
    "Mean wait in hours, by nodes": WAIT_METRICS,
    "Where the other healthy nodes go": UNUSED_NODE_METRICS,
    "Nodes and restarts": (
        "healthy_nodes",
        "busy_nodes",
        "interruptions",
        "swaps",
        "hangs",
        "evictions",
        "moves",
    ),
}


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half of the 95% interval; None from one seed

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Estimate | None:
        known = [value for value in values if value is not None]
        if len(known) < 2:
            return cls(known[0], None) if known else None
        t = _T[max(freedom for freedom in _T if freedom < len(known))]
        return cls(statistics.fmean(known), t * statistics.stdev(known) / math.sqrt(len(known)))

    @property
    def clear(self) -> bool:
        """Whether the 95% interval excludes zero."""
        return abs(self.mean) > (self.margin or 0)

    def text(self, form: str) -> str:
        margin = (
            "" if self.margin is None else f" ±{self.margin:{form.lstrip('+')}}".removesuffix("%")
        )
        return f"{self.mean:{form}}{margin}"


@dataclass(frozen=True)
class Findings:
    figures: Mapping[str, Sequence[Figures]]  # by policy, seed by seed

    def estimate(self, policy: str, metric: str) -> Estimate | None:
        return Estimate.of(run[metric] for run in self.figures[policy])

    def mean(self, policy: str, metric: str) -> float:
        found = self.estimate(policy, metric)
        return found.mean if found else 0

    def cell(self, policy: str, metric: str) -> str:
        found = self.estimate(policy, metric)
        return found.text(METRICS[metric].form) if found else "-"

    def difference(self, policy: str, other: str, metric: str) -> Estimate | None:
        """Return `policy` minus `other`, paired by seed, which gives both the same inputs."""
        pairs = zip(self.figures[policy], self.figures[other], strict=True)
        values = ((ours[metric], theirs[metric]) for ours, theirs in pairs)
        return Estimate.of(a - b for a, b in values if a is not None and b is not None)

    def gain(self, policy: str, other: str) -> Estimate | None:
        """Return the goodput of `policy` minus that of `other`, as a share of the latter."""
        gap, base = (
            self.difference(policy, other, "goodput_nodes"),
            self.mean(other, "goodput_nodes"),
        )
        if not (gap and base):
            return None
        return Estimate(gap.mean / base, gap.margin and gap.margin / base)

    @property
    def ranked(self) -> list[str]:
        """The policies by goodput, the best first."""
        return sorted(self.figures, key=lambda name: -self.mean(name, "goodput_nodes"))

    @property
    def undecided(self) -> list[str]:
        """The policies that are neither clearly behind the best nor surely within `LEVEL`."""
        best, *others = self.ranked
        gains = ((name, self.gain(best, name)) for name in others)
        return [
            name
            for name, gain in gains
            if gain and not gain.clear and gain.mean + (gain.margin or 0) > LEVEL
        ]

    @property
    def is_settled(self) -> bool:
        return not self.undecided

    @property
    def advice(self) -> str:
        ranked = self.ranked
        best, stock = ranked[0], [name for name in ranked[1:] if not ALL_POLICIES[name].spares]
        if not self.mean(best, "goodput_nodes"):
            return "No policy gets any work done: simulate more time, or jobs that fit the racks."
        said = f"Most goodput: {best} ({ALL_POLICIES[best].meaning})"
        if stock and (gain := self.gain(best, stock[0])):
            said += f", {gain.mean:.1%} more than {stock[0]}"
        gaps = ((name, self.difference(best, name, "goodput_nodes")) for name in ranked[1:])
        unsure = self.undecided
        level = [name for name, gap in gaps if gap and not gap.clear and name not in unsure]
        said += f". Within {LEVEL:.0%} of it: {', '.join(level)}" if level else ""
        said += f". These seeds cannot tell it from {', '.join(unsure)}" if unsure else ""
        if any(self.mean(name, "jobs_too_large") for name in self.figures):
            said += ". Some jobs are too large to run at all: see jobs_too_large in the JSON"
        return said + "."

    @property
    def losses(self) -> list[str]:
        """Where a policy of ours is clearly worse than the one before it, or than a stock one."""
        found, names = [], list(self.figures)
        stock = [name for name in names if not ALL_POLICIES[name].spares]
        ours = [name for name in names if ALL_POLICIES[name].spares]
        pairs = [*zip(ours[1:], ours, strict=False), *((n, s) for n in ours[-1:] for s in stock)]
        for policy, other in pairs:
            if worse := [said for m in METRICS if (said := self._loss(policy, other, m))]:
                found.append(f"{policy} against {other}: {'; '.join(worse)}")
        return found

    def _loss(self, policy: str, other: str, name: str) -> str:
        metric, gap = METRICS[name], self.difference(policy, other, name)
        mine, theirs = (format(self.mean(each, name), metric.form) for each in (policy, other))
        worse = gap and gap.clear and gap.mean * metric.better < 0 and mine != theirs
        return f"{metric.label} {mine}, not {theirs}" if worse else ""

    def rows(self) -> list[dict[str, object]]:
        """Return a flat row for each policy and metric, for CSV."""
        return [
            {"policy": policy, "metric": name, "mean": found.mean, "margin_95": found.margin}
            for policy in self.figures
            for name in METRICS
            if (found := self.estimate(policy, name))
        ]

    def record(self) -> dict[str, object]:
        def entry(policy: str, name: str) -> dict[str, object]:
            mean, margin = self.estimate(policy, name) or (None, None)
            by_seed = [run[name] for run in self.figures[policy]]
            return {"mean": mean, "margin_95": margin, "by_seed": by_seed}

        policies = [{"name": p, **{name: entry(p, name) for name in METRICS}} for p in self.figures]
        return {"policies": policies, "recommendation": self.advice, "losses": self.losses}
