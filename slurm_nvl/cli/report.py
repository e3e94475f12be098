"""The report command."""

from __future__ import annotations

import json
import re
from pathlib import Path

import click

from slurm_nvl.cli import common, picture
from slurm_nvl.cli.planning_options import time
from slurm_nvl.files.logs import printable
from slurm_nvl.files.text import write_text
from slurm_nvl.ledger import tables
from slurm_nvl.ledger.costs import Assumed
from slurm_nvl.ledger.gather import gather
from slurm_nvl.ledger.page import page

_MOST_ROWS = 10


@click.command()
@click.option("--since", type=time, metavar="TIME", default="7d", show_default=True)
@click.option("--job", metavar="ID", default="", help="Only this job.")
@click.option("--checkpoint-interval", type=time, help="[default: defrag.checkpoint_interval]")
@click.option("--restart-time", type=time, help="A job's start-up. [default: defrag.restart_time]")
@click.option("--html", type=common.FILE, help="Also write a page, with a rack map and a timeline.")
@common.json_option
@common.config_option
def report(
    since: float,
    job: str,
    checkpoint_interval: float | None,
    restart_time: float | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Say what faults have cost, which nodes are to blame, and what slurm-nvl has saved."""
    if not re.fullmatch("([0-9]{1,10}([_+][0-9]{1,10})?)?", job):
        raise click.BadParameter("give a job's id, such as 1234 or 1234_5", param_hint="--job")
    config = common.config()
    usual = config.defrag
    assumed = Assumed(
        checkpoint_interval or usual.checkpoint_interval, restart_time or usual.restart_time
    )
    found = gather(config, since, job, assumed)
    record = found.record()
    if as_json:
        click.echo(json.dumps(record, indent=2))
    else:
        _say(*tables.summary(record))
        for title, rows in tables.tables(record, _MOST_ROWS):
            cells = [[printable(cell) for cell in row] for row in rows]
            click.echo("\n".join(["", title, *picture.table(cells)]))
        _say("", *record["notes"])
    if html:
        write_text(html, page(record, found.racks))
        common.say(f"wrote {html}")


def _say(*lines: str) -> None:
    for line in lines:
        click.echo("\n".join(common.wrap(printable(line))))
