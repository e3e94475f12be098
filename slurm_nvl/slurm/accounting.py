"""Jobs' runs from Slurm's accounting, one at a time, as a year may have millions."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from slurm_nvl.model.errors import SlurmError

_FIELDS = "JobID,User,Partition,Start,End,State,NNodes,NodeList,AdminComment"


class Run(NamedTuple):
    """One run of a job. A requeue starts a new one, as does a swap that gives a node back."""

    job: str
    user: str
    partition: str
    start: int
    end: int  # 0 while it runs
    state: str
    size: int
    nodes: str  # a node list
    admin_comment: str
    # Slurm 24.11 erases a requeued run's start if the controller starts while it is COMPLETING.
    # `start` is then its end, so that it counts for no time, as in sacct.
    start_erased: bool = False


def read_runs(since: float, job: str = "", user: str = "") -> Iterator[Run]:
    """Yield the runs that this user may see. Raise SlurmError if sacct fails (no slurmdbd)."""
    which = [f"--jobs={job}"] if job else [f"--user={user}" if user else "--allusers"]
    command = ["sacct", "-XDPn", "--noconvert", f"--starttime=uts{max(int(since), 1)}", *which]
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SACCT_")}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            sacct = subprocess.Popen(
                [*command, "--endtime=now", f"--format={_FIELDS}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=variables | {"SLURM_TIME_FORMAT": "%s"},
                errors="replace",
            )
        except OSError as error:
            raise SlurmError(f"cannot run sacct ({error.strerror})") from None
        with sacct:
            yield from filter(None, map(_run, sacct.stdout or ()))
        if sacct.returncode:
            errors.seek(0)
            raise SlurmError(f"sacct failed: {' '.join(errors.read(300).split())}")


def _run(line: str) -> Run | None:
    """Parse a row, or return None for a job that never started or a comment's further lines."""
    cells = line.rstrip("\n").split("|", 8)
    if len(cells) < 9:
        return None
    job, user, partition, start, end, state, size, nodes, comment = cells
    erased = not start.isdigit() and nodes != "None assigned"
    start = end if erased else start
    if not (start.isdigit() and size.isdigit()):
        return None
    finished = int(end) if end.isdigit() else 0
    state = state.partition(" ")[0]  # as in "CANCELLED by 1000"
    return Run(job, user, partition, int(start), finished, state, int(size), nodes, comment, erased)
