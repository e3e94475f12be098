"""scripts/benchmark service."""

from __future__ import annotations

import statistics
import time

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from harness.programs.worker import COLD_START
from harness.service import WORKERS, Service
from slurm_nvl.lab.layout import Spec


def _outage(lab: Cluster, standbys: bool, fault: str) -> tuple[float, int]:
    """Return the seconds without the worker that is hit, and the requests that the others drop."""
    service = Service(lab, standbys)
    lab.wait_for_roll_call()
    hit = max(WORKERS, key=service.nodes.__getitem__)
    began, victim = time.time(), service.nodes[hit]
    lab.lab.fail(victim, fault)
    if fault == "xid":
        began = lab.xid_logged_at(victim)
    time.sleep(COLD_START + 1)  # looking would take the processor from the swap
    back = service.next_answer(hit, began).at
    others = [worker for worker in WORKERS if worker != hit]
    wait("the others", lambda: all(service.answers(worker, back + 1) for worker in others))
    dropped = sum(service.dropped(worker, began) for worker in others)
    service.stop()
    lab.lab.repair(victim)
    wait("an empty queue", lambda: not lab.run("squeue", "-h"), 120)
    return back - began, dropped


@click.command("service")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Time the replacement of one of four workers, beside a requeue of the same service."""
    for release in releases:
        click.echo(f"Slurm {release}: a worker's cold start takes {COLD_START} s")
        with cluster(Spec(1, release, site="production")) as lab:
            for fault in ("xid", "crash"):
                for way, standbys in (("a standby", True), ("a requeue", False)):
                    count = runs if fault == "xid" else 1  # a crash takes recovery.silence to find
                    times, dropped = zip(
                        *(_outage(lab, standbys, fault) for _ in range(count)), strict=True
                    )
                    click.echo(
                        f"  {fault}, {way}: back in {statistics.median(times):.1f} s "
                        f"(worst {max(times):.1f}); the other three drop {max(dropped)} requests"
                    )
