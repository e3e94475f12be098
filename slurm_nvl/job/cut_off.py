"""A job that has failed only because the controller restarted just as srun called it.

srun does not try again once its connection is cut, so the script fails with nothing wrong in the
job or its nodes. Each restart that we make is one more chance of that.
"""

from __future__ import annotations

import contextlib
import os

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.own_job import OwnJob, srun_lost_the_controller, srun_was_too_early

_LAST_BYTES, _LAST_LINES = 4096, 5
_RECENT = 60  # seconds before the script's end, or a step's launch
_OWN_ERRORS = "/proc/self/fd/2"
_SAID = "slurm-nvl: the controller restarted as srun called it, so this job is requeued\n"


def was_cut_off(job: Job, slurm: OwnJob, ended: float) -> bool:
    """Return whether the job's errors end with srun's complaint, and the controller did restart."""
    since = max(job.started, ended - _RECENT)
    with contextlib.suppress(SlurmError, OSError):
        path = slurm.errors_file(job)
        if os.path.isfile(path) and os.stat(path).st_mtime >= since:
            complains = srun_lost_the_controller(_last_lines(path), job)
            return complains and slurm.controller_started() >= since
    return False


def requeue(job: Job, slurm: OwnJob) -> None:
    """Requeue the job, and say why in its errors, so that srun's complaint counts only once."""
    with contextlib.suppress(SlurmError, OSError):
        with open(slurm.errors_file(job), "a") as errors:
            errors.write(_SAID)
        slurm.requeue(job)


def errors_so_far() -> int:
    """How many bytes this process's standard error has, if that is a file."""
    return os.path.getsize(_OWN_ERRORS) if os.path.isfile(_OWN_ERRORS) else 0


def step_never_started(job: Job, slurm: OwnJob, launched: float, errors_before: int) -> bool:
    """Whether srun says that it came too early, and the controller did just restart."""
    with contextlib.suppress(SlurmError, OSError):
        if errors_so_far() and srun_was_too_early(_last_lines(_OWN_ERRORS, errors_before), job):
            return slurm.controller_started() >= launched - _RECENT
    return False


def _last_lines(path: str, start: int = 0) -> str:
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _LAST_BYTES, start))
        text = file.read(_LAST_BYTES).decode(errors="replace").rpartition(_SAID)[2]
    return "\n".join(text.splitlines()[-_LAST_LINES:])
