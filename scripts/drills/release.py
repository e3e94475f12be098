"""scripts/benchmark release."""

from __future__ import annotations

import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from drills import options
from harness.releases import LAST_RELEASE, cluster_of, unpack
from harness.story import Story
from slurm_nvl.lab.layout import Spec

_SUBMISSIONS = 500
_FAULTS_IN_A_LAB = 8


def _python(code: Path, *arguments: str) -> str:
    """With `code` first on its path, and with compiled modules kept, as in an installed package."""
    variables = {"PYTHONPATH": str(code), "PATH": os.defpath}
    return subprocess.check_output([sys.executable, *arguments], cwd=code, env=variables, text=True)


def _wrapper(old: Path, new: Path) -> str:
    script = (
        "from slurm_nvl.submit.wrapper import main; main(['-N32', '--nvl-explain', '--wrap=x'])"
    )
    times: dict[Path, list[float]] = {old: [], new: []}
    for _ in range(_SUBMISSIONS):
        for code, found in times.items():
            start = time.perf_counter()
            _python(code, "-c", script)
            found.append(time.perf_counter() - start)
    return _ratio("nvl-sbatch", times[old], times[new], 1000, "ms")


def _recoveries(code: Path, release: str, run: int) -> list[float]:
    """Several in one lab, each at a random point of the one-second tick on which jobs start."""
    chance, found = random.Random(run), []
    with cluster_of(code, Spec(3, release)) as lab:
        story = Story(lab)
        story.add_rival()
        for restarts in range(1, _FAULTS_IN_A_LAB + 1):
            time.sleep(chance.random())
            outcome = story.fail(chance.randrange(32))
            found.append(outcome.seconds)
            story.nodes = lab.wait_for_tasks(story.job, restarts).nodes
            lab.wait_no_fence()
            lab.lab.repair(outcome.victim)
    return found


def _ratio(what: str, old: list[float], new: list[float], scale: int, unit: str) -> str:
    """Of the means, with a 95% interval."""
    was, now = map(statistics.fmean, (old, new))
    error = math.sqrt(sum(statistics.variance(times) / len(times) for times in (old, new)))
    return (
        f"{what}: {scale * now:.2f} {unit}, {now / was:.2f} ±{2 * error / was:.2f}x the release's "
        f"{scale * was:.2f} {unit}, over {len(new)} each"
    )


@click.command("release")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=3, help="Labs for each side.")
def main(releases: tuple[str, ...], runs: int) -> None:
    """Compare the last commit with the last release: its wrapper and its recoveries."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        old, new = unpack(LAST_RELEASE, Path(first)), unpack("HEAD", Path(second))
        click.echo(_wrapper(old, new))
        for release in releases:
            was, now = list[float](), list[float]()
            for run in range(runs):
                was += _recoveries(old, release, run)
                now += _recoveries(new, release, run)
            click.echo(_ratio(f"a recovery on Slurm {release}", was, now, 1, "s"))
