"""Keeping srun alive while Slurm ends a job, until its tasks have reported to it.

Under proctrack/cgroup and proctrack/pgid, Slurm kills srun once the script's TaskEpilog returns.
The step daemon of a task that ends later then calls it five times, for 1.5 s in all, and its node
stays COMPLETING meanwhile.

The wait is for this node's step daemons. In a step of seven nodes or more, the first one waits for
all the others. In a smaller one it does not, and a task that ends after this node's is as slow as
under stock Slurm. Waiting for srun itself would instead cost KillWait whenever a node is dead.
"""

from __future__ import annotations

import contextlib
import os
import time

_LONGEST_WAIT = 60  # seconds. After KillWait, 30 s by default, Slurm kills srun anyway
_GLANCE = 0.01


def wait_for_srun(job: str, step_sockets: list[str]) -> None:
    """Wait until srun or the steps have gone. The node waits for those steps in any case."""
    sruns = _sruns_of(job)
    # A shell or launcher that has outlived the script would go on to its next command.
    if any(parent not in sruns and _is_mine(parent) for parent in sruns.values()):
        return
    deadline = time.monotonic() + _LONGEST_WAIT
    while any(map(_is_mine, sruns)) and any(map(os.path.exists, step_sockets)):
        if time.monotonic() > deadline:
            return
        time.sleep(_GLANCE)


def _is_mine(pid: str) -> bool:
    try:
        return os.stat(f"/proc/{pid}").st_uid == os.getuid()
    except OSError:
        return False


def _sruns_of(job: str) -> dict[str, str]:
    """Return the process id of each srun of the job, mapped to its parent's."""
    found = {}
    for pid in filter(_is_mine, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            name, _, rest = _read(pid, "stat").rpartition(b")")
            if name.endswith(b"(srun") and f"SLURM_JOB_ID={job}".encode() in _environment(pid):
                found[pid] = rest.split()[1].decode()
    return found


def _environment(pid: str) -> list[bytes]:
    return _read(pid, "environ").split(b"\0")


def _read(pid: str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
