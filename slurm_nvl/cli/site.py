"""init, uninstall and doctor."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slurm_nvl.cli import common, inventory_options
from slurm_nvl.config import DEFAULT_PATH, load_config, named_path
from slurm_nvl.files.logs import printable
from slurm_nvl.model.settings import Config
from slurm_nvl.site.changes import Change
from slurm_nvl.site.doctor import FAILURE, OK, WARNING, examine
from slurm_nvl.site.install import install
from slurm_nvl.site.uninstall import Removal
from slurm_nvl.slurm.commands import connect, installed_version

_DIFF_LINES = 40
_COLOURS = {OK: "green", WARNING: "yellow", FAILURE: "red"}

_dry_run = click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask. Only a terminal is asked.")


def _approver(dry_run: bool, yes: bool) -> Callable[[list[Change], list[str]], bool]:
    def approve(changes: list[Change], warnings: list[str]) -> bool:
        lines = [*warnings, "The changes:" if changes else "No file needs a change."]
        for change in changes:
            lines.append(f"  {change.summary}")
            lines += [f"    {line}" for line in change.diff[:_DIFF_LINES]]
            if len(change.diff) > _DIFF_LINES:
                lines.append("    ...")
        for line in lines:
            common.say(printable(line))
        asks = changes and not (dry_run or yes) and sys.stdin.isatty() and sys.stderr.isatty()
        if asks and not click.confirm("Go ahead?", err=True):
            common.say("Nothing was changed.")
            sys.exit(1)
        return not dry_run

    return approve


def _site_config(slurm_dir: Path) -> tuple[Config, Path]:
    named = named_path(common.config_path())
    path = (named or slurm_dir / DEFAULT_PATH.name).absolute()
    return load_config(path) if named or path.exists() else Config(), path


@click.command()
@common.slurm_dir_option
@common.force_option
@click.option(
    "--edit-slurm-conf", is_flag=True, help="Also add the lines, so that they can be undone."
)
@click.option("--active", is_flag=True, help="Do not start a new site in observe-only mode.")
@_dry_run
@_yes
@inventory_options.with_overrides
def init(
    files: tuple[Path, ...],
    overrides: dict[str, Any],
    slurm_dir: Path,
    force: bool,
    edit_slurm_conf: bool = False,
    active: bool = False,
    dry_run: bool = False,
    yes: bool = False,
) -> None:
    """Install config, topology, plugins and hooks; print the lines to add to slurm.conf."""
    done = install(
        *(files, slurm_dir, installed_version(), common.config_path(), overrides, force),
        observe=not active,
        edit_conf=edit_slurm_conf,
        approve=_approver(dry_run, yes),
    )
    for message in done.messages:
        if message not in done.warnings:  # those were shown with the list of changes
            common.say(message)
    if done.observing and not dry_run:
        common.say("slurm-nvl only observes. nvl.yaml says how to let it act.")
    if done.missing_lines:
        common.say("Add these lines to slurm.conf, in place of any with their keys but Epilog:")
        click.echo("\n".join(done.missing_lines))
    elif not dry_run:
        common.say("slurm.conf has every line that slurm-nvl needs.")
    if not dry_run:
        copy = "" if done.configless else f"copy {slurm_dir} to every node, and "
        common.say(f"Then {copy}run 'scontrol reconfigure'.")


@click.command()
@common.slurm_dir_option
@click.option("--keep-topology", is_flag=True, help="Do not put the site's earlier topology back.")
@click.option("--purge", is_flag=True, help="Also delete nvl.yaml and the journal.")
@_dry_run
@_yes
@common.config_option
def uninstall(slurm_dir: Path, keep_topology: bool, purge: bool, dry_run: bool, yes: bool) -> None:
    """Undo init. Run it, reconfigure Slurm, and run it once more."""
    config, path = _site_config(slurm_dir)
    removal = Removal(slurm_dir, config, path, connect(config), keep_topology)
    messages, last = removal.run(purge, _approver(dry_run, yes))
    for message in messages:
        common.say(printable(message))
    if not dry_run:
        again = f"Copy {slurm_dir} to every node, run 'scontrol reconfigure', and run this again."
        click.echo("slurm-nvl is removed from Slurm." if last else again)


@click.command()
@common.slurm_dir_option
@click.option("--no-nodes", is_flag=True, help="Do not log in to the compute nodes to check them.")
@common.json_option
@common.config_option
def doctor(slurm_dir: Path, as_json: bool, no_nodes: bool = False) -> None:
    """Check all that slurm-nvl assumes of the cluster, and say how to fix what does not hold."""
    config, path = _site_config(slurm_dir)
    checks = list(examine(slurm_dir, config, path, connect(config), nodes=not no_nodes))
    if as_json:
        click.echo(json.dumps({"checks": [check._asdict() for check in checks]}, indent=2))
    for check in () if as_json else checks:
        status = click.style(f"{check.status:8}", fg=_COLOURS[check.status])
        click.echo(f"{status}{check.name:20}{printable(check.found)}")
        for line in common.wrap(printable(check.fix), 72):
            click.echo(f"{'':8}{line}")
    sys.exit(any(check.status == FAILURE for check in checks))
