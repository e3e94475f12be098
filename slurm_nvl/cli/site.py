"""init and topology."""

from __future__ import annotations

import os
from pathlib import Path

import click

from slurm_nvl.cli import common
from slurm_nvl.core.errors import UsageError
from slurm_nvl.files.text import write_text
from slurm_nvl.inventory import read_inventory
from slurm_nvl.site.install import install
from slurm_nvl.slurm.client import installed_version
from slurm_nvl.topology import render


@click.command()
@click.option(
    "--inventory",
    "inventories",
    type=common.FILE,
    multiple=True,
    required=True,
    help="YAML or CSV.",
)
@click.option(
    "--slurm-dir",
    type=common.FILE,
    default=lambda: Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf").parent,
    help="The folder of slurm.conf. [default: that of $SLURM_CONF, or /etc/slurm]",
)
@common.config_option
def init(inventories: tuple[Path, ...], slurm_dir: Path) -> None:
    """Install config, topology, plugins and hooks; print the lines to add to slurm.conf."""
    done = install(inventories, slurm_dir, installed_version(), common.config_path())
    for message in done.messages:
        common.say(message)
    common.say("Add these lines to slurm.conf, joining any lists that it has, and restart Slurm:")
    click.echo("\n".join(done.conf_lines))


@click.group()
def topology() -> None:
    """Turn a rack inventory into Slurm's block topology."""


@topology.command()
@click.argument("files", metavar="FILE...", type=common.FILE, nargs=-1, required=True)
@click.option(
    "--format",
    "form",
    type=click.Choice(["conf", "yaml"]),
    help="topology.conf or topology.yaml. [default: by the name of the output, else conf]",
)
@click.option("-o", "--output", type=common.FILE, help="Write here, not to standard output.")
@common.config_option
def generate(files: tuple[Path, ...], form: str | None, output: Path | None) -> None:
    """Write the topology for YAML or CSV inventories. Needs no Slurm."""
    config = common.config()
    inventory = read_inventory(files, render.largest_rack(config))
    as_yaml = form == "yaml" if form else bool(output and output.suffix in (".yaml", ".yml"))
    renderer = render.render_yaml if as_yaml else render.render_conf
    text = renderer(inventory, render.block_size(inventory, config))
    if output is None or str(output) == "-":
        click.echo(text, nl=False)
    elif output.is_file() and any(map(output.samefile, files)):
        raise UsageError(f"{output} is an inventory, and would be lost: name another output")
    else:
        write_text(output, text)
