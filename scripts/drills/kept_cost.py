"""scripts/benchmark kept-cost: the speed of a restore, and the cost to a job with no fault."""

from __future__ import annotations

import json
import os
import statistics
import time

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from harness.kept import SCRIPT, KeptJob
from harness.pytorch import copy_programs
from slurm_nvl.lab.layout import Spec

_BYTES, _WATCHED_FOR = 256 * 10**6, 30  # the second is in seconds
_UNKEPT = SCRIPT.replace(
    "\n", "\nexport SLURM_NVL_KEEP=/dev/shm/own; srun mkdir -p /dev/shm/own\n", 1
)


def _restores(lab: Cluster, runs: int) -> None:
    first = 0.0
    for files, size in ((4, _BYTES), (40, _BYTES), (400, _BYTES), (4, 10 * _BYTES)):
        words = (
            "srun",
            "-N2",
            "--exclusive",
            "python3",
            "copier.py",
            *map(str, (files, size, runs)),
        )
        found = json.loads(lab.run(*words))
        ours, bare = statistics.median(found["ours"]), statistics.median(found["bare"])
        first = first or ours
        click.echo(
            f"  {size / 1e6:,.0f} MB in {files:,} files: a restore takes {ours:.2f} s, "
            f"{ours / first:.1f}x the first, at {bare / ours:.0%} of a bare copy's speed, in "
            f"{found['memory'] / 1e6:.0f} MB of memory"
        )


def _processor_time(lab: Cluster) -> float:
    """Return the seconds that the kept folder's processes and their children have used."""
    script = "for pid in $(pgrep -f 'slurm_nvl[.]job[.]keep'); do cat /proc/$pid/stat; done"
    rows = (line.rpartition(") ")[2].split() for line in lab.run("sh", "-c", script).splitlines())
    return sum(int(ticks) for row in rows for ticks in row[11:15]) / os.sysconf("SC_CLK_TCK")


def _with_no_fault(lab: Cluster, keeps: bool, save_every: int) -> tuple[float, float, float]:
    """Return the seconds to its start, its steps a second, and our share of a core on a node."""
    submitted = time.time()
    job = KeptJob(
        lab,
        nodes=2,
        under="/dev/shm" * keeps,
        script=SCRIPT if keeps else _UNKEPT,
        bytes=_BYTES,
        save_every=save_every,
    )
    start = job.start(0)
    launched = start.at - max(submitted, float(lab.run("stat", "-c%.3W", f"slurm-{job.id}.out")))
    wait("a step", lambda: job.last_step(start))
    began, steps, used = time.monotonic(), job.last_step(start), _processor_time(lab)
    time.sleep(_WATCHED_FOR)
    steps, used = job.last_step(start) - steps, _processor_time(lab) - used
    seconds = time.monotonic() - began
    job.finish()
    return launched, steps / seconds, used / seconds / job.size


@click.command("kept-cost")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=7, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Time restores against a bare socket, and a job that saves 256 MB a node against its twin."""
    for release in releases:
        with cluster(Spec(1, release, site="production")) as lab:
            click.echo(f"Slurm {release}")
            copy_programs(lab)
            _restores(lab, runs)
            for name, save_every in (("that never saves", 10**6), ("that saves every 5 s", 40)):
                plain, kept = (_with_no_fault(lab, keeps, save_every) for keeps in (False, True))
                click.echo(
                    f"  a job {name}: starts in {kept[0]:.2f} s against {plain[0]:.2f} s, steps at "
                    f"{kept[1] / plain[1]:.3f}x the rate, and we use {kept[2]:.1%} of a core a node"
                )
