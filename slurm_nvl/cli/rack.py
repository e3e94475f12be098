"""rack close and rack open."""

from __future__ import annotations

import os
import pwd

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.model.closure import Closure
from slurm_nvl.model.errors import NvlError, suggest
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.drains.closures import reported_faults
from slurm_nvl.slurm.commands import connect
from slurm_nvl.slurm.privacy import require_reservations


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
@common.config_option
def close(name: str, reason: str) -> None:
    """Start no new job in this rack until it is opened. Running jobs go on."""
    slurm = connect(common.config())
    snapshot, why = slurm.snapshot(), f"by {pwd.getpwuid(os.getuid()).pw_name}"
    nodes = frozenset(_named(name, snapshot).nodes)
    closure = Closure(name, nodes, f"{why}: {reason}" if reason else why)
    if name in snapshot.reservations.closed:
        slurm.update_closure(closure)
    else:
        slurm.create_closure(closure)
    jobs = {job.id for node in nodes for job in snapshot.occupants.get(node, ())}
    picture.show(f"Rack {name} is closed. Jobs that still run there: {len(jobs)}.")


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
