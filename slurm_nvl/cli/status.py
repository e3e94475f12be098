"""The status command."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import shutil
import time

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.daemon.state import lack_of_space
from slurm_nvl.files.logs import printable
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.slurm.commands import connect
from slurm_nvl.slurm.privacy import hidden_from_user
from slurm_nvl.views.overview import USES, Overview, retiring_nodes, standbys, survey, swapping_jobs

_LISTED = 8


def _mode(snapshot: Snapshot, config: Config) -> str:
    if (why := snapshot.reservations.pause) is not None:
        return f"stopped: {why}"
    if full := lack_of_space(config):
        return f"stopped: {full}"
    return "observing only" if config.daemon.observe_only else "active"


def _grid(overview: Overview, width: int) -> list[str]:
    """Lay the racks out in as many columns as fit, to be read downwards."""
    names = [printable(rack.name) for rack in overview.racks]
    longest = max((len(rack.nodes) for rack in overview.racks), default=0)
    left = max(map(len, names), default=0) + 1
    cells = [
        name.ljust(left) + picture.letters(rack.nodes.values())
        for name, rack in zip(names, overview.racks, strict=True)
    ]
    step = left + longest + 2
    rows = max(min(len(cells), _LISTED), math.ceil(len(cells) / max(1, (width + 2) // step)))
    lines = ("".join(picture.pad(cell, step) for cell in cells[row::rows]) for row in range(rows))
    return [line.rstrip() for line in lines]


def _section(title: str, items: list[str], width: int) -> list[str]:
    listed = items[:_LISTED]
    if len(items) > _LISTED:
        listed.append(f"and {len(items) - _LISTED} more: see --json")
    lines = (printable(f"  {item}") for item in listed)
    cut = [line if len(line) <= width else line[: width - 3] + "..." for line in lines]
    return ["", f"{title} ({len(items)})", *cut] if items else []


def _page(snapshot: Snapshot, config: Config) -> list[str]:
    overview, width = survey(snapshot, config), max(40, shutil.get_terminal_size().columns)
    counts, reserved, nodes = overview.counts, snapshot.reservations, snapshot.nodes
    out: dict[str, list[str]] = {}
    for rack in overview.racks:
        for node in (node for node, use in rack.nodes.items() if use == "drained"):
            out.setdefault(nodes[node].reason or "+".join(sorted(nodes[node].states)), []).append(
                node
            )
    waiting = sum(job.waits_for_nodes for job in snapshot.jobs.values())
    head = [
        f"{len(overview.racks):,} racks, {sum(counts.values()):,} nodes; "
        f"slurm-nvl is {printable(_mode(snapshot, config))}",
        ", ".join(f"{count:,} {use}" for use, count in counts.items() if count or use in USES[:3]),
        f"free slices: {overview.free_slices}   fragmentation: {overview.fragmentation:.0%}   "
        f"jobs waiting for nodes: {waiting:,}",
    ]
    if bare := [
        rack.name for rack in overview.racks if rack.name not in overview.racks_with_a_spare
    ]:
        head.append(f"racks with no spare now: {printable(brief(bare))}")
    if snapshot.hidden:
        unseen = " and ".join(snapshot.hidden)
        head.append(f"Slurm hides {unseen} from users, so only busy and drained nodes are sure")
    closed = [f"{rack}: {closure.why}" for rack, closure in reserved.closed.items()]
    doing = [
        f"job {job} restarts on {brief(fence.nodes)}" for job, fence in reserved.fences.items()
    ]
    doing += [f"job {job} goes to {brief(fence.nodes)}" for job, fence in reserved.moves.items()]
    doing += [f"job {job} leaves {brief(ns)}" for job, ns in swapping_jobs(snapshot).items()]
    kept = [f"job {job}: {brief(ns) or 'none left'}" for job, ns in standbys(snapshot).items()]
    retiring = [f"{node}: {why}" for node, why in retiring_nodes(snapshot).items()]
    costs = overview.fault_costs
    sizes = {job.handle: job.size for job in snapshot.jobs.values()}
    largest_first = sorted(overview.unprotected, key=lambda job: -sizes[job])
    exposed = [
        f"job {job}: {costs[job].cause}; after a fault {costs[job].words}" for job in largest_first
    ]
    return [
        *(line for text in head for line in common.wrap(text, width)),
        *("", *_grid(overview, width), picture.legend(USES)),
        *_section("Under way", doing, width),
        *_section("Standbys", kept, width),
        *_section("Closed racks", closed, width),
        *_section("Retiring", retiring, width),
        *_section("Out of service", [f"{brief(ns)}: {why}" for why, ns in out.items()], width),
        *_section("Unprotected jobs", exposed, width),
    ]


def _record(snapshot: Snapshot, config: Config) -> dict[str, object]:
    overview, reserved = survey(snapshot, config), snapshot.reservations
    out = (n for rack in overview.racks for n, use in rack.nodes.items() if use == "drained")
    return {
        "time": int(snapshot.now),
        "mode": _mode(snapshot, config),
        "nodes": overview.counts,
        "free_slices": overview.free_slices,
        "fragmentation": round(overview.fragmentation, 4),
        "racks": [dataclasses.asdict(rack) for rack in overview.racks],
        "drained": {node: snapshot.nodes[node].reason for node in out},
        "retiring": retiring_nodes(snapshot),
        "closed_racks": {rack: closure.why for rack, closure in reserved.closed.items()},
        "hidden": snapshot.hidden,
        "recovering_jobs": list(reserved.fences),
        "moving_jobs": list(reserved.moves),
        "swapping_jobs": list(swapping_jobs(snapshot)),
        "standbys": standbys(snapshot),
        "unprotected_jobs": overview.unprotected,
        "racks_with_a_spare": overview.racks_with_a_spare,
        "fault_costs": {job: each.cost.value for job, each in overview.fault_costs.items()},
    }


@click.command()
@click.option("--watch", is_flag=True, help="Draw it again and again, until Ctrl-C.")
@click.option("--interval", type=click.FloatRange(0.1, 3600), default=5.0, show_default=True)
@common.json_option
@common.config_option
def status(watch: bool, interval: float, as_json: bool) -> None:
    """Draw every rack, with free slices, fragmentation and the racks and jobs with no spare."""
    config = common.config()
    slurm = connect(config)
    hidden = hidden_from_user(slurm)

    def text() -> str:
        snapshot = dataclasses.replace(slurm.snapshot(), hidden=hidden)
        if as_json:
            return json.dumps(_record(snapshot, config), indent=None if watch else 2)
        return "\n".join(_page(snapshot, config))

    if not watch:
        click.echo(text())
    with contextlib.suppress(KeyboardInterrupt):
        while watch:
            try:
                shown = text()
                if not as_json:
                    click.clear()
                click.echo(shown)
            except SlurmError as error:
                common.say(str(error))
            time.sleep(interval)
