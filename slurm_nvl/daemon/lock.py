"""One run of the daemon at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from slurm_nvl.files.lock import locked_folder
from slurm_nvl.model.errors import JournalError


@contextlib.contextmanager
def exclusive(folder: Path, keep_waiting: Callable[[], bool]) -> Iterator[bool]:
    """Lock the state directory, and yield whether that succeeded."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            locked = stack.enter_context(locked_folder(folder, keep_waiting))
        except OSError as error:
            raise JournalError(
                f"cannot use {folder} for the journal ({error.strerror}), so no step is taken: "
                "run as SlurmUser, or set daemon.state_dir"
            ) from None
        yield locked
