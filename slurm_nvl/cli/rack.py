"""rack close and rack open."""

from __future__ import annotations

import os
import pwd
import time

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.files.logs import printable
from slurm_nvl.model.closure import Closure
from slurm_nvl.model.errors import NvlError, SlurmError, suggest
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.drains.closures import reported_faults
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.commands import connect
from slurm_nvl.slurm.privacy import require_reservations
from slurm_nvl.views.closing import fates_of_jobs, with_closure

# In seconds:
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30  # between looks at a rack that is being waited for
_LONGEST_RESTORE = 300


@click.group()
def rack() -> None:
    """Keep new jobs out of a whole rack, and let them in again."""


def _named(name: str, snapshot: Snapshot) -> Rack:
    racks = {each.name: each for each in snapshot.racks}
    if not racks:
        raise NvlError("Slurm has no blocks, and so no racks: run 'slurm-nvl doctor'")
    if name not in racks:
        raise NvlError(f"Slurm has no rack {name!r}: {suggest(name, racks)}")
    return racks[name]


@rack.command()
@click.argument("name", metavar="RACK")
@click.option("--reason", default="", help="Shown by status and why.")
@click.option("--evacuate", is_flag=True, help="Also have the daemon move its jobs to other racks.")
@click.option("--wait", is_flag=True, help="Return only once the rack is empty.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and change nothing.")
@common.config_option
def close(name: str, reason: str, evacuate: bool, wait: bool, dry_run: bool) -> None:
    """Start no new job in this rack until it is opened. Running jobs go on, unless evacuated."""
    config = common.config()
    slurm = connect(config)
    snapshot, why = slurm.snapshot(), f"by {pwd.getpwuid(os.getuid()).pw_name}"
    nodes = frozenset(_named(name, snapshot).nodes)
    closure = Closure(name, nodes, f"{why}: {reason}" if reason else why, evacuates=evacuate)
    if not dry_run:
        is_new = name not in snapshot.reservations.closed
        (slurm.create_closure if is_new else slurm.update_closure)(closure)
    jobs = {job.id for node in nodes for job in snapshot.occupants.get(node, ())}
    done = "would be" if dry_run else "is"
    picture.show(f"Rack {name} {done} closed. Jobs that still run there: {len(jobs)}.")
    for line in fates_of_jobs(closure, with_closure(snapshot, closure), config):
        picture.show(line)
    if wait and not dry_run:
        _wait_until_empty(name, slurm)


def _wait_until_empty(name: str, slurm: Backend) -> None:
    """Say what is awaited, whenever that changes. The daemon does all the work."""
    said, pause = "", _FIRST_PAUSE
    while True:
        try:
            awaited = _awaited(name, slurm)
        except SlurmError as error:
            awaited = f"Slurm: {error}"
        if not awaited:
            return picture.show(f"Rack {name} is empty.")
        if awaited != said:
            common.say(printable(f"Waiting for {awaited}"))
            said, pause = awaited, _FIRST_PAUSE
        time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))


def _awaited(name: str, slurm: Backend) -> str:
    """Return what still needs the rack's nodes, or ""."""
    snapshot = slurm.snapshot()
    if not (closure := snapshot.reservations.closed.get(name)):
        raise NvlError(f"rack {name} has been opened again")
    fences, jobs = snapshot.reservations.fences.values(), snapshot.jobs.values()
    leaving = {fence.job for fence in fences if fence.origin & closure.nodes}
    there = [
        job
        for job in jobs
        if job.nodes & closure.nodes and (job.on_nodes or job.state == "COMPLETING")
    ]
    stages = {job.handle: "runs there" for job in there}
    stages |= {job.handle: "is moving" for job in jobs if job.id in leaving}
    for job in jobs:
        # Its last save may be only on the nodes that it has left, until its script has started.
        fetches = job.marks.keep and job.marks.restarts and job.state == "RUNNING"
        if (
            fetches
            and snapshot.now < job.started + _LONGEST_RESTORE
            and not any(step.is_the_jobs for step in slurm.steps(job))
        ):
            stages.setdefault(job.handle, "is fetching its kept folder")
    if stages:
        return "; ".join(f"job {job}, which {stage}" for job, stage in sorted(stages.items()))
    ending = [
        node
        for node in closure.nodes
        if snapshot.nodes[node].completing or snapshot.nodes[node].busy
    ]
    return f"the jobs on {brief(ending)} to end" if ending else ""


@rack.command("open")
@click.argument("name", metavar="RACK")
@common.config_option
def open_rack(name: str) -> None:
    """Let jobs into a closed rack again."""
    slurm = connect(common.config())
    snapshot = slurm.snapshot()
    closure = snapshot.reservations.closed.get(name)
    if closure is None:
        require_reservations(slurm, f"rack {_named(name, snapshot).name} is closed")
        picture.show(f"Rack {name} was not closed.")
        return
    nodes = [snapshot.nodes[node] for node in closure.nodes if node in snapshot.nodes]
    if faults := reported_faults(nodes):
        raise NvlError(
            f"rack {name} stays closed, as {brief(node.name for node in faults)} still report a "
            "fault: repair them and run 'slurm-nvl health check --report' there, or drain them"
        )
    slurm.delete_closure(closure)
    picture.show(f"Rack {name} is open.")
