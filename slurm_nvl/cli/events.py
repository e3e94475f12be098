"""The events command."""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.daemon import journal
from slurm_nvl.model.spans import read_span

_USUALLY_SHOWN = 100


@click.command()
@click.option("--job", metavar="ID", help="Only the steps taken on this job, or for its sake.")
@click.option("--node", metavar="LIST", help="Only those that concern any of these nodes.")
@click.option("--incident", metavar="ID", help="Only those of this incident, as --json names it.")
@click.option("--since", type=read_span, metavar="TIME", help="Such as 2h or 7d.")
@click.option(
    "--last",
    "-n",
    type=click.IntRange(0),
    help=f"Only so many of the latest; 0: all. [default: {_USUALLY_SHOWN}, or all with --since]",
)
@common.json_option
@common.config_option
def events(
    job: str | None,
    node: str | None,
    incident: str | None,
    since: float | None,
    last: int | None,
    as_json: bool,
) -> None:
    """Print the audit trail: each step that the daemon took or tried, oldest first."""
    path = Path(common.config().daemon.state_dir, journal.FILE_NAME)
    start = 0 if since is None else time.time() - since
    most = _USUALLY_SHOWN if last is None and since is None else last
    fetched = most + 1 if most else -1  # one more tells whether any is left out
    steps = journal.read_steps(path, start, last=fetched, job=job, node=node, incident=incident)
    truncated = len(steps) == fetched
    if truncated:
        del steps[0]
    if as_json:
        listed = [dataclasses.asdict(step) for step in steps]
        click.echo(json.dumps({"events": listed, "truncated": truncated}, indent=2))
        return
    for step in steps:
        outcome = "" if step.outcome in ("done", "seen") else f" [{step.outcome or 'under way'}]"
        picture.show(f"{time.strftime('%F %T', time.localtime(step.at))}  {step.what}{outcome}")
    if truncated and last is None:
        common.say(f"These are the last {most} steps. For earlier ones, give --since or --last 0.")
