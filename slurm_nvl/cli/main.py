"""The slurm-nvl command."""

from __future__ import annotations

import signal
import sys

import click

import slurm_nvl
from slurm_nvl.cli import common, lab, services, site, topology, verify
from slurm_nvl.core.errors import NvlError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(slurm_nvl.__version__, prog_name="slurm-nvl")
@common.config_option
def cli() -> None:
    """Rack-sized segments, spares and in-place recovery for NVL72 racks on Slurm."""


for _command in (
    site.init,
    topology.topology,
    services.daemon,
    services.health,
    verify.verify,
    lab.lab,
):
    cli.add_command(_command)


def main() -> None:
    try:
        sys.exit(cli(prog_name="slurm-nvl", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except NvlError as error:
        common.say(f"slurm-nvl: {error}")
        sys.exit(error.exit_status)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
