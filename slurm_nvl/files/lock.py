"""Taking turns at a folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def locked_folder(folder: Path, keep_waiting: Callable[[], bool]) -> Iterator[bool]:
    """Lock the folder itself, which outlasts its files, and yield whether that succeeded."""
    # filelock cannot lock a folder, and a lock on a file would not keep out a process of an
    # earlier release that is still running during an upgrade.
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while not (locked := _try(descriptor)) and keep_waiting():
            time.sleep(0.1)
        yield locked
    finally:
        os.close(descriptor)


def _try(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
