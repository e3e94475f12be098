"""scripts/benchmark guests."""

from __future__ import annotations

import statistics
import threading
import time

import click

from drills import options
from harness.cluster import cluster, wait
from slurm_nvl.lab.layout import Spec

_JOBS = 500


def _seconds(release: str, stock: bool, stop: threading.Event) -> float:
    with cluster(Spec(2, release, stock=stock, site="production"), stop=stop) as lab:
        if stock:
            lab.add_to_slurm_conf("SchedulerParameters=batch_sched_delay=1")
        lab.start("-N32", "--segment=16")
        if not stock:
            wait("a spare in each rack", lambda: len(lab.spares()) == 2)
        began = time.monotonic()
        short = ("-N1", "--time=10", "--output=/dev/null", f"--array=1-{_JOBS}")
        array = lab.submit(*short, script="#!/bin/sh\ntrue\n")
        wait("the short jobs", lambda: not lab.run("squeue", "-h", f"--jobs={array}"), limit=1800)
        return time.monotonic() - began


@click.command("guests")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Time 500 short one-node jobs on the four nodes that two slices leave over, beside stock."""

    def in_turn(release: str, stop: threading.Event) -> list[tuple[float, float]]:
        return [
            (_seconds(release, False, stop), _seconds(release, True, stop)) for _ in range(runs)
        ]

    for release, pairs in zip(releases, options.side_by_side(in_turn, releases), strict=True):
        ours, stock = (statistics.median(side) for side in zip(*pairs, strict=True))
        click.echo(f"Slurm {release}: {ours:.0f} s, {ours / stock:.2f}x stock's {stock:.0f} s")
