"""Whether the last step of a script that exits with 0 has failed, and when.

Such a script may hide the death of its work, so it is held as if it had failed itself. An earlier
step's failure counts for nothing, and nor does a guess: a finished job must not run again. The
controller keeps only a job's worst status, across requeues too, so accounting is asked. On a site
that has none, each step's first tasks on the script's node leave a note.
"""

from __future__ import annotations

import contextlib
import os
import time

from slurm_nvl.files.places import failed_step_mark, last_step_note
from slurm_nvl.slurm import stepd
from slurm_nvl.slurm.derived import ExitRecord, PastStep, accounted_steps

_STEP_END_WAIT = 2  # seconds that a step whose tasks are over is given to report to the controller
_LAG = 1  # seconds by which accounting is usually behind, at most
_LONGEST_LAG = 3  # seconds
_ASK_AGAIN = 0.25  # seconds


class LastStep:
    def __init__(self, spool: str, sockets: dict[str, int], noted: bool) -> None:
        """`sockets` gives the number of each of the job's steps on this node, by its socket.

        `noted` is for a site with no accounting.
        """
        self._spool, self._sockets, self._noted = spool, sockets, noted
        job, restarts = os.environ["SLURM_JOB_ID"], os.environ.get("SLURM_RESTART_COUNT", "0")
        self._mark, self._note = failed_step_mark(job, restarts), last_step_note(job, restarts)
        self._first_run = restarts == "0"
        self._running: set[int] = set()  # in the background, so that they end with the job
        self._failing: list[PastStep] = []

    def note(self, number: int) -> None:
        """Record how a step's tasks on this node have ended, unless a later step has done so."""
        own = [path for path, step in self._sockets.items() if step == number]
        failed = any(any(_statuses(path)) for path in own)
        if (last := self._read_note()) and last.number > number:
            return
        with contextlib.suppress(OSError), open(self._note, "a", opener=_open_own) as file:
            file.truncate(0)
            file.write(f"{number} {int(failed)}")

    def forget(self) -> None:
        for path in (self._mark, self._note):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def await_reports(self) -> None:
        """Wait for the steps that are ending, as srun returns before the controller has heard."""
        deadline = time.monotonic() + _STEP_END_WAIT
        for path, number in self._sockets.items():
            while (statuses := _statuses(path)) and time.monotonic() < deadline:
                if None in statuses:
                    self._running.add(number)
                    break
                if any(statuses):
                    self._failing.append(PastStep(number, True, time.time()))
                    break
                time.sleep(0.005)

    def failed_at(self, record: ExitRecord, run_began: float) -> float | None:
        """Return when the last step failed. None if it did not, or if nothing shows that it did."""
        marked = _is_own(self._mark)  # nvl-srun has not got to the end of its work
        if not (marked or self._failing or record.a_step_failed):
            return None
        steps = self._from_notes(record) if self._noted else self._accounted(record, run_began)
        last = self._last([*steps, *self._failing])
        if marked and (self._noted or not last):  # its steps may not have been on this node
            return time.time()
        return last.ended if last and last.failed else None

    def _last(self, steps: list[PastStep]) -> PastStep | None:
        """The one that began last. It may have a part in each component of a heterogeneous job."""
        over = (step for step in steps if step.ended or step.number not in self._running)
        return max(over, key=lambda step: (step.number, step.failed, not step.ended), default=None)

    def _accounted(self, record: ExitRecord, run_began: float) -> list[PastStep]:
        """Ask until accounting has caught up. A failure must stand, as a short step may follow."""
        began = time.monotonic()
        while (steps := accounted_steps(record.ids, run_began)) is not None:
            last, waited = self._last([*steps, *self._failing]), time.monotonic() - began
            if last and last.failed:
                settled = waited >= _LAG
            elif last and last.ended:
                settled = waited >= _LAG or not self._first_run or any(s.failed for s in steps)
            else:
                settled = not last and waited >= _LAG
            if settled or waited >= _LONGEST_LAG:
                return steps
            time.sleep(_ASK_AGAIN)
        return []

    def _from_notes(self, record: ExitRecord) -> list[PastStep]:
        """A first run's first step leaves no note, as the controller's status is then its own."""
        if note := self._read_note():
            return [note]
        if self._first_run and record.a_step_failed and not record.swapped:
            return [PastStep(0, True, os.stat(self._spool).st_mtime)]  # when a socket last went
        return []

    def _read_note(self) -> PastStep | None:
        with contextlib.suppress(OSError, ValueError), open(self._note, opener=_open_own) as file:
            number, failed = map(int, file.read(40).split())
            return PastStep(number, bool(failed), os.fstat(file.fileno()).st_mtime)
        return None


def _open_own(path: str, flags: int) -> int:
    """Anyone may have made a file of that name first."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    found = os.fstat(descriptor)
    if (found.st_uid, found.st_nlink) != (os.getuid(), 1):
        os.close(descriptor)
        raise PermissionError(path)
    return descriptor


def _is_own(path: str) -> bool:
    try:
        return os.lstat(path).st_uid == os.getuid()
    except OSError:
        return False


def _statuses(path: str) -> list[int | None]:
    try:
        with stepd.StepDaemon(path) as daemon:
            return daemon.statuses()
    except OSError:  # it has ended
        return []
