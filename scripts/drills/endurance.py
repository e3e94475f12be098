"""scripts/benchmark endurance: one job, and fault after fault."""

from __future__ import annotations

import random
import statistics
import sys
import threading
import time
from collections import defaultdict
from functools import partial

import click

from drills import job_logs, options
from drills.job_logs import Run
from harness.cluster import Cluster, cluster, wait
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec

_NODES, _MINUTES = 4, 120
_WORK = 2  # seconds of it on every rank, between a restart and the next fault
_XID, _FAILS, _HANGS = "an Xid", "a crash, and the job fails", "a crash, and the job only hangs"


def _plan(faults: int, seed: int) -> list[tuple[str, int]]:
    """Return each fault, and the rank that it hits. One in eight is a crash."""
    chance, crashes = random.Random(seed), faults // 8
    plan = [(_HANGS if n % 3 == 2 else _FAILS, chance.randrange(1, _NODES)) for n in range(crashes)]
    plan[2:3] = [(_HANGS, 0)] if crashes > 2 else []  # the script's node
    plan += [(_XID, chance.randrange(_NODES)) for _ in range(faults - crashes)]
    return chance.sample(plan, faults)


def _at_work(lab: Cluster, job: str, since: float) -> Run:
    """Wait for a run that began after this time to have worked on every rank."""

    def worked() -> Run | None:
        time.sleep(0.2)
        run = next((run for run in job_logs.read(lab, job)[-1:] if run.began > since), None)
        spans = [task.ticks[-1] - task.ticks[0] for task in run.tasks] if run else []
        return run if len(spans) == _NODES and min(spans) >= _WORK else None

    return wait("the job to work again", worked, limit=180)


def _break(lab: Cluster, job: str, kind: str, node: str) -> None:
    lab.lab.fail(node, "xid" if kind == _XID else "crash")
    if kind == _FAILS:  # as the other ranks do once they miss it
        lab.attempt("scancel", "--ctld", "--batch", "--signal=USR1", job)


def _endure(
    faults: int, seed: int, release: str, stop: threading.Event
) -> tuple[list[str], list[str]]:
    """Return the figures, and the problems."""
    with cluster(Spec(1, release, site="production"), stop=stop) as lab:
        lab.configure(
            "guardrails: {drains_per_hour: 100000, drains_per_rack: 9, percent_drained: 100}"
        )
        job_logs.install(lab)
        job = lab.submit(f"-N{_NODES}", f"--time={_MINUTES}", script=job_logs.script())
        began, times = time.time(), defaultdict[str, list[float]](list)
        problems, run = [], _at_work(lab, job, 0)
        try:
            for number, (kind, rank) in enumerate(_plan(faults, seed), 1):
                node, at = sorted(run.nodes)[rank], time.time()
                _break(lab, job, kind, node)
                run = _at_work(lab, job, at)
                times[kind].append(max(task.ticks[0] for task in run.tasks) - at)
                say(f"{lab.version}: fault {number}, {kind}: {times[kind][-1]:.1f} s")
                if node in run.nodes:
                    problems.append(f"after fault {number} it runs on {node} again")
                lab.lab.repair(node)
            job_logs.finish(lab)
            lab.wait_state(job, "COMPLETED")
        except TimeoutError as error:
            problems.append(f"{error}: {lab.job(job)}\n{lab.logs()}")
        runs, view = job_logs.read(lab, job), lab.job(job)
    problems += job_logs.overlaps({job: runs}, [job])
    survived = sum(map(len, times.values()))
    if len(runs) != survived + 1:
        problems.append(f"it ran {len(runs)} times")
    if max(each.limit for each in runs) > 60 * _MINUTES:
        problems.append("its time limit grew")
    figures = [
        f"Slurm {lab.version}: the job survived {survived} of {faults} faults in "
        f"{time.time() - began:.0f} s, and is {view.state} after {view.restarts} restarts",
        *(
            f"  {kind}, {len(each)} times: at work again after {statistics.median(each):.1f} s "
            f"(worst {max(each):.1f})"
            for kind, each in sorted(times.items())
        ),
    ]
    return figures, problems


@click.command("endurance")
@options.releases
@click.option("--faults", type=click.IntRange(1), default=50, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
def main(releases: tuple[str, ...], faults: int, seed: int) -> None:
    """Have one job survive fault after fault, with the default settings for recovery.

    Only the guardrails' caps are lifted, and each node is repaired once the job has left it.
    """
    results = options.side_by_side(partial(_endure, faults, seed), releases)
    for figures, problems in results:
        click.echo("\n".join([*figures, *(f"  {problem}" for problem in problems)]))
    if any(problems for _, problems in results):
        sys.exit(1)
