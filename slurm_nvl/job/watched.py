"""The batch script that a watchdog is given, as /proc shows it to the script's own user."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from slurm_nvl.files import processes
from slurm_nvl.job.outputs import named_outputs, open_outputs
from slurm_nvl.job.own_processes import Processes, of_the_job
from slurm_nvl.model import watch
from slurm_nvl.model.watch import Watch

SCRIPT_HEAD = 2**16  # bytes of a script in which #NVL lines are looked for


def spans_nodes(variables: Mapping[str, str]) -> bool:
    """Whether a script with these variables has other nodes than its own."""
    return variables.get("SLURM_JOB_NUM_NODES", "1") != "1" or "SLURM_HET_SIZE" in variables


def _began(birth: str) -> float:
    """Return when a process started, on the clock of time.monotonic."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(birth) / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age


class WatchedScript:
    def __init__(self, pid: int, path: str) -> None:
        self._pid, self._path, self._birth = pid, path, processes.birth_of(pid)
        self.variables = processes.environment_of(pid)
        self.job_id = self.variables["SLURM_JOB_ID"]
        array, task = (self.variables.get(f"SLURM_ARRAY_{of}_ID") for of in ("JOB", "TASK"))
        # The plain id of an array's last task means the whole array.
        self.handle = f"{array}_{task}" if array == self.job_id else self.job_id
        self.outputs = [f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"]
        self.began = _began(self._birth)

    @property
    def newest_child_began(self) -> float:
        births = map(processes.birth_of, processes.children_by_parent().get(self._pid, ()))
        return max(map(_began, filter(None, births)), default=self.began)

    @property
    def spans_nodes(self) -> bool:
        return spans_nodes(self.variables)

    @property
    def runs(self) -> bool:
        return processes.birth_of(self._pid) == self._birth

    @property
    def is_suspended(self) -> bool:
        return processes.stat_of(self._pid)[:1] == ["T"]

    def work(self) -> Processes:
        """Return the processes of its job on this node."""
        return of_the_job(self.job_id, self.variables.get("SLURMD_NODENAME", ""))

    def all_outputs(self) -> list[str]:
        """Return paths to the files that its job's output goes to, as far as this node shows."""
        work = self.work()
        return [*self.outputs, *open_outputs(work), *named_outputs(work)]

    def asked_for(self, work_folder: Path) -> Watch:
        """Return how the job asks to be watched. Raise UsageError if a hint is wrong."""
        found = Watch.of(text_hints(self.variables, self._path))
        path = found.heartbeat.replace("%j", self.job_id)
        return found._replace(heartbeat=path and str(work_folder / path))


def text_hints(variables: Mapping[str, str], script: str) -> watch.Flags:
    """Return a job's text hints, given its script's path. Raise UsageError for a bad one."""
    return _wrapped(variables) or _written(script) | watch.from_variables(variables)


def _wrapped(variables: Mapping[str, str]) -> watch.Flags:
    flags: watch.Flags = {}
    with contextlib.suppress(ValueError, TypeError, KeyError):
        given = json.loads(variables[watch.WRAPPED])
        if given["host"] == variables["SLURM_SUBMIT_HOST"]:
            for name in filter(given.__contains__, watch.NAMES):
                flags |= watch.checked(name, given[name], f"--nvl-{name}")
    return flags


def _written(path: str) -> watch.Flags:
    flags: watch.Flags = {}
    with contextlib.suppress(OSError), open(path, "rb") as script:
        for line in map(os.fsdecode, script.read(SCRIPT_HEAD).splitlines()):
            if line.lstrip().startswith("#NVL"):
                flags |= watch.take_from_line(line.lstrip()[4:])[0]
            elif line.strip() and not line.lstrip().startswith("#"):
                break
    return flags
