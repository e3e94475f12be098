"""A step that has failed, though its srun cannot end, as it waits for a node that is dead.

The script has not ended either, so no hold tells the daemon. The job's watchdog does, for a few
seconds, in which the daemon need not wait out the silence of a node whose machine has gone.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence

from slurm_nvl.job.outputs import Tail, regular_files
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.protocol import Death, Died
from slurm_nvl.slurm.own_job import OwnJob

# What srun says as --kill-on-bad-exit ends its step.
_GAVE_UP = re.compile(rb"^(?:\[[^]]*] )?srun: Terminating StepId=")
_ENDS_WITHIN = 0.2  # seconds, in which a script that ends with its srun has usually done so
_SAID_FOR = 10  # seconds
_GAP = 60  # seconds, so that a script whose steps often fail makes few calls


class FailedStep:
    def __init__(self, job_id: str, outputs: Sequence[str], slurm: OwnJob) -> None:
        self._job_id, self._slurm = job_id, slurm
        self._tails = [Tail(path) for path, _ in regular_files(outputs).values()]
        self._say_at = self._withdraw_at = math.inf
        self._not_before = -math.inf

    def look(self, now: float) -> None:
        if self._srun_gave_up() and now >= self._not_before:
            self._say_at, self._not_before = now + _ENDS_WITHIN, now + _GAP
        if now >= self._say_at:
            self._say_at = math.inf
            self._say(now)
        elif now >= self._withdraw_at:
            self._withdraw_at = now + _SAID_FOR  # in case the controller is away
            self.withdraw()

    def withdraw(self) -> None:
        """Take our tag out of the job's Comment, unless the job has put another there since."""
        if math.isfinite(self._withdraw_at):
            with contextlib.suppress(SlurmError):
                job = self._slurm.job(self._job_id)
                if job and job.failing and not job.exited:
                    self._slurm.update_job(job, comment=job.own_comment)
                self._withdraw_at = math.inf

    def _srun_gave_up(self) -> bool:
        lines: list[bytes] = []
        with contextlib.suppress(OSError):
            lines = [line for tail in self._tails for line in tail.read()[0]]
        return any(map(_GAVE_UP.match, lines))

    def _say(self, now: float) -> None:
        """Tag the job as failing, unless its Comment has a tag already."""
        with contextlib.suppress(SlurmError):
            job = self._slurm.job(self._job_id)
            if job and job.state == "RUNNING" and len(job.nodes) > 1 and job.own_comment is None:
                self._withdraw_at = now + _SAID_FOR
                self._slurm.tag(job, Death(job.started, Died.WORK))
