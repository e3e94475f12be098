"""Processes that the lab started, remembered so that a reused id is never signalled."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.files.processes import descendants_of, stat_of
from slurm_nvl.model.errors import LabError


def _birth(stat: list[str]) -> str:
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{stat[19]}"


@dataclass(frozen=True)
class Process:
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> Process | None:
        stat = stat_of(pid) if pid > 1 else []
        return cls(pid, _birth(stat)) if stat else None

    @classmethod
    def recorded(cls, path: Path) -> Process | None:
        """Return the process that a file records, or None if it no longer runs."""
        try:
            pid, birth = path.read_text().split()
            process = cls(int(pid), birth)
        except (OSError, ValueError):
            return None
        return process if process.alive else None

    def record(self, path: Path) -> None:
        path.write_text(f"{self.pid} {self.birth}\n")

    @property
    def alive(self) -> bool:
        stat = stat_of(self.pid) if self.pid > 1 else []
        return bool(stat) and stat[0] not in ("Z", "X") and _birth(stat) == self.birth

    @property
    def stopped(self) -> bool:
        return stat_of(self.pid)[:1] == ["T"]

    def descendants(self) -> list[Process]:
        """Return the process's descendants: children first, then theirs."""
        pids = descendants_of([self.pid]) if self.alive else []
        return [process for pid in pids if (process := Process.of(pid))]

    def send(self, number: signal.Signals, wait: float = 0) -> None:
        """Signal the process if it still runs, and wait up to `wait` seconds for it to end."""
        if not self.alive:
            return
        with contextlib.suppress(ProcessLookupError):
            handle = os.pidfd_open(self.pid)
            try:
                if self.alive:  # asked again, now that the handle pins the id
                    signal.pidfd_send_signal(handle, number)
                    if wait and not select.select([handle], [], [], wait)[0]:
                        raise LabError(f"process {self.pid} is still running after {wait:g} s")
            finally:
                os.close(handle)
