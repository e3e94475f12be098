"""The standard input of a supervised step, which must be the same each time that it starts."""

from __future__ import annotations

import os
import select
import stat

_WRITER_ENDS = 200  # milliseconds for which a pipe's writer is waited for
_CHUNK = 65_536  # bytes


class StepInput:
    def __init__(self, is_read: bool) -> None:
        """`is_read` is False if srun has been told to take its input from elsewhere."""
        self.is_a_stream = is_read and _is_a_pipe() and not _replace_finished_pipe()
        try:
            self._offset: int | None = os.lseek(0, 0, os.SEEK_CUR)
        except OSError:
            self._offset = None

    def rewind(self) -> None:
        """Go back to where it stood at first, unless it is a stream or a terminal."""
        if self._offset is not None:
            os.lseek(0, self._offset, os.SEEK_SET)


def _is_a_pipe() -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(0).st_mode)
    except OSError:
        return False


def _replace_finished_pipe() -> bool:
    """Put a file in the place of a pipe that has all of its text, as a here-document's has.

    Return False if its writer goes on.
    """
    closed = select.poll()
    closed.register(0, select.POLLHUP)
    if not closed.poll(_WRITER_ENDS):
        return False
    with open(os.memfd_create("input"), "wb") as copy:
        while chunk := os.read(0, _CHUNK):
            copy.write(chunk)
        copy.seek(0)
        os.dup2(copy.fileno(), 0)
    return True
