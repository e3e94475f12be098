"""events."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from pathlib import Path

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.daemon import journal
from slurm_nvl.model.spans import read_span


@click.command()
@click.option("--job", metavar="ID", help="Only the steps that name this job.")
@click.option("--node", metavar="NAME", help="Only those that name this node by itself.")
@click.option("--since", type=read_span, metavar="TIME", help="Such as 2h or 7d.")
@click.option(
    "--last", "-n", type=click.IntRange(0), default=100, show_default=True, help="0: all."
)
@common.json_option
@common.config_option
def events(
    job: str | None, node: str | None, since: float | None, last: int, as_json: bool
) -> None:
    """Print the audit trail: each step that the daemon took or tried, oldest first."""
    path = Path(common.config().daemon.state_dir, journal.FILE_NAME)
    words = [word for word in (job and f"job {job}", node) if word]
    start = time.time() - since if since else 0
    steps = journal.read_steps(path, start, "".join(words[:1]), -1 if words else last or -1)
    patterns = [re.compile(rf"(?<![\w.-]){re.escape(word)}(?![^\W_]|[.-]\w)") for word in words]
    steps = [step for step in steps if all(each.search(step.what) for each in patterns)][-last:]
    if as_json:
        click.echo(json.dumps({"events": [dataclasses.asdict(step) for step in steps]}, indent=2))
    for step in () if as_json else steps:
        outcome = "" if step.outcome in ("done", "seen") else f" [{step.outcome or 'under way'}]"
        picture.show(f"{time.strftime('%F %T', time.localtime(step.at))}  {step.what}{outcome}")
