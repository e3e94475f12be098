"""What a batch job asks Slurm when its script has succeeded. It imports nothing slow.

Most make one call. Only a job in which some step has failed goes on to ask which.
"""

from __future__ import annotations

import time

from slurm_nvl.files.spawn import output_of

_PATIENCE = 60  # seconds. While the controller is away, the job could not end anyway
_ACCOUNTING_LIMIT = 3  # seconds
# OUR_STEPS of model/protocol.py, which most exits need not import
NOT_THE_JOBS = ("evidence@nvl", "standbys@nvl", "script@nvl", "old-tasks@nvl", "keep@nvl")
_FAILING = "nvl-failing="  # Died.WORK of model/protocol.py, which most exits need not import
_KILLED = "0:9"


class ExitRecord:
    """The controller's record of a job, with any other components of a heterogeneous one."""

    def __init__(self, job_id: str) -> None:
        fields = ("JobID", "HetJobID", "DerivedEC", "Requeue", "State", "admin_comment", "Comment")
        columns = "--Format=" + ",".join(f"{field}:|" for field in fields)
        command = ["squeue", "--noheader", "--all", "--states=all", f"--jobs={job_id}", columns]
        deadline = time.monotonic() + _PATIENCE
        while (listed := output_of(command, _PATIENCE)) is None and time.monotonic() < deadline:
            time.sleep(1)
        # An id also lists the other tasks of an array, which do not count.
        rows = [line.split("|", 5) for line in (listed or "").splitlines()]
        own = [row for row in rows if len(row) == 6 and job_id in row[:2]]
        comments = "".join(row[5] for row in own)
        self.ids = [row[0] for row in own]
        self.a_step_failed = any(row[2].strip("0: ") for row in own)  # in this run or any other
        self.requeueable = [row[0] for row in own if row[3:5] == ["1", "RUNNING"]]
        self.swapped = ",left=" in comments or ",leaving=" in comments  # which kills a step
        self.signalled = "leave=" in comments  # it has been told to checkpoint
        self.tagged = f"|{_FAILING}" in comments  # by its watchdog


class PastStep:
    def __init__(self, number: int, failed: bool, ended: float | None) -> None:
        """`ended` is None for a step that accounting takes to be running."""
        self.number, self.failed, self.ended = number, failed, ended


def accounted_steps(ids: list[str], since: float, trust_kills: bool) -> list[PastStep] | None:
    """Return the jobs' steps that began from `since` on, or None if accounting does not answer.

    Without `trust_kills`, a step whose worst status is SIGKILL does not count as failed.
    """
    columns = "--format=JobIDRaw,State,Start,End,ExitCode,JobName"
    listing = ["--noheader", "--parsable2", "--duplicates", f"--jobs={','.join(ids)}", columns]
    if not ids or (listed := output_of(["sacct", *listing], _ACCOUNTING_LIMIT)) is None:
        return None
    steps = []
    for row in (line.split("|", 5) for line in listed.splitlines()):
        if len(row) == 6 and row[5] not in NOT_THE_JOBS:
            job, _, number = row[0].partition(".")
            state, began, ended, status = row[1:5]
            number = number.partition("+")[0]
            if job in ids and number.isdigit() and began.isdigit() and int(began) >= since:
                end = int(ended) + 1 if ended.isdigit() else None  # Slurm drops the fraction
                failed = state != "COMPLETED" and (trust_kills or status != _KILLED)
                steps.append(PastStep(int(number), bool(end) and failed, end))
    return steps


def running_steps(ids: list[str]) -> set[int]:
    """Return the numbers of the jobs' steps that the controller still has."""
    listing = ["--noheader", "--all", "--steps", f"--jobs={','.join(ids)}", "--format=%i"]
    names = (output_of(["squeue", *listing], _ACCOUNTING_LIMIT) or "").split()
    numbers = (name.partition(".")[2].partition("+")[0] for name in names)
    return {int(number) for number in numbers if number.isdigit()}


def allow_requeue(job_id: str, allowed: bool) -> bool:
    """Return whether Slurm has taken the change."""
    setting = f"Requeue={int(allowed)}"
    return output_of(["scontrol", "update", f"JobId={job_id}", setting]) is not None
