"""The files in /tmp that the parts of one run share on the node of its script."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

# Slurm's own SLURM_RESTART_COUNT, which the TaskEpilog has, in a script that was told another.
REQUEUES = "SLURM_NVL_REQUEUES"


def failed_step_mark(variables: Mapping[str, str]) -> str:
    """Return the file that tells the script's TaskEpilog that nvl-srun has not succeeded."""
    return _of_the_run(variables, "step-failed")


def last_step_note(variables: Mapping[str, str]) -> str:
    """Return the file that stands in for accounting: a step's number, and 1 if it failed."""
    return _of_the_run(variables, "last-step")


def claims_file(variables: Mapping[str, str]) -> str:
    """Return the file of job/claims.py."""
    return _of_the_run(variables, "claims")


def _of_the_run(variables: Mapping[str, str], name: str) -> str:
    run = variables.get(REQUEUES) or variables.get("SLURM_RESTART_COUNT", "0")
    return f"/tmp/slurm-nvl-{variables['SLURM_JOB_ID']}.{run}.{name}"


def forget_run(variables: Mapping[str, str]) -> None:
    """Remove the files of the run that these variables belong to."""
    for place in (failed_step_mark, last_step_note, claims_file):
        with contextlib.suppress(OSError):
            os.unlink(place(variables))


def open_own(path: str, flags: int) -> int:
    """Open a file only if it is this user's own, as anyone may have made one of that name."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    found = os.fstat(descriptor)
    if found.st_uid != os.getuid() or found.st_nlink > 1:
        os.close(descriptor)
        raise PermissionError(path)
    return descriptor


def own_time(path: str) -> float | None:
    """Return when a file was last changed, if it is there and is this user's."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_mtime if found.st_uid == os.getuid() else None
