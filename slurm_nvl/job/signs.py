"""A job's signs of progress: new lines of its output, or a touch of its heartbeat file."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
import zlib
from collections.abc import Iterator, Sequence

from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.watch import Watch

_MOST_BYTES = 2**20  # that are read from a file at one look: its last ones
_LONGEST_LINE = 4096
_PATTERN_TIME = 0.5  # seconds of CPU time at one look
# Slurm's messages and ours, after any label of a task. Up to 24.11 slurmstepd gives its name and
# its node's, and in 26.05 only the time. Our own notice of a hang must never count as progress.
_NOT_THE_JOBS = re.compile(
    rb"^(?: *\d+: )?"
    rb"(?:(?:\[[^]]*] )?(?:srun|nvl-srun|slurmstepd(?:-\S+)?|slurm-nvl)|\[[^]]*] error): "
)


class Tail:
    """What is added to a file from now on."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._offset = descriptor, os.fstat(descriptor).st_size
        self._unfinished = b""

    def read(self) -> tuple[list[bytes], bool]:
        """Return the new lines, even an unfinished one that grew, and whether any were skipped."""
        size = os.fstat(self._descriptor).st_size
        if size < self._offset:  # it has been cut short
            self._offset, self._unfinished = 0, b""
        start = max(self._offset, size - _MOST_BYTES)
        skipped, data = start > self._offset, os.pread(self._descriptor, size - start, start)
        self._offset = start + len(data)
        if not data:
            return [], skipped
        if _NOT_THE_JOBS.search(data):  # which does not continue the job's unfinished line
            self._unfinished = b""
        lines = (self._unfinished + data).splitlines()  # a progress bar ends its lines with \r
        self._unfinished = b"" if data.endswith((b"\n", b"\r")) else lines[-1][:_LONGEST_LINE]
        return [line[:_LONGEST_LINE] for line in lines], skipped


class Signs:
    def __init__(self, watch: Watch, outputs: Sequence[str]) -> None:
        """Raises UsageError if there is nothing that could be watched."""
        self._heartbeat, self._beat = watch.heartbeat, _modified(watch.heartbeat)
        self._pattern = re.compile(watch.progress) if watch.progress else None
        self._tails = [] if watch.heartbeat and not watch.progress else list(tails_of(outputs))
        if not (self._tails or watch.heartbeat):
            raise UsageError("its output is not a file: give --output one, or use --nvl-heartbeat")
        self.last_line = 0  # a checksum of the last one that counted
        self.missed_some = False  # at the last look, so a sign may have been among them

    def look(self) -> int:
        """Return the number of new signs. Raise UsageError if the pattern is too slow."""
        beat, before = _modified(self._heartbeat), self._beat
        self._beat = beat or before
        count, self.missed_some = int(self._beat != before), False
        for tail in self._tails:
            lines, skipped = tail.read()
            lines = [line for line in lines if line.strip() and not _NOT_THE_JOBS.search(line)]
            if pattern := self._pattern:
                with _within_its_time():
                    lines = [ln for ln in lines if pattern.search(ln.decode(errors="replace"))]
            self.missed_some |= skipped
            self.last_line = zlib.crc32(lines[-1]) if lines else self.last_line
            count += len(lines)
        return count


def tails_of(paths: Sequence[str]) -> Iterator[Tail]:
    """Yield a Tail for each regular file, however many of the paths lead to it."""
    seen = set()
    for path in paths:
        with contextlib.suppress(OSError):
            found = os.stat(path)
            if stat.S_ISREG(found.st_mode) and (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                yield Tail(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


def _modified(path: str) -> int:
    """Return a file's time of change, or 0. It is opened, or NFS would answer from its cache."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return 0
    try:
        return os.fstat(descriptor).st_mtime_ns
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _within_its_time() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise UsageError("its --nvl-progress pattern is too slow to match: give a simpler one")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PATTERN_TIME)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
