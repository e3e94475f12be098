"""Which nodes the steps of one script have taken, so that the next step can take others.

Slurm cannot be asked, as steps that start together would each see none of the others. So each srun
and nvl-srun adds a line to a file on the script's node, which counts for as long as it lives.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slurm_nvl.files import processes
from slurm_nvl.job.run_files import claims_file, open_own

_HAS_SUPERVISED = "supervised"  # a line of its own, once any such step has run


class Claim(NamedTuple):
    pid: int
    birth: str
    supervised: bool  # nvl-srun starts its step again after a swap
    nodes: Sequence[str]  # as they were at its start


class Claims:
    def __init__(self, text: str = "") -> None:
        lines = text.splitlines()
        self.has_supervised = _HAS_SUPERVISED in lines
        rows = (row for row in map(str.split, lines) if len(row) > 3)
        claims = (Claim(int(row[0]), row[1], row[2] == "1", row[3:]) for row in rows)
        self.live = [claim for claim in claims if processes.birth_of(claim.pid) == claim.birth]

    def add(self, pid: int, nodes: Sequence[str], supervised: bool = False) -> None:
        self.live.append(Claim(pid, processes.birth_of(pid), supervised, nodes))
        self.has_supervised |= supervised

    def __str__(self) -> str:
        lines = [f"{c.pid} {c.birth} {c.supervised:d} {' '.join(c.nodes)}" for c in self.live]
        return "\n".join(lines + [_HAS_SUPERVISED] * self.has_supervised)


@contextlib.contextmanager
def locked_claims(variables: Mapping[str, str]) -> Iterator[Claims]:
    """Yield the claims of this job's run, and save them. With no room in /tmp there are none."""
    descriptor = _locked(claims_file(variables))
    if descriptor is None:
        yield Claims()
        return
    try:
        claims = Claims(os.read(descriptor, os.fstat(descriptor).st_size).decode())
        yield claims
        with contextlib.suppress(OSError):
            if text := str(claims):
                os.ftruncate(descriptor, os.pwrite(descriptor, text.encode(), 0))
            else:
                os.unlink(claims_file(variables))
    finally:
        os.close(descriptor)


def _locked(path: str) -> int | None:
    while True:
        try:
            descriptor = open_own(path, os.O_RDWR | os.O_CREAT)
        except OSError:
            return None
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_nlink:  # or else the lock's last holder has removed it
            return descriptor
        os.close(descriptor)
