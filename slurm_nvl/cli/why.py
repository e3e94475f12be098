"""The why command."""

from __future__ import annotations

import dataclasses
import json
import re
import textwrap

import click

from slurm_nvl.cli import common
from slurm_nvl.daemon.state import read_state
from slurm_nvl.files.logs import printable
from slurm_nvl.model.errors import NvlError
from slurm_nvl.slurm.commands import connect
from slurm_nvl.slurm.privacy import hidden_from_user
from slurm_nvl.views.why import explain


@click.command()
@click.argument("job")
@common.json_option
@common.config_option
def why(job: str, as_json: bool) -> None:
    """Explain a job's wait, its segments and its restarts."""
    if not re.fullmatch("[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise click.BadParameter("give a job's id, such as 1234 or 1234_5", param_hint="JOB")
    config = common.config()
    slurm = connect(config)
    snapshot, history = read_state(config, slurm)
    snapshot = dataclasses.replace(snapshot, hidden=hidden_from_user(slurm))
    found = slurm.find(job)
    if found is None:
        if snapshot.hidden:
            raise NvlError(
                f"Slurm does not show you job {job}: it hides {' and '.join(snapshot.hidden)} "
                f"(PrivateData), and forgets jobs that have ended. For yours, try 'sacct -j {job}'"
            )
        raise NvlError(f"Slurm no longer knows job {job}, or never did: try 'sacct -j {job}'")
    said = explain(found, snapshot, config, history)
    if as_json:
        segment, restarts = found.marks.segment or None, found.marks.restarts
        record = {"job": found.handle, "state": found.state, "segment": segment}
        click.echo(json.dumps(record | {"restarts": restarts, "explanation": said}, indent=2))
    else:
        click.echo("\n".join(textwrap.fill(printable(line), 80) for line in said))
