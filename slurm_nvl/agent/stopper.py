"""Stopping the jobs of a node that is cut off, and settling them once Slurm answers again.

Their tasks would otherwise go on writing beside the next run, and on the node's return the old srun
would kill the new run's step of the same number.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.files import processes
from slurm_nvl.model.protocol import REQUEUE_VARIABLE
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.stepd import daemon_pid, spool_of, steps_on

_STEP_DAEMON = "-"
_log = logging.getLogger(__name__)


class _Process(NamedTuple):
    job: str  # or _STEP_DAEMON
    pid: int
    birth: str


class Stopper:
    def __init__(self, node: str, slurm: Backend, record: Path, spool: Callable[[], str]) -> None:
        """`record` lists what is stopped, for the next watcher. `spool()` is SlurmdSpoolDir."""
        self._node, self._slurm, self._record, self._spool = node, slurm, record, spool
        self._requeueable: dict[int, bool] = {}

    @property
    def has_stopped(self) -> bool:
        return self._record.exists()

    def has_tasks(self) -> bool:
        return any(process.job != _STEP_DAEMON for process in self._processes())

    def all_would_restart(self, listed: Collection[str]) -> bool:
        """Whether each job here is among those listed, or was submitted as one to be requeued.

        The daemon reads the jobs only every few seconds, so it does not list the newest. Nor does
        it list one that is ending, which is remembered, or each Call would search /proc for it.
        """
        here = {job for job, _, _ in self._steps()}
        jobs = {job for job in here if str(job) not in listed}
        known = dict.fromkeys(here - jobs, True) | self._requeueable
        self._requeueable = {job: known[job] for job in here & known.keys()}
        for process in self._processes() if jobs - self._requeueable.keys() else ():
            variables = processes.environment_of(process.pid)
            if variables.get("SLURM_JOB_ID") == process.job:
                self._requeueable.setdefault(int(process.job), _is_requeueable(variables))
        return all(self._requeueable.get(job, True) for job in jobs)

    def stop(self) -> None:
        found: dict[_Process, None] = {}
        for _ in range(2):  # again, for anything forked meanwhile
            found |= dict.fromkeys(self._processes())
            self._record.write_text("".join(f"{job} {pid} {birth}\n" for job, pid, birth in found))
            _send(list(found), signal.SIGSTOP)

    def settle(self) -> None:
        """Let each stopped job go on if it still has this node, and kill it otherwise."""
        rows = map(str.split, self._record.read_text().splitlines())
        stopped = [_Process(row[0], int(row[1]), row[2]) for row in rows if len(row) == 3]
        for number in sorted({process.job for process in stopped} - {_STEP_DAEMON}):
            # Children first: srun has one that cancels its step as soon as srun has died.
            job, own = self._slurm.job(number), [p for p in stopped[::-1] if p.job == number]
            if not (job and self._still_has_this_node(job)):
                _log.info(
                    "job %s has left %s, and what is left of it is killed", number, self._node
                )
                _send(own, signal.SIGKILL)
            elif job.state not in ("SUSPENDED", "STOPPED"):
                _log.info("%s is back, and job %s goes on", self._node, number)
                _send(own, signal.SIGCONT)
        _send([each for each in stopped if each.job == _STEP_DAEMON], signal.SIGCONT)
        self._record.unlink()

    def _still_has_this_node(self, job: Job) -> bool:
        """Whether the job still works here. Its runner does, even on a node a swap has left."""
        swapped = self._node in (*job.swaps.left, *job.swaps.leaving)
        has_script = job.batch and job.batch_host == self._node
        return job.on_nodes and self._node in job.nodes and (has_script or not swapped)

    def _steps(self) -> list[tuple[int, int, str]]:
        return steps_on(self._node, spool_of(self._node, self._spool()))

    def _processes(self) -> list[_Process]:
        daemons: dict[int, list[int]] = {}
        for job, _, path in self._steps():
            with contextlib.suppress(OSError):
                if (pid := daemon_pid(path)) > 1:
                    daemons.setdefault(job, []).append(pid)
        # The step daemons come first, as one that is told to end its job would wake the rest.
        found = [(_STEP_DAEMON, pid) for parents in daemons.values() for pid in parents]
        for job, parents in daemons.items():
            found += [(str(job), pid) for pid in processes.started_under(parents)]
        return [
            _Process(job, pid, birth) for job, pid in found if (birth := processes.birth_of(pid))
        ]


def _is_requeueable(variables: dict[str, str]) -> bool:
    """Whether the job may be requeued, by our plugin's variable, or else by being a batch job."""
    if REQUEUE_VARIABLE in variables:
        return variables[REQUEUE_VARIABLE] != "0"
    return variables.get("ENVIRONMENT") == "BATCH"


def _send(targets: Sequence[_Process], number: signal.Signals) -> None:
    for _, pid, birth in targets:
        if pid > 1 and processes.birth_of(pid) == birth:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
