"""scripts/benchmark defrag."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import click

from harness.scattered import UNCAPPED, quality, scattered
from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.defrag.proposal import propose
from slurm_nvl.policy.plan import make_plan


def _seconds(work: Callable[[Snapshot], object], snapshot: Snapshot) -> float:
    fresh = replace(snapshot)  # without the indexes that an earlier run has cached
    start = time.perf_counter()
    work(fresh)
    return time.perf_counter() - start


def _plan(snapshot: Snapshot) -> None:
    if not propose(snapshot, UNCAPPED, History()).moves:
        raise NvlError("a case of the benchmark got no plan")


def _row(name: str, cases: list[Snapshot]) -> None:
    times = [_seconds(_plan, case) for case in cases]
    quiet = statistics.median(_seconds(lambda s: make_plan(s, Config()), case) for case in cases)
    median = statistics.median(times)
    click.echo(
        f"{len(cases[0].racks):,} racks, {len(cases[0].jobs) - 1:,} running jobs, {name}: "
        f"{median:.3f} s (worst {max(times):.3f}), {median / quiet:.1f}x the {quiet:.3f} s of the "
        "other planners"
    )


@click.command("defrag")
@click.option("--cases", type=click.IntRange(1), default=500, show_default=True)
def main(cases: int) -> None:
    """The planners' time on synthetic clusters, and a plan's cost beside an exact solver's."""
    for racks, count in ((128, 1), (128, 3), (1280, 1), (1280, 30)):
        free = racks * 3 // 8  # which leaves 2,000 jobs of one node on 128 racks
        found = [scattered(seed, racks, (16, count), free, ((1, 1),), 0.98) for seed in range(9)]
        _row(f"{16 * count} nodes wanted", found)
    _row("of mixed sizes, 256 wanted", [scattered(seed, 128, (16, 16), 280) for seed in range(9)])
    result = quality(cases)
    click.echo(
        f"{cases} small cases: {result.mean:.4f}x the exact solver's cost on average, "
        f"{max(result.ratios):.3f}x at worst, exact in {sum(r < 1.000001 for r in result.ratios)}, "
        f"and no plan in {result.missed}"
    )
