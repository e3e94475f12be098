"""Starting a caretaker (job/keep/caretaker.py) for each kept folder that its keeper has left.

Anyone may register a folder, so this reads no registration and touches no folder. It only starts
our own program, as the registration's owner.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pwd
import stat
import subprocess
import time
from collections import Counter
from pathlib import Path

from slurm_nvl.agent.as_owner import start_as

_POLL, _RETRY = 0.5, 30  # seconds
_MOST_FOR_A_USER = 8  # caretakers that are started in `_RETRY`, or still run


class Leftovers:
    def __init__(self, registry: Path) -> None:
        self._registry, self._is_made = registry, False
        self._started: dict[str, tuple[int, float, subprocess.Popen[bytes]]] = {}

    def tend_forever(self) -> None:
        while True:
            self.tend()
            time.sleep(_POLL)

    def tend(self) -> None:
        self._started = {
            name: (user, at, caretaker)
            for name, (user, at, caretaker) in self._started.items()
            if caretaker.poll() is None
            or (time.monotonic() < at + _RETRY and os.path.lexists(self._registry / name))
        }
        with contextlib.suppress(OSError):
            if not self._is_made:
                self._registry.mkdir(0o755, parents=True, exist_ok=True)
                self._registry.chmod(0o1733)
                self._is_made = True
            counts = Counter(user for user, _, _ in self._started.values())
            for name in sorted(set(os.listdir(self._registry)) - self._started.keys()):
                with contextlib.suppress(OSError):
                    self._start_if_left(name, counts)

    def _start_if_left(self, name: str, counts: Counter[int]) -> None:
        path = self._registry / name
        found = path.lstat()
        user, is_plain = found.st_uid, stat.S_ISREG(found.st_mode) and found.st_nlink == 1
        if is_plain and found.st_size and counts[user] < _MOST_FOR_A_USER and not _is_locked(path):
            words = ["slurm_nvl.job.keep.caretaker", str(path)]
            caretaker = start_as(user, found.st_gid, _groups_of(user, found.st_gid), words)
            self._started[name] = user, time.monotonic(), caretaker
            counts[user] += 1


def _is_locked(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _groups_of(user: int, group: int) -> list[int]:
    try:
        return os.getgrouplist(pwd.getpwuid(user).pw_name, group)
    except KeyError:  # the node knows its users only within their jobs
        return []
