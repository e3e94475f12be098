"""Runs on each node of a stalled job, as a step, and prints what the job's tasks there are doing.

Each line is a JSON list: the node, a kind and its values. srun may mix up long lines, so all are
short.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time
from typing import NamedTuple

from slurm_nvl.files import processes
from slurm_nvl.model.evidence import Task
from slurm_nvl.slurm.stepd import is_numbered

_LOOKS, _GAP = 7, 0.07
_MOST_TASKS = 200
_RAS_ADDRESS, _RAS_TIME, _MOST_RAS_BYTES = "localhost:28028", 3, 2**16
_TICKS = os.sysconf("SC_CLK_TCK")


class _Sample(NamedTuple):
    state: str
    waits_in: str
    stuck: frozenset[tuple[str, str]]  # each thread that cannot be interrupted, and where it is


def main() -> None:
    def say(*values: object) -> None:
        print(json.dumps([os.environ["SLURMD_NODENAME"], *values]), flush=True)

    found = _own_processes()
    for task in _tasks(found):
        say("task", *task)
    if found and os.environ["SLURM_PROCID"] == "0":
        address = next(iter(found.values())).get("NCCL_RAS_ADDR", _RAS_ADDRESS)
        for line in _ras_report(address).splitlines():
            say("ras", line[:150])
    say("names", *_names()[:16])


def _own_processes() -> dict[int, dict[str, str]]:
    """Return the processes of the job's other steps on this node, each with its variables."""
    own, found = os.environ, dict[int, dict[str, str]]()
    for pid in processes.all_ids():
        variables = processes.environment_of(pid)
        same = all(variables.get(key) == own[key] for key in ("SLURM_JOB_ID", "SLURMD_NODENAME"))
        step = variables.get("SLURM_STEP_ID", "")
        if same and is_numbered(step) and step != own["SLURM_STEP_ID"] and len(found) < _MOST_TASKS:
            found[pid] = variables
    return found


def _tasks(found: dict[int, dict[str, str]]) -> list[Task]:
    samples: dict[int, list[_Sample]] = {pid: [] for pid in found}
    for look in range(_LOOKS):
        time.sleep(_GAP if look else 0)
        for pid, taken in samples.items():
            with contextlib.suppress(OSError, IndexError):  # it has ended
                taken.append(_sample(pid))
    tasks, now = [], time.clock_gettime(time.CLOCK_BOOTTIME)
    for pid, taken in samples.items():
        if len(taken) < _LOOKS or not (stat := processes.stat_of(pid)):
            continue
        variables, places = found[pid], [each.waits_in for each in taken if each.state != "R"]
        stuck = frozenset.intersection(*(sample.stuck for sample in taken))
        tasks.append(
            Task(
                pid,
                processes.read(pid, "comm").decode(errors="replace").strip(),
                variables["SLURM_STEP_ID"][:12],
                (variables.get("RANK") or f"s{variables.get('SLURM_PROCID', '')}")[:12],
                age=round(now - int(stat[19]) / _TICKS, 1),
                cpu_time=(int(stat[11]) + int(stat[12])) / _TICKS,
                spins=not places,
                stopped=all(sample.state == "T" for sample in taken),
                stuck_in=min((place or "the kernel" for _, place in stuck), default=""),
                waits_in=max(places, key=places.count, default=""),
            )
        )
    return tasks


def _sample(pid: int) -> _Sample:
    def place(of: str) -> str:
        return processes.read(of, "wchan").decode()[:60].removeprefix("0")

    threads = [f"{pid}/task/{number}" for number in os.listdir(f"/proc/{pid}/task")]
    stuck = [(each, place(each)) for each in threads if processes.stat_of(each)[:1] == ["D"]]
    return _Sample(processes.stat_of(pid)[0], place(str(pid)), frozenset(stuck))


def _ras_report(address: str) -> str:
    """Return as much of NCCL's report on the whole job as comes in time. It needs NCCL 2.24."""
    host, _, port = address.rpartition(":")
    said, deadline = b"", time.monotonic() + _RAS_TIME
    with (
        contextlib.suppress(OSError, ValueError, OverflowError),
        socket.create_connection((host.strip("[]"), int(port)), _RAS_TIME) as connection,
    ):
        connection.sendall(b"TIMEOUT 1\nVERBOSE STATUS\n")
        while len(said) < _MOST_RAS_BYTES:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (more := connection.recv(_MOST_RAS_BYTES)):
                break
            said += more
    return said.decode(errors="replace")


def _names() -> list[str]:
    """Return the names under which NCCL may list this node."""
    names = [host := socket.gethostname(), host.partition(".")[0]]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        names += subprocess.check_output(["hostname", "-I"], text=True, timeout=1).split()
    return names


if __name__ == "__main__":
    main()
