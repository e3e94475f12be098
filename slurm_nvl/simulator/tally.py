"""What one replay counts, and the figures that come of it."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_nvl.model.spans import HOUR, MINUTE

SIZE_CLASSES = {"1": 1, "2_8": 8, "9_32": 32, "33_up": 2**31}  # by their largest job


class Metric(NamedTuple):
    label: str
    form: str
    better: int = 0  # 1 if more is better, -1 if less is
    short: str = ""

    @property
    def heading(self) -> str:
        return self.short or self.label


METRICS = {
    "goodput_nodes": Metric("goodput in nodes", ",.0f", 1),
    "goodput_node_hours": Metric("goodput, node-hours", ",.0f"),
    "occupancy": Metric("occupancy", ".1%", 1),
    "groups_cut": Metric("groups cut", ".1%", -1),
    "recovered_in_place": Metric("in place", ".0%", 1),
    "large_in_place": Metric("large jobs in place", ".0%", 1, "in place"),
    "large_minutes_out": Metric("minutes that a large job is out", ",.1f", -1, "minutes out"),
    "wait_hours_1": Metric("hours of wait for 1 node", ",.1f", -1, "1"),
    "wait_hours_2_8": Metric("hours of wait for 2-8 nodes", ",.1f", -1, "2-8"),
    "wait_hours_9_32": Metric("hours of wait for 9-32 nodes", ",.1f", -1, "9-32"),
    "wait_hours_33_up": Metric("hours of wait for 33+ nodes", ",.1f", -1, "33+"),
    "healthy_nodes": Metric("healthy", ",.0f"),
    "busy_nodes": Metric("busy", ",.0f"),
    "backlog_nodes": Metric("goodput of the backlog", ",.0f"),
    "slowed_nodes": Metric("lost to cuts", ",.1f"),
    "redone_nodes": Metric("lost to restarts", ",.1f"),
    "idle_spare_nodes": Metric("idle spares", ",.1f"),
    "idle_other_nodes": Metric("idle others", ",.1f"),
    "interruptions": Metric("interruptions", ",.0f"),
    "swaps": Metric("swaps", ",.0f"),
    "hangs": Metric("hangs", ",.0f"),
    "evictions": Metric("evictions", ",.0f"),
    "moves": Metric("moves", ",.0f"),
    "jobs_finished": Metric("jobs finished", ",.0f"),
    "jobs_too_large": Metric("jobs too large", ",.0f"),
    "events": Metric("events", ",.0f"),
}

Figures = dict[str, float | None]  # None where there was nothing to measure


@dataclass
class Tally:
    """The running totals of one replay."""

    # In node-seconds:
    healthy: float = 0
    busy: float = 0
    idle_spares: float = 0
    kept: float = 0
    backlog: float = 0
    slowed: float = 0
    redone: float = 0
    # Counts:
    groups: int = 0
    groups_cut: int = 0
    interruptions: int = 0
    in_place: int = 0
    evictions: int = 0
    moves: int = 0
    finished: int = 0
    too_large: int = 0
    events: int = 0
    waits: dict[str, list[float]] = field(default_factory=lambda: {n: [] for n in SIZE_CLASSES})
    swaps: int = 0  # they count as interruptions too, and as in place
    hangs: int = 0
    # For each fault of a job of a slice or more: whether it went on in place, and after how long.
    large_outages: list[tuple[bool, float]] = field(default_factory=list)

    def waited(self, nodes: int, seconds: float) -> None:
        self.waits[next(n for n, most in SIZE_CLASSES.items() if nodes <= most)].append(seconds)

    def figures(self, length: float) -> Figures:
        large = self.large_outages
        return {
            "goodput_nodes": self.kept / length,
            "goodput_node_hours": self.kept / HOUR,
            "occupancy": self.busy / self.healthy if self.healthy else None,
            "groups_cut": self.groups_cut / self.groups if self.groups else None,
            "recovered_in_place": self.in_place / self.interruptions
            if self.interruptions
            else None,
            "large_in_place": statistics.fmean(kept for kept, _ in large) if large else None,
            "large_minutes_out": statistics.fmean(s for _, s in large) / MINUTE if large else None,
            **{
                f"wait_hours_{name}": statistics.fmean(waits) / HOUR if waits else None
                for name, waits in self.waits.items()
            },
            "healthy_nodes": self.healthy / length,
            "busy_nodes": self.busy / length,
            "backlog_nodes": self.backlog / length,
            "slowed_nodes": self.slowed / length,
            "redone_nodes": self.redone / length,
            "idle_spare_nodes": self.idle_spares / length,
            "idle_other_nodes": (self.healthy - self.busy - self.idle_spares) / length,
            "interruptions": self.interruptions,
            "swaps": self.swaps,
            "hangs": self.hangs,
            "evictions": self.evictions,
            "moves": self.moves,
            "jobs_finished": self.finished,
            "jobs_too_large": self.too_large,
            "events": self.events,
        }
