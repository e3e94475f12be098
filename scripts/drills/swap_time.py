"""scripts/benchmark swap."""

from __future__ import annotations

import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from harness.standby import SCRIPT, UNCHANGED, StandbyJob
from harness.story import Story
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import LabError

_SCRIPTS_TAKE = 30  # seconds, each
_SEGMENT, _STANDBY = 4, 2  # so that one job has standbys enough for every run
_OWN_STEP, _MOVED = "nvl-srun", "an unchanged script, on its own node"
_WAYS = (_OWN_STEP, "an unchanged script", _MOVED)


def _slow_scripts(lab: Cluster) -> None:
    for name in ("prolog", "epilog"):
        lab.write(f"/etc/slurm/site-{name}.sh", f"#!/bin/sh\n/bin/sleep {_SCRIPTS_TAKE}\n", "755")


def _swaps(lab: Cluster, nodes: int, runs: int, way: str) -> list[float]:
    """From the Xid's line in the kernel log until the last of the new step's tasks has started."""
    lab.configure("guardrails: {drains_per_rack: 9, percent_drained: 100}")
    held = nodes // _SEGMENT * (_SEGMENT + _STANDBY)
    lab.run("sacctmgr", "-i", "modify", "qos", "capped", "set", f"GrpTRES=node={held}", root=True)
    flags, script = (
        (f"--segment={_SEGMENT}", "--qos=capped"),
        SCRIPT if way == _OWN_STEP else UNCHANGED,
    )
    job = StandbyJob(lab, *flags, nodes=nodes, standby=_STANDBY, script=script)
    # The first launch waits for the scripts as any job's does, which is not what is measured.
    wait("its first steps", lambda: "standbys" not in lab.run("squeue", "--steps", "-o%j"))
    _slow_scripts(lab)
    waiting = [lab.submit("-N1", option) for option in ("--qos=capped", f"-dafterany:{job.id}")]
    # A node that the job gives back leaves that much of the quota, so the rival wants more.
    lab.admin("update", f"JobId={waiting[0]}", f"NumNodes={_SEGMENT * 4}")
    victims = itertools.chain(job.first[1::_SEGMENT], job.first[2::_SEGMENT])
    if way == _MOVED:  # each is the first in its turn, for as long as their rack has standbys
        victims = itertools.chain(
            job.first[: sum(node[:3] == job.first[0][:3] for node in job.standbys)]
        )
    times = []
    for attempt, victim in zip(range(1, runs + 1), victims, strict=False):
        run = f"0.{attempt}" if way == _OWN_STEP else f"{attempt}.0"
        time.sleep(random.Random(attempt).uniform(2, 3))
        lab.lab.fail(victim)
        time.sleep(2)  # looking would take the processor from the swap
        job.ranks(run)
        logged = lab.xid_logged_at(victim)
        times.append(max(at for _, at in job.starts()[run].values()) - logged)
        job.wait_until_without(victim)
    if lab.job(job.id).restarts or {lab.job(each).state for each in waiting} != {"PENDING"}:
        raise LabError("the job was restarted, or a waiting job got ahead of it")
    return times


def _expedited(lab: Cluster, story: Story) -> float:
    began = time.time()
    lab.admin("update", f"NodeName={sorted(story.nodes)[1]}", "State=DOWN", "Reason=Xid 79")
    time.sleep(2 * _SCRIPTS_TAKE - 1)  # no less can be enough
    lab.wait_for_tasks(story.job, restarts=1, limit=300)
    return time.time() - began


def _stock(release: str, nodes: int, started: list[bool]) -> float:
    with cluster(Spec(3, release, stock=True, site="production")) as lab:
        try:
            lab.add_to_slurm_conf("SlurmctldParameters=enable_expedited_requeue")
            story = Story(lab, "--requeue=expedite", nodes=nodes)
            _slow_scripts(lab)
        finally:
            started.append(True)
        return _expedited(lab, story)


@click.command("swap")
@options.releases
@click.option("--runs", type=click.IntRange(1, 12), default=10, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Time a 32-node job's swaps, with a Prolog and an Epilog of 30 s, beside expedited requeue."""
    for release in releases:
        with ThreadPoolExecutor(1) as pool:
            started: list[bool] = []
            stock = None if release == "24.11" else pool.submit(_stock, release, 32, started)
            wait("the stock lab", lambda: not stock or started or stock.done(), 300)  # noqa: B023
            for way in _WAYS:
                with cluster(Spec(3, release, site="production")) as lab:
                    times = _swaps(lab, 32, runs, way)
                median = statistics.median(times)
                click.echo(f"Slurm {release}, {way}: {median:.2f} s (worst {max(times):.2f})")
            if stock:
                seconds = stock.result()
                click.echo(f"  stock, --requeue=expedite: {seconds:.1f} s, {seconds / median:.0f}x")
