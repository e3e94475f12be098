"""The verify command."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import sys

import click

from slurm_nvl.cli import common
from slurm_nvl.model.hints import MAX_GPUS
from slurm_nvl.policy.segments import group_size
from slurm_nvl.slurm.commands import connect
from slurm_nvl.submit.verify import layout

_GPUS = click.IntRange(1, MAX_GPUS)
_CUTS_SHOWN = 5


@click.command()
@click.option("--tp", "--nvl-tp", "tp", type=_GPUS, help="[default: as the job declared]")
@click.option("--cp", "--nvl-cp", "cp", type=_GPUS)
@click.option("--ep", "--nvl-ep", "ep", type=_GPUS)
@click.option("--etp", "--nvl-etp", "etp", type=_GPUS)
@click.option("--export", is_flag=True, help="Print shell variables with racks and segments.")
@common.json_option
@common.config_option
def verify(export: bool, as_json: bool, **sizes: int | None) -> None:
    """Inside a job: check that each parallel group sits in one rack. Exits with 1 if not."""
    config = common.config()
    group = group_size(**{name: size or 0 for name, size in sizes.items()})
    found = layout(os.environ, group, config, connect(config))
    racks = len({place.rack for place in found.places})
    if as_json:
        click.echo(json.dumps({"ok": not found.cuts} | dataclasses.asdict(found)))
    elif export:
        for name, value in found.variables(os.environ.get("SLURMD_NODENAME", "")).items():
            click.echo(f"export {name}={shlex.quote(value)}")
    elif not found.cuts:
        click.echo(f"ok: each group of {found.group} ranks is in one rack ({racks} in all)")
    for cut in found.cuts[:_CUTS_SHOWN]:
        common.say(f"ranks {cut.first_rank} to {cut.last_rank} span {', '.join(cut.racks)}")
    if found.cuts:
        common.say(
            f"{len(found.cuts)} groups of {found.group} ranks span racks: declare the groups to "
            "nvl-sbatch, and keep the tasks in block order"
        )
        sys.exit(1)
