"""scripts/benchmark scale: a real controller with 128 racks, of which three have a slurmd."""

from __future__ import annotations

import random
import re
import statistics
import time
from functools import partial

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from harness.story import Story
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.hostlist import fold

RACKS, JOBS = 128, 10_000

_SUBMIT = """seq "$0" | xargs -P 4 -I @ sh -c \
    'sbatch -Q -N1 -t $((600 + @ % 900)) -o /dev/null --wrap "exec sleep 99999"'"""
# The baseline is the very commands that the pass runs, with their output thrown away.
_PASS_TIMER = """
import resource, subprocess, time
from slurm_nvl.config import load_config
from slurm_nvl.daemon.loop import Daemon
from slurm_nvl.slurm.commands import CommandBackend

calls = []
class Counting(CommandBackend):
    def _run(self, *command):
        calls.append(command)
        return super()._run(*command)

def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start

def read():
    for command in calls:
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

def one_pass():
    calls.clear()
    assert not daemon.one_pass().acted

daemon = Daemon(load_config(), Counting())
for _ in range(4):
    times = timed(one_pass), timed(read)
    print(*times, len(calls), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def _pass(lab: Cluster) -> str:
    lab.lab.service("daemon", "stop")
    runs = [lab.run("python3", "-", root=True, stdin=_PASS_TIMER) for _ in range(7)]
    lab.lab.service("daemon", "start")
    passes = [[list(map(float, line.split())) for line in run.splitlines()] for run in runs]
    first = statistics.median(run[0][0] for run in passes)
    later = list(zip(*(each for run in passes for each in run[1:]), strict=True))
    ours, theirs = map(statistics.median, later[:2])
    calls, kilobytes = map(max, later[2:])
    return (
        f"a quiet pass: {calls:.0f} calls, {ours:.3f} s, {ours / theirs:.2f}x the {theirs:.3f} s "
        f"of those commands alone (the first of a process: {first / theirs:.2f}x); "
        f"{kilobytes / 1024:.0f} MB"
    )


def _idle(lab: Cluster, node: str) -> bool:
    return lab.run("sinfo", "-hn", node, "-o", "%T").strip() == "reserved"


def recovery(lab: Cluster, story: Story, runs: int) -> float:
    times = []
    lab.hold_all_spares()  # so that a repaired node is kept for the next fault
    for run in range(runs):
        time.sleep(random.Random(run).uniform(1, 2))  # out of step with Slurm's one-second tick
        before = lab.job(story.job).restarts
        outcome = story.fail(run * 5 % 32)
        if not outcome.kept_racks:
            raise NvlError(f"the job lost its racks:\n{lab.logs()[-3000:]}")
        times.append(outcome.seconds)
        lab.wait_for_tasks(story.job, restarts=before + 1)
        lab.wait_no_fence()
        lab.lab.repair(outcome.victim)
        wait("the spares", lambda: len(lab.spares()) == 2 * len(lab.lab.spec.inventory.racks))
        lab.run("scancel", f"--nodelist={outcome.victim}")  # whatever took it before it was a spare
        wait("it to be idle", partial(_idle, lab, outcome.victim))
        story.nodes = outcome.after
    say(f"recoveries: {' '.join(f'{seconds:.2f}' for seconds in times)}")
    return statistics.median(times)


def _scheduler(lab: Cluster, cycles: int = 3) -> tuple[float, float]:
    """Milliseconds for a cycle of the main scheduler, and for each job that backfill tries."""
    lab.run("sdiag", "--reset", root=True)

    def figures() -> list[int] | None:
        lab.admin("update", f"JobId={JOBS}", f"Comment={time.time()}")  # wakes both schedulers
        time.sleep(1)
        main, _, backfill = lab.run("sdiag").partition("Backfilling stats")
        wanted = [(main, "Mean cycle"), *((backfill, n) for n in ("Mean cycle", "Depth Mean"))]
        found = [re.search(rf"\t{name}: *(\d+)", text) for text, name in wanted]
        done = re.search(r"Total cycles: *(\d+)", backfill)
        return [int(each[1]) for each in found if each] if done and int(done[1]) >= cycles else None

    main, backfill, depth = wait("cycles of backfill", figures, 600)
    return main / 1000, backfill / max(depth, 1) / 1000


def _reservations(lab: Cluster) -> str:
    """The baseline has the spares drained instead, so that the same nodes are out of reach."""
    lab.lab.service("daemon", "stop")
    # Only the controller needs this, so no slurmd is waited for.
    line = "SchedulerParameters=batch_sched_delay=1,bf_interval=5,bf_max_job_test=100\n"
    lab.write("/etc/slurm/slurm.conf", lab.read("/etc/slurm/slurm.conf") + line)
    lab.admin("reconfigure")
    spares = _scheduler(lab)
    for number, rack in enumerate(lab.lab.spec.inventory.racks[-8:]):
        fields = f"ReservationName=nvl-fence-{number}", f"Nodes={fold(rack.nodes[:16])}"
        rest = "StartTime=now", "Duration=60", "Users=researcher", "Flags=IGNORE_JOBS,FLEX"
        lab.admin("create", "reservation", *fields, *rest)
    fenced = _scheduler(lab)
    lab.admin("update", f"NodeName={fold(lab.spares())}", "State=DRAIN", "Reason=baseline")
    for name in lab.reservations():
        lab.admin("delete", f"ReservationName={name}")
    bare = _scheduler(lab)
    return "\n  ".join(
        f"{what}: {base:.2f} ms with no reservation, {one / base:.2f}x with the spares, "
        f"{many / base:.2f}x with eight fences too"
        for what, base, one, many in zip(
            ("a cycle of the main scheduler", "a job in backfill"),
            bare,
            spares,
            fenced,
            strict=True,
        )
    )


@click.command("scale")
@options.releases
@click.option("--runs", type=click.IntRange(1, 10), default=7, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """A pass, a recovery and Slurm's scheduler, with 128 racks and 10,000 jobs."""
    for release in releases:
        with cluster(Spec(3, release)) as lab:
            story = Story(lab)
            click.echo(f"Slurm {release}, 3 racks\n  {_pass(lab)}")
            small = recovery(lab, story, runs)
        with cluster(Spec(3, release, paper_racks=RACKS - 3)) as lab:
            story = Story(lab)
            fill(lab)
            click.echo(
                f"Slurm {release}, {RACKS} racks, {JOBS:,} jobs, {_on_nodes(lab):,} on nodes"
            )
            click.echo(f"  {_pass(lab)}")
            large = recovery(lab, story, runs)
            click.echo(f"  a recovery: {large:.2f} s, {large / small:.2f}x the {small:.2f} s on 3")
            click.echo(f"  {_reservations(lab)}")


def fill(lab: Cluster) -> None:
    """Beside one job that is there already. It leaves the daemon stopped."""
    say(f"submitting {JOBS:,} jobs")
    lab.lab.service("daemon", "stop")  # it would only slow this down
    lab.run("sh", "-c", _SUBMIT, str(JOBS - 1))
    wait("the racks to fill", lambda: _on_nodes(lab) > 16 * (RACKS - 2), 600)


def _on_nodes(lab: Cluster) -> int:
    return len(lab.run("squeue", "-h", "-t", "running,configuring", "-o", "%i").split())
