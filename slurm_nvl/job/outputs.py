"""Finding the files that a job's output goes to, and reading what is added to them.

No file is kept open, as that would keep the job from removing its folder on NFS.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping

from slurm_nvl.files import processes
from slurm_nvl.job.own_processes import Processes

_MOST_BYTES = 2**20  # that are read from a file at one look: its last ones
_LONGEST_LINE = 4096
_LOG = re.compile(r"\.(log|out|err|txt|jsonl)\b|log[^/]*$")  # a file's name
_COPIERS = (b"srun", b"tee")  # whatever these write is output
_SRUNS_FILES = re.compile(r"\0(?:-[oe]\0?|--(?:output|error)[=\0])([^\0]+)")
# Slurm's messages and ours, after any label of a task. Up to 24.11 slurmstepd gives its name and
# its node's, and in 26.05 only the time. Our own notice of a hang must never count as progress.
NOT_THE_JOBS = re.compile(
    rb"^(?: *\d+: )?"
    rb"(?:(?:\[[^]]*] )?(?:srun|nvl-srun|slurmstepd(?:-\S+)?|slurm-nvl)|\[[^]]*] error): "
)

Identity = tuple[int, int]  # a device and an inode


class Tail:
    """What is added from now on to the file at a path. That may become another file."""

    def __init__(self, path: str) -> None:
        self.path, self._unfinished = path, b""
        self.identity: Identity | None = None  # of the file, while the path leads to one
        self._offset = 0
        self.read()

    def read(self) -> tuple[list[bytes], bool]:
        """Return the new lines, even an unfinished one that grew, and whether any were skipped."""
        try:
            data, skipped = self._new_bytes()
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            self.identity, data, skipped = None, b"", False
        if not data:
            return [], skipped
        if NOT_THE_JOBS.search(data):  # which does not continue the job's unfinished line
            self._unfinished = b""
        lines = (self._unfinished + data).splitlines()  # a progress bar ends its lines with \r
        self._unfinished = (
            b"" if data.endswith((b"\n", b"\r")) else lines[-1][-_LONGEST_LINE // 2 :]
        )
        return [line[:_LONGEST_LINE] for line in lines], skipped

    def _new_bytes(self) -> tuple[bytes, bool]:
        found = os.stat(self.path)
        if not stat.S_ISREG(found.st_mode):
            raise FileNotFoundError(self.path)
        is_the_same = (found.st_dev, found.st_ino) == self.identity
        # For a file that another node writes, NFS answers from its cache unless that is opened.
        if is_the_same and found.st_size == self._offset and "/fd/" in self.path:
            return b"", False
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            found = os.fstat(descriptor)
            if (found.st_dev, found.st_ino) != self.identity:
                self.identity, self._offset = (found.st_dev, found.st_ino), found.st_size
                return b"", bool(found.st_size)
            if found.st_size < self._offset:  # it has been cut short
                self._offset, self._unfinished = 0, b""
            start = max(self._offset, found.st_size - _MOST_BYTES)
            data = os.pread(descriptor, found.st_size - start, start)
        finally:
            os.close(descriptor)
        skipped, self._offset = start > self._offset, start + len(data)
        return data, skipped


def regular_files(paths: Iterable[str]) -> dict[Identity, tuple[str, os.stat_result]]:
    """Return each regular file with the first of these paths that leads to it."""
    files: dict[Identity, tuple[str, os.stat_result]] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := os.stat(path)).st_mode):
                files.setdefault((found.st_dev, found.st_ino), (path, found))
    return files


def open_outputs(found: Processes) -> Iterator[str]:
    """Yield a path under /proc for each log that these have open, whatever their containers."""
    for pid in found:
        copies = processes.read(pid, "comm").strip() in _COPIERS
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    path = f"/proc/{pid}/fd/{number}"
                    name = os.readlink(path)
                    is_a_log = number in ("1", "2") or copies or _LOG.search(os.path.basename(name))
                    if is_a_log and name[0] == "/" and os.lstat(path).st_mode & stat.S_IWUSR:
                        yield path


def named_outputs(found: Processes) -> Iterator[str]:
    """Yield the files of each task or node that an srun names. Slurm's daemons write those."""
    for pid, variables in found.items():
        if processes.read(pid, "comm").strip() == b"srun":
            with contextlib.suppress(OSError):
                folder = glob.escape(os.readlink(f"/proc/{pid}/cwd"))
                for name in _SRUNS_FILES.findall(os.fsdecode(processes.read(pid, "cmdline"))):
                    if re.search(r"%\d*[tnN]", name):
                        pattern = os.path.join(folder, _as_a_glob(name, variables))
                        yield from glob.iglob(f"/proc/{pid}/root{pattern}")


def _as_a_glob(name: str, variables: Mapping[str, str]) -> str:
    """What tells this job's files from another's is filled in, and the rest matches anything."""
    job = variables["SLURM_JOB_ID"]
    known = {
        "%": "%",
        "j": job,
        "J": f"{job}.*",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", "*"),
    }

    def filled(found: re.Match[str]) -> str:
        value = known.get(found[2], "*")
        return value.zfill(min(int(found[1] or 0), 10)) if value.isdigit() else value

    return re.sub(r"%(\d*)(.)", filled, glob.escape(name))
