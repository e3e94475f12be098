"""scripts/benchmark harm."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import click

from drills import options
from harness.cluster import Cluster, cluster, wait
from slurm_nvl.lab.layout import Spec

# Each runs inside the lab and prints seconds, so that the way in and out is not timed.
_ARRAY = """start=$(date +%s.%N); sbatch -Q -o /dev/null "$@"
while squeue -h | grep -q .; do sleep 0.2; done; echo "$(date +%s.%N) $start" """
_URGENT = """start=$(date +%s.%N)
job=$(sbatch --parsable -N16 --exclusive -q urgent --wrap 'date +%s.%N')
until [ -s "slurm-$job.out" ]; do sleep 0.05; done; echo "$(cat "slurm-$job.out") $start" """
_EXIT = """job=$(sbatch --parsable --exclusive "$@" --wrap 'sleep 1; srun true; date +%s.%N')
until [ -s "slurm-$job.out" ]; do sleep 0.02; done
until squeue -h -t all -j "$job" -o %T | grep -q COMPLETED; do sleep 0.01; done
echo "$(date +%s.%N) $(cat "slurm-$job.out")" """


def _seconds(lab: Cluster, script: str, *arguments: str) -> float:
    end, start = lab.run("timeout", "300", "sh", "-c", script, "-", *arguments).split()
    return float(end) - float(start)


def _failing_array(lab: Cluster) -> float:
    return _seconds(lab, _ARRAY, "-N2", "--array=1-72", "--wrap=exit 1")


def _short_array(lab: Cluster) -> float:
    return _seconds(lab, _ARRAY, "-N1", "--array=1-500", "--wrap=true")


def _preemption(lab: Cluster) -> float:
    """From an urgent job's submission to its first line, with every rack full."""
    victims = [lab.start("-N16", "--qos=scavenger", user="bob") for _ in range(lab.lab.spec.racks)]
    seconds = _seconds(lab, _URGENT)
    lab.run("scancel", *victims, root=True)
    wait("the queue to empty", lambda: not lab.run("squeue", "-h", root=True))
    return seconds


def _exit_of_one_node(lab: Cluster) -> float:
    return _seconds(lab, _EXIT, "-N1")


def _exit_of_32_nodes(lab: Cluster) -> float:
    return _seconds(lab, _EXIT, "-N32", "--segment=16")


# By site: each case's name, its measure, and how many times more runs it gets than the slow ones.
# The arrays run on the plain site, as the production site's own EpilogSlurmctld slows stock too.
_CASES: dict[str, list[tuple[str, Callable[[Cluster], float], int]]] = {
    "plain": [
        ("72 tasks of 2 nodes that fail", _failing_array, 1),
        ("500 tasks of 1 node that do nothing", _short_array, 1),
    ],
    "production": [
        ("a preemption", _preemption, 1),
        ("a healthy exit, 1 node", _exit_of_one_node, 3),
        ("a healthy exit, 32 nodes", _exit_of_32_nodes, 3),
    ],
}


@click.command("harm")
@options.releases
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Time what a cluster with no fault does, in turn with stock Slurm. These are medians."""
    for release in releases:
        click.echo(f"Slurm {release:32} ours s  stock s   ratio   more s")
        for site, cases in _CASES.items():
            with (
                cluster(Spec(3, release, site=site)) as ours,
                cluster(Spec(3, release, stock=True, site=site)) as stock,
            ):
                stock.add_to_slurm_conf("SchedulerParameters=batch_sched_delay=1")
                for name, measure, times in cases:
                    pairs = [(measure(ours), measure(stock)) for _ in range(runs * times)]
                    mine, its = (statistics.median(side) for side in zip(*pairs, strict=True))
                    figures = f"{mine:6.2f} {its:8.2f} {mine / its:6.2f}x {mine - its:+8.2f}"
                    click.echo(f"  {name:36} {figures}")
