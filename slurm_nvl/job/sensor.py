"""Measuring a job's activity on this node, from counters that Linux and the drivers keep anyway."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.files import processes
from slurm_nvl.files.programs import run_all
from slurm_nvl.model.evidence import Activity

_PORTS = Path("/sys/class/infiniband")  # RoCE's too. Their traffic is not in /proc/net/dev
_GPU_QUERY = ("--query-gpu=utilization.gpu,utilization.memory", "--format=csv,noheader,nounits")
_GPU_LIMIT = 10  # seconds
_BUSY_PROCESS, _BUSY_GPU = 0.2, 50  # a share of a core, and percent of the time
_TICKS = os.sysconf("SC_CLK_TCK")


class _Used(NamedTuple):
    """By one process, with the children that it has waited for."""

    seconds: float = 0
    page_faults: int = 0
    bytes: int = 0  # read and written


class Sensor:
    def __init__(self, pids: Collection[int]) -> None:
        self.read_at, self._network, self._used = time.monotonic(), network_bytes(), _usage(pids)

    def sample(self, pids: Collection[int]) -> Activity:
        """Return the activity since the last time. A new process counts with all it has used."""
        began, network, used = self.read_at, self._network, self._used
        self.read_at, self._network, self._used = time.monotonic(), network_bytes(), _usage(pids)
        seconds = max(self.read_at - began, 0.001)
        rates = [
            [(new - old) / seconds for new, old in zip(now, used.get(key, _Used()), strict=True)]
            for key, now in self._used.items()
        ]
        # A monitor that starts a program now and then has many page faults, but is not busy.
        busy = [page_faults for share, page_faults, _ in rates if share >= _BUSY_PROCESS]
        return Activity(
            round(abs(self._network - network) / seconds),
            round(sum(moved for _, _, moved in rates)),
            round(sum(busy)),
            len(busy),
            *_gpus(),
        )


def network_bytes(ports: Path = _PORTS) -> int:
    """Return all that the node has sent and received, but to itself."""
    lines = processes.read("self", "net/dev").decode().splitlines()[2:]
    rows = (line.replace(":", " ").split() for line in lines)
    total = sum(int(row[1]) + int(row[9]) for row in rows if row[0] != "lo")
    for counter in ports.glob("*/ports/*/counters/port_*_data"):
        with contextlib.suppress(OSError, ValueError):
            total += 4 * int(counter.read_text())  # they count words
    return total


def read_gpus(listed: str) -> tuple[int, int]:
    """Return the number of busy GPUs, and the most that any uses its memory.

    A GPU that does not say, as under MIG, is taken to be at work.
    """
    rows = [re.fullmatch(r" *(\d+), *(\d+) *", line) for line in listed.strip().splitlines()]
    busy = sum(int(row[1]) >= _BUSY_GPU for row in rows if row)
    return busy, max((int(row[2]) if row else 100 for row in rows), default=100)


def _gpus() -> tuple[int, int]:
    if not shutil.which("nvidia-smi"):
        return 0, 0
    ((_, result),) = run_all({"gpus": ["nvidia-smi", *_GPU_QUERY]}, _GPU_LIMIT)
    # Where it fails, the node has no GPU that works. A driver that hangs is for the probes to find.
    return (0, 0) if result.status else read_gpus(result.output)


def _usage(pids: Collection[int]) -> dict[tuple[int, str], _Used]:
    used = {}
    for pid in pids:
        if stat := processes.stat_of(pid):
            # The first two count calls, and the third also what is read through a mapping.
            moved = re.findall(
                rb"^(?:rchar|wchar|read_bytes): (\d+)", processes.read(pid, "io"), re.M
            )
            ticks, faults = sum(map(int, stat[11:15])), sum(map(int, stat[7:11]))
            used[pid, stat[19]] = _Used(ticks / _TICKS, faults, sum(map(int, moved)))
    return used
