"""A child process that has pyslurm loaded, and a time limit on asking it.

pyslurm cannot be called safely in the daemon's own process. A call holds the interpreter's lock
and cannot be interrupted, Slurm's library exits the process on some errors, and it reads
slurm.conf only once.
"""

from __future__ import annotations

import json
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from slurm_nvl.model.errors import NoAnswer, SlurmError
from slurm_nvl.slurm.scontrol import error_for

# The child takes its import path from its arguments, and so never imports from the working folder.
PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from slurm_nvl.slurm.pyslurm_calls import serve; serve()"
)
_START_LIMIT = 60  # seconds. Starting asks the controller nothing, but may read a slow file system


def command_line() -> list[str]:
    return [sys.executable, "-c", PROGRAM, *sys.path]


class Worker:
    """The child process. Raises SlurmError if pyslurm is unusable, and ends after NoAnswer."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.started = time.monotonic()
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile("rb")
        self._log = log = tempfile.TemporaryFile()  # noqa: SIM115  open while the process runs
        try:
            with theirs:
                process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=log, stderr=log, env=environment
                )
        except OSError as error:
            raise SlurmError(f"cannot start {command[0]} for pyslurm: {error.strerror}") from None
        self._end = weakref.finalize(self, _end, process, self._answers, self._socket, self._log)
        try:
            self.version: str = self._exchange(b"", _START_LIMIT)
        except SlurmError:
            self.end()
            raise

    @property
    def running(self) -> bool:
        return self._end.alive

    def end(self) -> None:
        self._end()

    def ask(self, method: str, arguments: Sequence[object], timeout: float) -> Any:
        """Call a method of pyslurm_calls.Calls."""
        return self._exchange(f"{json.dumps([method, arguments])}\n".encode(), timeout)

    def _exchange(self, request: bytes, timeout: float) -> Any:
        try:
            answer = self._answer_to(request, timeout)
            error = error_for(answer["error"]) if "error" in answer else None
            if isinstance(error, NoAnswer):  # the controller may have moved: read slurm.conf anew
                raise error
        except BaseException:
            self.end()  # or a late answer would be taken for the next request's
            raise
        if error:
            raise error
        return answer["value"]

    def _answer_to(self, request: bytes, timeout: float) -> Any:
        self._socket.settimeout(timeout)
        try:
            if request:
                self._socket.sendall(request)
            line = self._answers.readline()
        except TimeoutError:
            raise NoAnswer(f"pyslurm gave no answer in {timeout:g} s: is slurmctld up?") from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            # Nothing was refused, and a change may have been made.
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise NoAnswer(f"pyslurm's process has ended: {said[:300] or 'it gave no reason'}")
        return json.loads(line)


def _end(process: subprocess.Popen[bytes], *files: Any) -> None:
    process.kill()
    process.wait()
    for file in files:
        file.close()
