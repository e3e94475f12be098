"""init."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from slurm_nvl.cli import common, inventory_options
from slurm_nvl.site.install import install
from slurm_nvl.slurm.client import installed_version


@click.command()
@common.slurm_dir_option
@common.force_option
@inventory_options.with_overrides
def init(files: tuple[Path, ...], overrides: dict[str, Any], slurm_dir: Path, force: bool) -> None:
    """Install config, topology, plugins and hooks; print the lines to add to slurm.conf."""
    done = install(files, slurm_dir, installed_version(), common.config_path(), overrides, force)
    for message in done.messages:
        common.say(message)
    common.say("Add these lines to slurm.conf, joining any lists that it has, and restart Slurm:")
    click.echo("\n".join(done.conf_lines))
