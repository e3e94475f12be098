"""The TaskEpilog's first part: has the job failed? Every batch job runs it, so it is light.

Slurm tells a TaskEpilog no exit status, so the script's comes from its step daemon.
"""

from __future__ import annotations

import os
import sys
import time

from slurm_nvl.job.last_step import LastStep
from slurm_nvl.job.run_files import forget_run
from slurm_nvl.slurm import stepd
from slurm_nvl.slurm.derived import NOT_THE_JOBS, ExitRecord, allow_requeue

_LONGEST_SHIELD = 3600  # seconds


class _Ending:
    """A batch job on its script's node, as the hook's arguments and variables describe it."""

    def __init__(self) -> None:
        self.job, node = os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
        # The words are "script" or "task", and perhaps "noted".
        spool, *self.words = sys.argv[1:]
        found = stepd.steps_on(node, spool)
        own = {path: step for job, step, path in found if str(job) == self.job}
        self.script = next((path for path in own if own[path] == stepd.BATCH_STEP), "")
        self.steps = {path: step for path, step in own.items() if step < stepd.FIRST_SPECIAL_STEP}
        self.last_step = LastStep(os.environ, spool, self.steps, "noted" in self.words)
        self.status: int | None = None
        self.cancelled = False
        if self.script:
            with stepd.StepDaemon(self.script) as daemon:
                (self.status,), self.cancelled = daemon.statuses(), daemon.is_cancelled()

    @property
    def ran_for(self) -> float:
        return time.time() - os.stat(self.script).st_mtime

    def ask_slurm(self) -> tuple[ExitRecord, float | None]:
        """Return the controller's record, and when the last step failed if it did."""
        if self.cancelled:
            return ExitRecord(self.job), None
        self.last_step.await_reports()
        record, began = ExitRecord(self.job), os.environ.get("SLURM_JOB_START_TIME", "")
        since = int(began) if began.isdigit() else os.stat(self.script).st_mtime - 1
        return record, self.last_step.failed_at(record, since)


def main() -> None:
    ending = _Ending()
    if ending.status is None:  # a step's task has ended, and the script goes on
        step = os.environ.get("SLURM_STEP_ID", "")
        is_the_jobs = stepd.is_numbered(step) and os.getenv("SLURM_JOB_NAME") not in NOT_THE_JOBS
        if "noted" in ending.words and ending.script and is_the_jobs:
            ending.last_step.note(int(step))
        return
    if "task" in ending.words:  # it has outlived the script, whose own TaskEpilog does the rest
        return
    ran_for, more_to_do = ending.ran_for, False
    went_on_for: float | None = 0
    # The signal that a job checkpoints on may be SIGTERM, so a cancelled one asks too.
    if ending.cancelled or not ending.status:
        record, failed_at = ending.ask_slurm()
        went_on_for = None if failed_at is None else max(0, time.time() - failed_at)
        more_to_do = record.signalled or record.tagged
    forget_run(os.environ)
    if went_on_for is not None or more_to_do:
        from slurm_nvl.job.hold import hold_own_job

        hold_own_job(ending.script, ran_for, went_on_for)
    # A task would be waiting for itself.
    if ending.cancelled and ending.steps and "script" in ending.words:
        from slurm_nvl.job.last_reports import wait_for_srun

        wait_for_srun(ending.job, list(ending.steps))


def shield() -> None:
    """Keep a job that has finished from being requeued, until the hook sends SIGTERM.

    It stays RUNNING for as long as the site's own TaskEpilog takes, and to the daemon it then looks
    like a job at work. Slurm's own switch is used, as no requeue can race with that.
    """
    import signal

    ending = _Ending()
    if ending.status != 0 or ending.cancelled:
        return
    record, failed_at = ending.ask_slurm()
    if failed_at or record.signalled or ending.job not in record.requeueable:
        return
    # The plain id of an array's last task means the whole array.
    array, task = (os.environ.get(f"SLURM_ARRAY_{of}_ID") for of in ("JOB", "TASK"))
    handle = f"{array}_{task}" if array == ending.job else ending.job
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    allow_requeue(handle, False)
    signal.sigtimedwait({signal.SIGTERM}, _LONGEST_SHIELD)
    allow_requeue(handle, True)
