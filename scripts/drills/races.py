"""scripts/races."""

from __future__ import annotations

import itertools
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import click

from drills import options
from harness.cluster import cluster
from harness.story import ORDERS, Story
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec
from slurm_nvl.lab.slurmconf import SHORT_TIMEOUT

_FORMS = ("resident", "cron")


def _race(release: str, order: str, form: str, run: int, stop: threading.Event) -> float | None:
    """The seconds that it took, or None if the job lost its racks. Each run hits another rank."""
    timeout = SHORT_TIMEOUT if order == "slurm" else 0
    with cluster(Spec(3, release, site="production", slurmd_timeout=timeout), stop=stop) as lab:
        if form == "cron":
            lab.lab.service("daemon", "stop")
        try:
            story = Story(lab)
            story.add_rival()
            outcome = story.fail(run * 5 % 32, order, cron=form == "cron")
            lab.wait_no_fence()
            lab.wait_for_tasks(story.job, restarts=1)
            if outcome.kept_racks and lab.drained() == {outcome.victim}:
                say(f"{release} {order} {form} run {run + 1}: kept, {outcome.seconds:.1f} s")
                return outcome.seconds
        except TimeoutError as error:
            say(str(error))
        say(f"{release} {order} {form} run {run + 1}: LOST\n{lab.logs()}")
        return None


@click.command("races")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=20, show_default=True)
@click.option("--labs", type=click.IntRange(1), default=4, show_default=True, help="At once.")
def main(releases: tuple[str, ...], runs: int, labs: int) -> None:
    """Race a waiting rival for the racks, in every order of noticing and both forms of daemon."""
    cases, stop = list(itertools.product(releases, ORDERS, _FORMS)), threading.Event()
    with ThreadPoolExecutor(labs) as pool:
        try:
            started = {
                (case, run): pool.submit(_race, *case, run, stop)
                for run in range(runs)
                for case in cases
            }
            results = {key: future.result() for key, future in started.items()}
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    click.echo("Slurm  first to notice  daemon    kept racks  median s")
    for case in cases:
        won = [seconds for run in range(runs) if (seconds := results[case, run])]
        median = f"{statistics.median(won):8.1f}" if won else ""
        click.echo(f"{case[0]}  {case[1]:15}  {case[2]:8}  {len(won):4} of {runs:<2}  {median}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    options.run(main)
