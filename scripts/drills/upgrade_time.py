"""scripts/benchmark upgrade: how long a job stops for when one of its racks is emptied."""

from __future__ import annotations

import statistics

import click

from drills import options
from harness import rolling_upgrade
from harness.cluster import Cluster, cluster, wait
from harness.kept import KeptJob
from slurm_nvl.lab.layout import Spec


def _recover(lab: Cluster, job: KeptJob) -> None:
    index = job.start_count()
    victim = job.start(index - 1).nodes[-1]
    lab.wait_no_fence()
    lab.lab.fail(victim, "xid")
    start = job.start(index, limit=180)
    wait("a few steps", lambda: job.last_step(start) > start.step + 3)
    lab.lab.repair(victim)


@click.command("upgrade")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True, help="Recoveries.")
def main(releases: tuple[str, ...], runs: int) -> None:
    """Roll an upgrade under a job, and then have the same job recovered from Xids."""
    for release in releases:
        with cluster(Spec(4, release, site="production")) as lab:
            lab.configure("guardrails: {drains_per_rack: 18}")
            job = rolling_upgrade.start_the_job(lab)
            rolling_upgrade.roll(lab, job)
            moves = rolling_upgrade.stops(job)
            for _ in range(runs):
                _recover(lab, job)
            recoveries = rolling_upgrade.stops(job)[len(moves) :]
            job.finish()
        ratio = statistics.median(moves) / statistics.median(recoveries)
        click.echo(f"Slurm {release}: a move stops the job for {ratio:.2f}x as long as a recovery")
        for name, seconds in (("moves", moves), ("recoveries", recoveries)):
            click.echo(f"  {name}: {', '.join(f'{each:.1f}' for each in seconds)} s")
