"""scripts/benchmark guests."""

from __future__ import annotations

import threading
import time

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from slurm_nvl.lab.layout import Spec

_JOBS = 500
_LENGTHS = (1, 0)  # seconds. Jobs that do nothing show only what our hooks cost


def _seconds(lab: Cluster, length: int) -> float:
    began = time.monotonic()
    short = ("-N1", "--time=10", "--output=/dev/null", f"--array=1-{_JOBS}")
    array = lab.submit(*short, script=f"#!/bin/sh\nsleep {length}\n")
    wait("the short jobs", lambda: not lab.run("squeue", "-h", f"--jobs={array}"), limit=1800)
    return time.monotonic() - began


def _on_one_site(release: str, stock: bool, stop: threading.Event) -> list[float]:
    with cluster(Spec(2, release, stock=stock, site="production"), stop=stop) as lab:
        if stock:
            lab.add_to_slurm_conf("SchedulerParameters=batch_sched_delay=1")
        lab.start("-N32", "--segment=16")
        if not stock:
            wait("a spare in each rack", lambda: len(lab.spares()) == 2)
        return [_seconds(lab, length) for length in _LENGTHS]


@click.command("guests")
@options.releases
def main(releases: tuple[str, ...]) -> None:
    """Time 500 short one-node jobs on the four nodes that two slices leave over, beside stock."""

    def in_turn(release: str, stop: threading.Event) -> list[list[float]]:
        return [_on_one_site(release, stock, stop) for stock in (False, True)]

    for release, sides in zip(releases, options.side_by_side(in_turn, releases), strict=True):
        for length, ours, stock in zip(_LENGTHS, *sides, strict=True):
            figures = f"{ours:.0f} s, {ours / stock:.2f}x stock's {stock:.0f} s"
            click.echo(f"Slurm {release}, jobs of {length} s: {figures}")
