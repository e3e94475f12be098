"""Following /dev/kmsg, or a log file that may be truncated or rotated."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from slurm_nvl.core.errors import FileError

_CHUNK = 2**16


class KernelLog:
    """Starts at the end: an older line may be from before a repair."""

    def __init__(self, path: Path) -> None:
        self._path, self._rest = path, b""
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if stat.S_ISDIR(os.fstat(self._descriptor).st_mode):
                raise FileError(path, "this is a folder: name the kernel log itself")
            os.lseek(self._descriptor, 0, os.SEEK_END)
        except OSError as error:
            problem = f"cannot follow it ({error.strerror}): run as root, or name another log"
            raise FileError(path, problem) from None

    def new_lines(self) -> list[str]:
        *lines, rest = (self._rest + self._read()).replace(b"\r", b"\n").split(b"\n")
        self._rest = rest[-_CHUNK:]
        self._follow_rotation()
        return [line.decode(errors="replace") for line in lines if line]

    def _read(self) -> bytes:
        chunks: list[bytes] = []
        while len(chunks) < 1024:
            try:
                chunk = os.read(self._descriptor, _CHUNK)
            except BrokenPipeError:  # the kernel's ring overtook us, and reading goes on
                continue
            except BlockingIOError:
                break
            if not chunk:
                break
            chunks.append(chunk)
        return b"".join(chunks)

    def _follow_rotation(self) -> None:
        opened = os.fstat(self._descriptor)
        if not stat.S_ISREG(opened.st_mode):
            return
        try:
            replaced = not os.path.samestat(opened, self._path.stat())
            if replaced or opened.st_size < os.lseek(self._descriptor, 0, os.SEEK_CUR):
                descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
                os.close(self._descriptor)
                self._descriptor, self._rest = descriptor, b""
        except OSError:
            pass  # between a rotation's two steps
