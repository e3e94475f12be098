"""scripts/benchmark eviction: what a recovery loses when the spares are being tested."""

from __future__ import annotations

import statistics
import time

import click

from drills import options
from harness.cluster import cluster, wait
from harness.story import Story
from slurm_nvl.lab.layout import Spec

_TESTS = "tests: {command: sleep 900, nodes: 2}\ndaemon: {idle_interval: 2}"


def _recovery(release: str, tested: bool, phase: float) -> float:
    """Slurm starts jobs on the second, so the time depends on how far into one the fault comes."""
    with cluster(Spec(1, release, site="production")) as lab:
        story = Story(lab, nodes=16)
        lab.run("sacctmgr", "-i", "add", "user", "slurm", "Account=research", root=True)
        if tested:
            lab.configure(_TESTS)
            wait("a test", lambda: lab.tasks("[a-z/]*sleep 900"))
        time.sleep((phase - time.time()) % 1)
        return story.fail().seconds


@click.command("eviction")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=20, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """From a fatal Xid to RUNNING, with both spares in a test and with both idle, in turn."""
    for release in releases:
        phases = [run / runs for run in range(runs)]
        pairs = [(_recovery(release, True, at), _recovery(release, False, at)) for at in phases]
        tested, idle = (statistics.fmean(times) for times in zip(*pairs, strict=True))
        worst = max(with_test - without for with_test, without in pairs)
        click.echo(
            f"Slurm {release}: {tested:.2f} s, {tested / idle:.2f}x and {tested - idle:+.2f} s to "
            f"idle spares; means of {runs}, and {worst:+.2f} s at worst"
        )
