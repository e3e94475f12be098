"""scripts/benchmark crash."""

from __future__ import annotations

import random
import re
import statistics
import time
from datetime import datetime, timezone

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from harness.standby import SCRIPT, UNCHANGED, StandbyJob
from slurm_nvl.lab.layout import Spec

_NODES, _SILENCE = 8, 8  # the second is in seconds, and is no part of the figure
_WAYS = {
    "no standby": (0, UNCHANGED),
    "an unchanged script": (1, UNCHANGED),
    "nvl-srun": (1, SCRIPT),
}


def _after_the_verdict(lab: Cluster, standby: int, script: str, chance: random.Random) -> float:
    """From the drain of a crashed node until the last of the new tasks has started."""
    job = StandbyJob(lab, "--gpus-per-node=4", nodes=_NODES, standby=standby, script=script)
    time.sleep(2 + chance.random())  # out of step with Slurm's one-second tick
    lab.lab.fail(victim := chance.choice(job.first[1:]), "crash")
    time.sleep(_SILENCE + 3)  # looking would take the processor from the recovery
    run = wait("its next run", lambda: set(job.starts()) - {"0.0"}).pop()
    job.ranks(run)
    drains = re.findall(rf"^(\S+ \S+) drain {victim} ", lab.read("/var/log/slurm/daemon.out"), re.M)
    drained = datetime.strptime(drains[-1], "%Y-%m-%d %H:%M:%S,%f").replace(tzinfo=timezone.utc)
    seconds = max(at for _, at in job.starts()[run].values()) - drained.timestamp()
    lab.run("scancel", job.id)
    lab.lab.repair(victim)
    return seconds


@click.command("crash")
@options.releases
@click.option("--runs", type=click.IntRange(2), default=5, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Time the restart of a job whose node has crashed, with a standby and without."""
    for release in releases:
        times, chance = {way: list[float]() for way in _WAYS}, random.Random(0)
        for _ in range(runs):
            with cluster(Spec(2, release, site="production")) as lab:
                lab.configure(f"recovery: {{silence: {_SILENCE}}}")
                lab.wait_for_roll_call()
                for way, (standby, script) in _WAYS.items():
                    times[way].append(_after_the_verdict(lab, standby, script, chance))
        baseline = statistics.fmean(times["no standby"])
        for way, found in times.items():
            mean = statistics.fmean(found)
            figures = f"{mean:.2f} s (worst {max(found):.2f}), {mean / baseline:.2f}x"
            click.echo(f"Slurm {release}, {way}: {figures}")
