"""The part of scripts/benchmark training in which the job saves to a kept folder."""

from __future__ import annotations

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import click

from harness import kept_training
from harness.cluster import IMPATIENT_TIMEOUT, Cluster, cluster
from harness.kept_training import NONE, PLAIN, STEPS, Training, restart_in
from slurm_nvl.lab.layout import Spec

_RACK = "the loss of a rack"
_COLLECTIVE_TIMEOUT = 3  # seconds
# Two nodes in each of two racks. It may use three of each rack, so its segments cannot share one.
_SHAPE = ("-N4", "--segment=2", "--exclude=r[01-03]n[04-18]", "--nvl-stall=1h")


def _recover(lab: Cluster, module: str, fault: str, step: int) -> tuple[float, int, str]:
    """Return the seconds to the next step, the steps lost, and the final loss."""
    job = Training(lab, module, *_SHAPE, timeout=_COLLECTIVE_TIMEOUT)
    job.until(1)
    own = sorted(lab.job(job.id).nodes)[2:]
    victims = own[:1]
    if fault == _RACK:
        victims = own + [n for n in lab.lab.spec.nodes if n[:3] == own[0][:3] and n not in own]
    job.until(step)
    at = time.time()
    with ThreadPoolExecutor(2) as hands:
        list(
            hands.map(
                lambda node: lab.lab.fail(node, "xid" if fault == "Xid" else "crash"), victims
            )
        )
        steps = job.until(STEPS)
        list(hands.map(lab.lab.repair, victims))
    lab.wait_state(job.id, "COMPLETED")
    first, lost = restart_in(steps)
    return first.at - at, lost, steps[-1].loss


def report(release: str, runs: int, crashes_only: bool) -> None:
    """Each fault comes at a seeded step between two shared checkpoints, the same for both jobs."""
    with cluster(Spec(3, release, site="production", slurmd_timeout=IMPATIENT_TIMEOUT)) as lab:
        lab.configure(
            "guardrails: {drains_per_hour: 100000, drains_per_rack: 18, percent_drained: 100}\n"
            "spares: {hold: none}"  # or they could be the few nodes that the job may use
        )
        kept_training.install(lab)
        lab.wait_for_roll_call()
        loss, chance = Training(lab, NONE, *_SHAPE).until(STEPS)[-1].loss, random.Random(1)
        click.echo(f"Slurm {release}: local saves every 5 steps, and shared ones every 30")
        for fault in ["Xid", "crash", _RACK][crashes_only:]:
            steps = [chance.randrange(33, 55) for _ in range(runs)]
            for name, module in (("a kept folder", PLAIN), ("no kept folder", NONE)):
                results = [_recover(lab, module, fault, step) for step in steps]
                times, lost, losses = zip(*results, strict=True)
                same = "the same" if set(losses) == {loss} else "ANOTHER"
                click.echo(
                    f"  {name}, {fault}: {statistics.median(times):.1f} s "
                    f"(worst {max(times):.1f}), {statistics.median(lost):g} steps lost "
                    f"(worst {max(lost)}), {same} loss"
                )
