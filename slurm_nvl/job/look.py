"""Runs on each node of a quiet job, as a step, and prints what the job's tasks there are doing.

Each line is a JSON list: the node, a kind and its values. srun may mix up long lines, so all are
short.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from slurm_nvl.files import processes
from slurm_nvl.job import ras
from slurm_nvl.job.outputs import open_outputs, regular_files
from slurm_nvl.job.own_processes import Processes, of_the_job
from slurm_nvl.job.sensor import Sensor
from slurm_nvl.model.evidence import Activity, OutputFile, Task
from slurm_nvl.policy.activity import is_at_work, may_be_computing
from slurm_nvl.slurm.stepd import is_numbered

_LOOKS, _GAP = 7, 0.07
_SAMPLES, _SHORTEST_SAMPLE = 12, 1  # in the window, and in seconds
_MOST_TASKS, _MOST_OUTPUTS, _LONGEST_PATH = 200, 8, 500
_TICKS = os.sysconf("SC_CLK_TCK")


class _Sample(NamedTuple):
    state: str
    waits_in: str
    stuck: frozenset[tuple[str, str]]  # each thread that cannot be interrupted, and where it is


def main() -> None:
    """The argument is the seconds over which the node's activity is measured, or 0."""
    job, node, window = (
        os.environ["SLURM_JOB_ID"],
        os.environ["SLURMD_NODENAME"],
        float(sys.argv[1]),
    )

    def say(*values: object) -> None:
        print(json.dumps([node, *values]), flush=True)

    tasks = _in_steps(of_the_job(job, node)) if os.environ["SLURM_PROCID"] == "0" else {}
    address = next((each.get("NCCL_RAS_ADDR", ras.ADDRESS) for each in tasks.values()), "")
    counts = ras.operation_counts(address) if address and window else []
    if window:
        activity = _busiest(window, lambda: of_the_job(job, node))
        later = ras.operation_counts(address) if counts else []
        say("activity", *activity._replace(collectives=bool(later) and later != counts))
    found = of_the_job(job, node)
    for task in _tasks(_in_steps(found)):  # after the wait, so that their ages are those of now
        say("task", *task)
    for output in _outputs(found):
        say("output", *output)
    for line in ras.report(address).splitlines() if address else ():
        say("ras", line[:150])
    say("names", *_names()[:16])


def _in_steps(found: Processes) -> Processes:
    pids = [pid for pid, each in found.items() if is_numbered(each.get("SLURM_STEP_ID", ""))]
    return {pid: found[pid] for pid in pids[:_MOST_TASKS]}


def _busiest(window: float, find: Callable[[], Processes]) -> Activity:
    """Sample the activity for so many seconds, or until the job is seen to be at work."""
    sensor, samples = Sensor(find()), list[Activity]()
    deadline = sensor.read_at + window
    while not any(map(is_at_work, samples)) and (sensor.read_at < deadline or not samples):
        time.sleep(max(window / _SAMPLES, _SHORTEST_SAMPLE))
        samples.append(sensor.sample(find()))
    return max(samples, key=lambda each: (is_at_work(each), may_be_computing(each)))


def _outputs(found: Processes) -> list[OutputFile]:
    """Return the files that the job has last written its output to."""
    files, all_files = [], regular_files(open_outputs(found)).values()
    for path, facts in sorted(all_files, key=lambda file: file[1].st_mtime)[-_MOST_OUTPUTS:]:
        with contextlib.suppress(OSError):
            files.append(OutputFile(os.readlink(path)[:_LONGEST_PATH], facts.st_ino))
    return files


def _tasks(found: Processes) -> list[Task]:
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


def _names() -> list[str]:
    """Return the names under which NCCL may list this node."""
    names = [host := socket.gethostname(), host.partition(".")[0]]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        names += subprocess.check_output(["hostname", "-I"], text=True, timeout=1).split()
    return names


if __name__ == "__main__":
    main()
