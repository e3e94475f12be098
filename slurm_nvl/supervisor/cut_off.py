"""A job that has failed only because the controller restarted just as srun called it.

srun does not try again once its connection is cut, so the script fails with nothing wrong in the
job or its nodes. Each restart that we make is one more chance of that.
"""

from __future__ import annotations

import contextlib
import os

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.own_job import OwnJob, srun_lost_the_controller

_LAST_BYTES, _LAST_LINES = 4096, 5
_RECENT = 60  # seconds before the script's end
_SAID = "slurm-nvl: the controller restarted as srun called it, so this job is requeued\n"


def requeue_if_cut_off(job: Job, slurm: OwnJob, ended: float) -> None:
    """It takes both srun's own complaint, at the end of the job's errors, and that restart."""
    since = max(job.started, ended - _RECENT)
    with contextlib.suppress(SlurmError, OSError):
        path = slurm.errors_file(job)
        if not os.path.isfile(path) or os.stat(path).st_mtime < since:
            return
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _LAST_BYTES, 0))
            text = file.read(_LAST_BYTES).decode(errors="replace").rpartition(_SAID)[2]
        last = "\n".join(text.splitlines()[-_LAST_LINES:])
        if not srun_lost_the_controller(last, job):
            return
        if slurm.controller_started() >= since:
            with open(path, "a") as errors:
                errors.write(_SAID)
            slurm.requeue(job)
