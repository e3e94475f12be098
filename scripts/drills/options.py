"""What the drills' command lines share."""

from __future__ import annotations

import sys

import click

from slurm_nvl.cli.common import say, unwind_on_termination
from slurm_nvl.lab.roots import SUITES
from slurm_nvl.model.errors import NvlError

releases = click.option(
    "--slurm",
    "releases",
    type=click.Choice(list(SUITES)),
    multiple=True,
    default=list(SUITES),
    help="Only this release. [default: both]",
)


def run(command: click.Command) -> None:
    """Labs are removed on the way out, whatever ends the drill."""
    unwind_on_termination()
    try:
        command(prog_name=f"scripts/{command.name}")
    except (NvlError, TimeoutError) as error:
        say(f"{command.name}: {error}")
        sys.exit(1)
