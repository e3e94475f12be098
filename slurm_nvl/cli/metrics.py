"""The metrics command."""

from __future__ import annotations

import sys

import click

from slurm_nvl.cli import common
from slurm_nvl.daemon.metrics import Exporter
from slurm_nvl.slurm.commands import connect


@click.command()
@common.config_option
def metrics() -> None:
    """Print the cluster's figures once, in Prometheus's text format."""
    config = common.config()
    snapshot = connect(config).snapshot()
    exporter = Exporter(config)
    sys.stdout.buffer.write(exporter.text(snapshot))
    if exporter.uncounted:
        common.say(
            "nvl_steps_total is NaN, as only root and SlurmUser on the daemon's machine can count "
            f"its steps ({exporter.uncounted})"
        )
