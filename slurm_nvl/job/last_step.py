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
from collections.abc import Mapping

from slurm_nvl.job.run_files import failed_step_mark, last_step_note, open_own, own_time
from slurm_nvl.slurm import stepd
from slurm_nvl.slurm.derived import ExitRecord, PastStep, accounted_steps, running_steps

_STEP_END_WAIT = 2  # seconds that a step whose tasks are over is given to report to the controller
_LAG = 1  # seconds by which accounting is usually behind, at most
_LONGEST_LAG = 3  # seconds
_ASK_AGAIN = 0.25  # seconds
_RECENT = 3  # seconds since a step's end, in which accounting may not have the next one yet


class LastStep:
    def __init__(
        self, variables: Mapping[str, str], spool: str, sockets: dict[str, int], noted: bool
    ) -> None:
        """`sockets` gives the number of each of the job's steps on this node, by its socket.

        `noted` is for a site with no accounting.
        """
        self._spool, self._sockets, self._noted = spool, sockets, noted
        self._mark, self._note = failed_step_mark(variables), last_step_note(variables)
        self._first_run = variables.get("SLURM_RESTART_COUNT", "0") == "0"
        self._running: set[int] = set()  # in the background, so that they end with the job
        self._failing: list[PastStep] = []

    def note(self, number: int) -> None:
        """Record how a step's tasks on this node have ended, over any earlier step's note."""
        own = [path for path, step in self._sockets.items() if step == number]
        failed = any(any(stepd.statuses_at(path)) for path in own)
        with contextlib.suppress(OSError), open(self._note, "a", opener=open_own) as file:
            file.truncate(0)
            file.write(f"{number} {int(failed)}")

    def await_reports(self) -> None:
        """Wait for the steps that are ending, as srun returns before the controller has heard."""
        deadline = time.monotonic() + _STEP_END_WAIT
        for path, number in self._sockets.items():
            while (statuses := stepd.statuses_at(path)) and time.monotonic() < deadline:
                if None in statuses:
                    self._running.add(number)
                    break
                if any(statuses):
                    self._failing.append(PastStep(number, True, time.time()))
                    break
                time.sleep(0.005)

    def failed_at(self, record: ExitRecord, run_began: float) -> float | None:
        """Return when the last step failed. None if it did not, or if nothing shows that it did."""
        marked = own_time(self._mark)  # when an nvl-srun began, or gave its work up
        if not (marked or self._failing or record.a_step_failed):
            return None
        steps = self._from_notes(record) if self._noted else self._accounted(record, run_began)
        last = self._last(steps)
        if last and last.failed:
            return last.ended
        if marked and not last:  # its steps may not have been on this node
            return time.time()
        # A program that has stopped at its signal may exit with 0, though it has not finished.
        return marked if marked and last and last.ended and last.ended <= marked + 1 else None

    def _last(self, steps: list[PastStep]) -> PastStep | None:
        """Return the step that began last, or a failed one that ran beside it and outlasted it.

        A step may have a part in each component of a heterogeneous job.
        """
        over = [s for s in (*steps, *self._failing) if s.ended or s.number not in self._running]
        last = max(over, key=lambda step: (step.number, step.failed, not step.ended), default=None)
        if not (last and last.ended):
            return last
        later = (step for step in over if step.failed and (step.ended or 0) > last.ended + 1)
        return max(later, key=lambda step: step.ended or 0, default=last)

    def _accounted(self, record: ExitRecord, run_began: float) -> list[PastStep]:
        """Return the run's steps once accounting has caught up, which is usually at once."""
        # Slurm 24.11 numbers each run's steps from 0. When a node that was cut off is back, the
        # kill of the old run's tasks there is booked to the new run's step of the same number.
        trust_kills, began = self._first_run or record.swapped, time.monotonic()
        while (steps := accounted_steps(record.ids, run_began, trust_kills)) is not None:
            waited, last = time.monotonic() - began, self._last(steps)
            if waited >= _ASK_AGAIN and last and not last.ended:
                self._running |= running_steps(record.ids)  # in the background, on other nodes
            if waited >= self._patience(steps):
                return steps
            time.sleep(_ASK_AGAIN)
        return []

    def _patience(self, steps: list[PastStep]) -> float:
        """Return for how many seconds in all to wait for accounting to show more than this."""
        if not (last := self._last(steps)):
            return _LAG
        if not last.ended:
            return _LONGEST_LAG
        if last.failed:  # a short step may have followed it
            return _LAG if time.time() < last.ended + _RECENT else 0
        lacks_the_failure = self._first_run and not any(step.failed for step in steps)
        return _LAG if lacks_the_failure else 0

    def _from_notes(self, record: ExitRecord) -> list[PastStep]:
        """Return the last step, from its note, on a site with no accounting."""
        if note := self._read_note():
            return [note]
        # A first run's first step leaves no note, as the controller's status is then its own.
        if self._first_run and record.a_step_failed and not record.swapped:
            return [PastStep(0, True, os.stat(self._spool).st_mtime)]  # when a socket last went
        return []

    def _read_note(self) -> PastStep | None:
        with contextlib.suppress(OSError, ValueError), open(self._note, opener=open_own) as file:
            number, failed = map(int, file.read(40).split())
            return PastStep(number, bool(failed), os.fstat(file.fileno()).st_mtime)
        return None
