"""scripts/benchmark release."""

from __future__ import annotations

import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import click

from drills import options
from harness.cluster import Cluster
from harness.releases import LAST_RELEASE, cluster_of, unpack
from harness.story import Story
from slurm_nvl.lab.layout import Spec

_SUBMISSIONS = 500
_FAULTS_IN_A_LAB = 8


class _Recovery(NamedTuple):
    """Seconds from the Xid."""

    admitted: float  # until the job is let into its fence, after which only Slurm's tick is left
    running: float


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


def _seconds_until_admitted(lab: Cluster, victim: str) -> float:
    fault = lab.xid_logged_at(victim)
    log = lab.read("/var/log/slurm/slurmctld.log")
    stamps = re.findall(r"^\[(\S+)] .*setting reservation to nvl-fence", log, re.M)
    times = (datetime.fromisoformat(stamp).timestamp() for stamp in stamps)
    return min(at for at in times if at > fault) - fault


def _recoveries(code: Path, release: str, run: int) -> list[_Recovery]:
    """Several in one lab, each at a random point of the one-second tick on which jobs start."""
    chance, found = random.Random(run), []
    with cluster_of(code, Spec(3, release)) as lab:
        story = Story(lab)
        story.add_rival()
        for restarts in range(1, _FAULTS_IN_A_LAB + 1):
            time.sleep(chance.random())
            outcome = story.fail(chance.randrange(32))
            found.append(_Recovery(_seconds_until_admitted(lab, outcome.victim), outcome.seconds))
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
            was, now = list[_Recovery](), list[_Recovery]()
            for run in range(runs):
                was += _recoveries(old, release, run)
                now += _recoveries(new, release, run)
            for part, until in enumerate(_Recovery._fields):
                times = [each[part] for each in was], [each[part] for each in now]
                click.echo(_ratio(f"a recovery on Slurm {release}, until {until}", *times, 1, "s"))
