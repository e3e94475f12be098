"""The why command."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pwd
import re

import click

from slurm_nvl.cli import common
from slurm_nvl.daemon.state import read_state
from slurm_nvl.files.logs import printable
from slurm_nvl.files.state import StateFile
from slurm_nvl.job.record_place import beside_output, in_home
from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.keep_record import KeepRecord, record_name
from slurm_nvl.model.progress_record import ProgressRecord
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.commands import connect
from slurm_nvl.slurm.own_job import OwnJob
from slurm_nvl.slurm.privacy import hidden_from_user
from slurm_nvl.views.kept_folder import explain_kept_folder, safe_copy_saved
from slurm_nvl.views.progress import explain_progress
from slurm_nvl.views.why import explain

_LARGEST_RECORD = 2**16  # bytes


def _job_name(context: click.Context, parameter: click.Parameter, job: str) -> str:
    if not re.fullmatch("[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise click.BadParameter("give a job's id, such as 1234 or 1234_5", param_hint="JOB")
    return job


job_argument = click.argument("job", callback=_job_name)


def _progress_of(job: Job, config: Config) -> ProgressRecord | None:
    """Return the job's progress record, if usable. Its owner writes it, so it may be anything."""
    with contextlib.suppress(NvlError, OSError, ValueError, RecursionError):
        output = OwnJob(config.daemon.command_timeout).folders(job.handle).output
        for path in (in_home(job.id, output, job.user), beside_output(job.id, output)):
            if path and os.path.isfile(path) and path.stat().st_size < _LARGEST_RECORD:
                return StateFile(path, ProgressRecord).peek()
    return None


def _kept_folder_of(job: Job, config: Config) -> KeepRecord | None:
    """Return the record of the job's kept folder, which only its owner and root can read."""
    from slurm_nvl.job.keep.record_file import read_record

    with contextlib.suppress(NvlError, KeyError):
        output = OwnJob(config.daemon.command_timeout).folders(job.handle).output
        return read_record(str(output / record_name(job.id)), pwd.getpwnam(job.user).pw_uid)
    return None


@click.command()
@job_argument
@common.json_option
@common.config_option
def why(job: str, as_json: bool) -> None:
    """Explain a job's wait, its segments, its rhythm and its restarts."""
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
    if progress := _progress_of(found, config):
        said += explain_progress(progress, found.state == "RUNNING", snapshot.now)
    kept = _kept_folder_of(found, config) if found.marks.keep and not found.ended else None
    if kept:
        said += explain_kept_folder(kept, snapshot.now)
    if as_json:
        segment, restarts = found.marks.segment or None, found.marks.restarts
        record = {"job": found.handle, "state": found.state, "segment": segment}
        details = {"restarts": restarts, "progress": progress and dataclasses.asdict(progress)}
        more = {"safe_copy_saved": kept and safe_copy_saved(kept), "explanation": said}
        click.echo(json.dumps(record | details | more, indent=2))
    else:
        for line in said:
            click.echo("\n".join(common.wrap(printable(line))))
