"""scripts/benchmark hangs and watchdog: what --nvl-stall=auto restarts, and what it costs."""

from __future__ import annotations

import random
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click

from drills import options
from harness import pausing
from harness.cluster import Cluster, cluster
from slurm_nvl.lab.layout import Spec

_AT_ONCE = 4  # jobs. With more, a rank that spins gets too little of two cores to show as busy
_WATCHED_FOR = 60  # seconds
_TALKER = """#!/bin/bash
srun python3 -uc 'import itertools, os, time
for step in itertools.count():
    if os.environ["SLURM_PROCID"] == "0":
        print(time.ctime(), "iteration", step, "/ 900000 | loss", 1 / (step + 1), "| took 99 ms")
    time.sleep({})'
"""


@click.command("hangs")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=20, show_default=True)
def hangs(releases: tuple[str, ...], runs: int) -> None:
    """Have PyTorch hang in three ways and pause in four. Exit with 1 if one is misjudged."""
    kinds, wrong = [*pausing.HANGS, *pausing.PAUSES], 0
    order = [kind for _ in range(runs) for kind in random.Random(1).sample(kinds, len(kinds))]
    for release in releases:
        with (
            cluster(Spec(1, release, site="production")) as lab,
            ThreadPoolExecutor(_AT_ONCE) as pool,
        ):
            pausing.install(lab)
            outcomes = list(pool.map(partial(pausing.run, lab), order))
        click.echo(f"Slurm {release}, with stalls.least_quiet at {pausing.LEAST_QUIET} s")
        for kind in kinds:
            own = [outcome for each, outcome in zip(order, outcomes, strict=True) if each == kind]
            times = [outcome.found_after for outcome in own if outcome.restarts]
            said = f"  {kind}: {len(times)} of {runs} restarted"
            if times:
                said += f", after {statistics.median(times):.0f} s (worst {max(times):.0f})"
            click.echo(said)
            wrong += sum(outcome.restarts != (kind in pausing.HANGS) for outcome in own)
    if wrong:
        sys.exit(1)


def _used(lab: Cluster) -> tuple[float, int]:
    """Return the seconds that the watchdogs have run for, and the calls by the job's owner."""
    script = "for pid in $(pgrep -f 'job[.]watchdog'); do cat /proc/$pid/task/*/schedstat; done"
    rows = map(str.split, lab.run("sh", "-c", script, root=True).splitlines())
    calls = re.findall(r"researcher .* count:(\d+)", lab.run("sdiag", root=True))
    return sum(int(row[0]) for row in rows) / 1e9, sum(map(int, calls))


@click.command("watchdog")
@options.releases
def watchdog(releases: tuple[str, ...]) -> None:
    """The processor time and the calls to the controller that watching a healthy job takes."""
    for release in releases:
        with cluster(Spec(1, release, site="production")) as lab:
            lab.configure("stalls: {least_quiet: 10}")  # to end its start-up soon
            for lines in (1, 100):
                script = _TALKER.format(1 / lines)
                job = lab.submit("-N2", "--nvl-stall=auto", script=script, using="nvl-sbatch")
                lab.wait_running(job)
                lab.wait_for_age(job, 15)
                (seconds, calls), began = _used(lab), time.monotonic()
                time.sleep(_WATCHED_FOR)
                (later, more), waited = _used(lab), time.monotonic() - began
                lab.run("scancel", job)
                lab.wait_state(job, "CANCELLED")
                click.echo(
                    f"Slurm {release}, {lines} lines a second: {(later - seconds) / waited:.2%} of "
                    f"a core, and {more - calls} calls in {waited:.0f} s"
                )
