"""Other programs, run side by side under a time limit that works even on unkillable ones."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from slurm_nvl.files.text import MAX_BYTES

_AT_ONCE = 128
_log = logging.getLogger(__name__)


class Result(NamedTuple):
    status: int | None  # None: it ran past the limit; 127: it could not be started
    output: str = ""
    errors: str = ""


class _Run:
    """One running command. It writes to files, as a pipe waits for all that have it open."""

    def __init__(
        self, command: Sequence[str], limit: float, stdin: str, variables: Mapping[str, str]
    ) -> None:
        self._deadline = time.monotonic() + limit
        with contextlib.ExitStack() as stack:
            given, *self._streams = [stack.enter_context(_scratch()) for _ in range(3)]
            os.pwrite(given.fileno(), stdin.encode(), 0)
            self._child = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdin=given,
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


def _scratch() -> IO[bytes]:
    """Open a temporary file, in memory if possible, so that a full disk fails no probe."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("slurm-nvl"), "r+b")
    return tempfile.TemporaryFile()


def _text(stream: IO[bytes]) -> str:
    return os.pread(stream.fileno(), MAX_BYTES, 0).decode(errors="replace")


def run_in_background(commands: Mapping[str, Sequence[str]], limit: float, stdin: str = "") -> None:
    """Start the commands in a thread that logs failures, and that this process's exit waits for."""
    threading.Thread(target=run_logged, args=(commands, limit, stdin)).start()


def run_logged(commands: Mapping[str, Sequence[str]], limit: float, stdin: str = "") -> bool:
    """Run the commands, log each failure, and return whether all of them succeeded."""
    results = dict(run_all(commands, limit, stdin))
    for name, result in results.items():
        if result.status is None:
            _log.warning("%s was stopped after %g s", name, limit)
        elif result.status:
            last = result.errors.strip().rpartition("\n")[2][:200]
            _log.warning("%s failed with status %d: %s", name, result.status, last)
    return all(result.status == 0 for result in results.values())


def run_all(
    commands: Mapping[str, Sequence[str]],
    limit: float,
    stdin: str = "",
    variables: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, Result]]:
    """Run the commands, for `limit` seconds each, and yield each key and result as it ends."""
    waiting = list(commands)[::-1]
    runs: dict[str, _Run] = {}
    try:
        while waiting or runs:
            while waiting and len(runs) < _AT_ONCE:
                key = waiting.pop()
                try:
                    runs[key] = _Run(commands[key], limit, stdin, variables or {})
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


def slurm_path() -> str:
    """Return a PATH with this machine's Slurm commands, for what Slurm starts without one."""
    commands = os.path.dirname(os.path.abspath(shutil.which("scontrol") or "/usr/bin/scontrol"))
    return ":".join(dict.fromkeys([commands, "/usr/bin", "/bin"]))
