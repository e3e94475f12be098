"""Reading what a report is made of. What this user or site lacks is left out, with a note."""

from __future__ import annotations

import os
import pwd
import time
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.daemon import journal
from slurm_nvl.daemon.records import Records, read_records, read_restores
from slurm_nvl.ledger.costs import MOST_JOBS_LISTED, Assumed, Costs
from slurm_nvl.ledger.past_incidents import PastIncident, add_restores, from_journal
from slurm_nvl.ledger.report import Report
from slurm_nvl.model.errors import NvlError, SlurmError
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config
from slurm_nvl.model.spans import span
from slurm_nvl.slurm import accounting_jam
from slurm_nvl.slurm.accounting import Run, read_runs
from slurm_nvl.slurm.commands import connect


def gather(config: Config, length: float, job: str, assumed: Assumed) -> Report:
    now, notes = time.time(), list[str]()
    since, path = now - length, Path(config.daemon.state_dir, journal.FILE_NAME)
    records: Records | None = None
    incidents: list[PastIncident] | None = None
    if os.access(path, os.R_OK):
        records = read_records(path)
        steps = journal.read_steps(path, since, job=job or None, in_incidents=True)
        incidents = from_journal(steps, journal.read_incidents(path), records.faults, now)
        add_restores(incidents, read_restores(path))
    else:
        notes.append(
            "The journal cannot be read here by this user, so incidents are inferred from "
            "accounting, and faults and lemons are left out."
        )
    costs, has_accounting = Costs(config, assumed, now), True
    try:
        costs.add(_runs(since, job, everyones=records is not None), incidents)
    except SlurmError as error:
        if incidents is None:
            raise NvlError(
                f"there is nothing to report from: {error}, and {path} cannot be read. "
                "Run this as root on the controller"
            ) from None
        costs, has_accounting = Costs(config, assumed, now), False
        costs.add_without_accounting(incidents)
        notes.append(f"Jobs' run times and waits for health checks are left out, as {error}.")
    if has_accounting and (backlog := accounting_jam.backlog()) >= accounting_jam.LONG_BACKLOG:
        notes.append(
            f"Slurm's accounting is {backlog:,} records behind, so jobs' times may be out of date: "
            f"{accounting_jam.HELP}."
        )
    if len(costs.jobs) < costs.job_count:
        notes.append(
            f"Of the jobs with no incident, only those among the first {MOST_JOBS_LISTED:,} are "
            "listed: --job gives any one."
        )
    notes.append(
        f"Estimates assume a checkpoint every {span(assumed.checkpoint_interval)} and "
        f"{span(assumed.restart_time)} to start up."
    )
    return Report(
        since, now, config, costs, _racks(config), records, bool(job), has_accounting, notes
    )


def _runs(since: float, job: str, everyones: bool) -> Iterator[Run]:
    """Return the runs to report on. A user gets their own, or a job they name that Slurm shows."""
    me = "" if everyones or job or not os.getuid() else pwd.getpwuid(os.getuid()).pw_name
    return read_runs(since, job, me)


def _racks(config: Config) -> tuple[Rack, ...]:
    """Return the racks, or none while the controller is down, which costs only the map."""
    try:
        return connect(config).topology().blocks
    except SlurmError:
        return ()
