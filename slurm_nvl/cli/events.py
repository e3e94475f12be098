"""events."""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.daemon import journal
from slurm_nvl.model.spans import read_span


@click.command()
@click.option("--job", metavar="ID", help="Only the steps taken on this job, or for its sake.")
@click.option("--node", metavar="NAME", help="Only those taken on this node, or for its fault.")
@click.option("--incident", metavar="ID", help="Only those of this incident, as --json names it.")
@click.option("--since", type=read_span, metavar="TIME", help="Such as 2h or 7d.")
@click.option(
    "--last", "-n", type=click.IntRange(0), default=100, show_default=True, help="0: all."
)
@common.json_option
@common.config_option
def events(
    job: str | None,
    node: str | None,
    incident: str | None,
    since: float | None,
    last: int,
    as_json: bool,
) -> None:
    """Print the audit trail: each step that the daemon took or tried, oldest first."""
    path = Path(common.config().daemon.state_dir, journal.FILE_NAME)
    start = time.time() - since if since else 0
    steps = journal.read_steps(path, start, last=last or -1, job=job, node=node, incident=incident)
    if as_json:
        click.echo(json.dumps({"events": [dataclasses.asdict(step) for step in steps]}, indent=2))
        return
    for step in steps:
        outcome = "" if step.outcome in ("done", "seen") else f" [{step.outcome or 'under way'}]"
        picture.show(f"{time.strftime('%F %T', time.localtime(step.at))}  {step.what}{outcome}")
