"""scripts/benchmark load: what the daemon, the watchers and a failed job ask of the controller."""

from __future__ import annotations

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from drills import options, scale
from harness.calls import calls, calls_by, reset_calls
from harness.cluster import Cluster, cluster, wait
from harness.releases import FIRST_RELEASE, LAST_RELEASE, cluster_of, copy_package, unpack
from harness.story import Story
from slurm_nvl.lab.layout import RUN_DIR, Spec
from slurm_nvl.model.settings import HealthSettings

_WINDOW = 60  # seconds
_PROGRAM = "/usr/local/bin/slurm-nvl"


def _daemons_cpu(lab: Cluster) -> float:
    """Seconds, with those of the commands that it has run."""
    pid = lab.read(f"{RUN_DIR}/daemon.pid").split()[0]
    ticks = lab.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def _idle(lab: Cluster) -> str:
    time.sleep(5)  # its first pass parses every record
    reset_calls(lab)
    began, used = time.monotonic(), _daemons_cpu(lab)
    time.sleep(_WINDOW)
    made, used = calls(lab), _daemons_cpu(lab) - used
    total = calls_by(lab, "slurm")
    seconds = time.monotonic() - began
    return (
        f"{total / seconds:.2f} calls a second, {made['REQUEST_JOB_INFO']} reads of all "
        f"jobs in {seconds:.0f} s, {used / seconds:.1%} of a core"
    )


def _both_daemons(lab: Cluster, story: Story, runs: int) -> None:
    """Only the daemon changes: the hooks and watchers are this checkout's throughout."""
    times, program = [], lab.read(_PROGRAM)
    with tempfile.TemporaryDirectory() as folder:
        copy_package(unpack(FIRST_RELEASE, Path(folder)), "/opt/earlier", lab)
    earlier = program.replace("\n", "\nimport sys; sys.path.insert(0, '/opt/earlier')\n", 1)
    for name, text in ((FIRST_RELEASE, earlier), ("now", program)):
        lab.lab.service("daemon", "stop")
        lab.run("sh", "-c", "rm -f /var/lib/slurm-nvl/*", root=True)
        lab.write(_PROGRAM, text, "755")
        lab.lab.service("daemon", "start")
        idle = _idle(lab)
        times.append(scale.recovery(lab, story, runs))
        click.echo(f"  {name}: {idle}; a recovery {times[-1]:.2f} s")
    click.echo(f"  a recovery takes {times[1] / times[0]:.2f}x as long as it did")


def _with_watchers(lab: Cluster) -> float:
    """Return everyone's calls a second, with as many routine checks as 128 racks would make."""
    interval = HealthSettings.interval * len(lab.lab.spec.inventory.racks) / scale.RACKS
    lab.start("-N32")
    lab.configure(f"health: {{interval: {interval}}}")
    time.sleep(2 * interval)  # each watcher's first check asks
    reset_calls(lab)
    time.sleep(_WINDOW)
    return calls(lab).total() / _WINDOW


def _one_failed_job(lab: Cluster, nodes: int, fault: bool) -> str:
    job = lab.start(f"-N{nodes}")
    victim = max(lab.job(job).nodes)
    lab.wait_for_age(job, 10)
    reset_calls(lab)
    lab.crash_application(job)
    if fault:
        lab.lab.fail(victim)
    # Slurm is not asked while this waits, as that would be counted.
    ended = "remove the fence of job {}" if fault else "JobId={} done"
    log = "/var/log/slurm/" + ("daemon.out" if fault else "slurmctld.log")
    wait("its end", lambda: ended.format(job) in lab.read(log))
    time.sleep(3)
    made = calls(lab)
    lab.run("scancel", job)
    if fault:
        lab.lab.repair(victim)
    wait("idle nodes", lambda: not lab.run("squeue", "-h"))
    tables = made["REQUEST_NODE_INFO"]
    passes = f" ({made['REQUEST_JOB_INFO']} passes of the daemon)" if fault else ""
    each = made.total() / nodes
    return f"{nodes} nodes: {made.total()} calls, {each:.1f} a node, {tables} node tables{passes}"


@click.command("load")
@options.releases
@click.option("--runs", type=click.IntRange(1, 10), default=7, show_default=True)
def main(releases: tuple[str, ...], runs: int) -> None:
    """Calls by sdiag, CPU time and recoveries, beside the daemon of the first release."""
    for release in releases:
        with tempfile.TemporaryDirectory() as folder:
            spec = Spec(3, release)
            with cluster(spec) as lab, cluster_of(unpack(LAST_RELEASE, Path(folder)), spec) as old:
                now, was = ThreadPoolExecutor().map(_with_watchers, (lab, old))
        click.echo(f"Slurm {release}, the checks of 128 racks: {now:.2f} calls a second")
        click.echo(f"  {LAST_RELEASE}: {was:.2f}")
        with cluster(Spec(3, release, site="production")) as lab:
            for fault in (True, False):
                if not fault:
                    lab.lab.service("daemon", "stop")
                click.echo(f"Slurm {release}, a job dies " + ("of an Xid" if fault else "of a bug"))
                for nodes in (4, 16, 48):
                    click.echo(f"  {_one_failed_job(lab, nodes, fault)}")
        for racks in (3, scale.RACKS):
            with cluster(Spec(3, release, paper_racks=racks - 3)) as lab:
                story = Story(lab)
                if racks > 3:
                    scale.fill(lab)
                click.echo(f"Slurm {release}, {racks} racks")
                _both_daemons(lab, story, runs)
