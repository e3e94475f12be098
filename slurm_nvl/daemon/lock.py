"""One run of the daemon at a time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from slurm_nvl.core.errors import JournalError


@contextlib.contextmanager
def exclusive(folder: Path, keep_waiting: Callable[[], bool]) -> Iterator[bool]:
    """Lock the state directory itself, which outlasts its files. Yields whether we got it."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise JournalError(
            f"cannot use {folder} for the journal ({error.strerror}), so no step is taken: "
            "run as SlurmUser, or set daemon.state_dir"
        ) from None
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
