"""The defrag command."""

from __future__ import annotations

import json
import math
import sys

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.daemon.defragment import carry_out
from slurm_nvl.daemon.state import read_state
from slurm_nvl.files.logs import printable
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.model.spans import span
from slurm_nvl.policy.defrag.proposal import MoveProposal, propose
from slurm_nvl.slurm.commands import connect
from slurm_nvl.views.overview import rack_uses


@click.command()
@click.option("--apply", is_flag=True, help="Carry the moves out, and wait until they are over.")
@common.json_option
@common.config_option
def defrag(apply: bool, as_json: bool) -> None:
    """Show the moves that would gather free nodes for a job that fragmentation blocks."""
    config = common.config()
    slurm = connect(config)
    snapshot, history = read_state(config, slurm)
    proposal = propose(snapshot, config, history)
    if not as_json:
        _draw(proposal, snapshot, config)
    started = None
    if apply and proposal.job:
        common.start_logging(None, config)
        started = carry_out(proposal, config, slurm)
    if as_json:
        click.echo(json.dumps(_record(proposal, snapshot) | {"started": started}, indent=2))
    elif proposal.job and started is None:
        common.say("Nothing was changed: add --apply to carry this out.")
    elif proposal.job:
        outcome = "is running" if started else "did not start: see 'slurm-nvl events'"
        click.echo(f"Job {proposal.job.handle} {outcome}.")
    sys.exit(1 if started is False else 0)


def _record(proposal: MoveProposal, snapshot: Snapshot) -> dict[str, object]:
    return {
        "job": proposal.job and proposal.job.handle,
        "nodes": fold(proposal.nodes),
        "moves": [
            {
                "job": move.job.handle,
                "from": fold(move.job.nodes),
                "to": fold(move.to),
                "node_hours": round(move.cost, 3),
            }
            for move in proposal.moves
        ],
        "node_hours": round(proposal.cost, 3),
        "wait_seconds": round(proposal.wait) if math.isfinite(proposal.wait) else None,
        "passed_over": {snapshot.jobs[j].handle: why for j, why in proposal.passed_over.items()},
        "obstacle": proposal.obstacle or None,
    }


def _draw(proposal: MoveProposal, snapshot: Snapshot, config: Config) -> None:
    for job, why in proposal.passed_over.items():
        picture.show(f"No move for job {snapshot.jobs[job].handle}: {why}.")
    if not proposal.job:
        obstacle = f": {proposal.obstacle}" if proposal.obstacle else ""
        picture.show(f"Nothing to do{obstacle}.")
        return
    wait = span(proposal.wait) if math.isfinite(proposal.wait) else "without end"
    click.echo(f"Job {proposal.job.handle} would wait {wait}, going by time limits.\n")
    leaving = dict.fromkeys((n for move in proposal.moves for n in move.job.nodes), "moves")
    after = dict.fromkeys(leaving, "free") | dict.fromkeys(proposal.nodes, "waiting job")
    after |= dict.fromkeys((node for move in proposal.moves for node in move.to), "moves")
    racks = [rack for rack in rack_uses(snapshot, config) if after.keys() & rack.nodes.keys()]
    names = [printable(rack.name) for rack in racks]
    left, middle = max(map(len, names)) + 2, max(6, *(len(rack.nodes) for rack in racks)) + 4
    click.echo(" " * left + "before".ljust(middle) + "after")
    shown: dict[str, None] = {}
    for name, rack in zip(names, racks, strict=True):
        old, new = (
            [side.get(n, use) for n, use in rack.nodes.items()] for side in (leaving, after)
        )
        shown |= dict.fromkeys(old + new)
        drawn = picture.pad(picture.letters(old), middle) + picture.letters(new)
        click.echo(name.ljust(left) + drawn)
    click.echo(f"{picture.legend(shown)}\n")
    for move in proposal.moves:
        way = f"{fold(move.job.nodes)} to {fold(move.to)}"
        click.echo(f"Move job {move.job.handle} from {way}: {move.cost:.2f} node-hours")
    click.echo(f"Cost: {proposal.cost:.2f} node-hours, if no job manages to checkpoint.")
