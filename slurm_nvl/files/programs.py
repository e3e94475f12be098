"""Other programs, run side by side under a time limit that holds even if they cannot be killed."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from slurm_nvl.files.text import MAX_BYTES

_AT_ONCE = 128


class Result(NamedTuple):
    status: int | None  # None: it ran past the limit; 127: it could not be started
    output: str = ""
    errors: str = ""


class _Run:
    """Its output goes to files, since a pipe would wait for every process that holds it."""

    def __init__(self, command: Sequence[str], limit: float) -> None:
        self._deadline = time.monotonic() + limit
        with contextlib.ExitStack() as stack:
            self._streams = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._streams[0],
                stderr=self._streams[1],
                start_new_session=True,
            )
            self._files = stack.pop_all()

    def result(self) -> Result | None:
        status = self._child.poll()
        if status is None and time.monotonic() < self._deadline:
            return None
        return Result(status, *map(_text, self._streams))

    def close(self) -> None:
        if self._child.poll() is None and self._child.pid > 1:
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._files.close()


def _text(stream: IO[bytes]) -> str:
    return os.pread(stream.fileno(), MAX_BYTES, 0).decode(errors="replace")


def run_all(commands: Mapping[str, Sequence[str]], limit: float) -> Iterator[tuple[str, Result]]:
    """Each command's key and result, as they end. The limit is in seconds, for each."""
    waiting = list(commands)[::-1]
    runs: dict[str, _Run] = {}
    try:
        while waiting or runs:
            while waiting and len(runs) < _AT_ONCE:
                key = waiting.pop()
                try:
                    runs[key] = _Run(commands[key], limit)
                except OSError as error:
                    yield (
                        key,
                        Result(127, errors=f"cannot run {commands[key][0]}: {error.strerror}"),
                    )
            for key in list(runs):
                if result := runs[key].result():
                    runs.pop(key).close()
                    yield key, result
            time.sleep(0.01)
    finally:
        for run in runs.values():
            run.close()
