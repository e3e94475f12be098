"""Taking one step: journalled first, logged after, and tried ever less often if it fails."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from enum import Enum, auto

from slurm_nvl.daemon.journal import Journal
from slurm_nvl.model.actions import Action, EndSteps, Tell, Warn, subject_of
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import NoAnswer, Outdated, SlurmError
from slurm_nvl.model.history import LONGEST_RETRY
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.executor import execute, log_step

_FIRST_RETRY = 0.1  # seconds
_log = logging.getLogger(__name__)


class Outcome(Enum):
    DONE = auto()
    DONE_BEFORE = auto()  # by this process, though Slurm shows no trace of it
    NOT_DUE = auto()  # it has failed before, and its next try is later
    OUTDATED = auto()
    REFUSED = auto()
    UNANSWERED = auto()


class Steps:
    def __init__(
        self,
        slurm: Backend,
        journal: Journal,
        count: Callable[[str, str], None],
        clock: Clock = time,
    ) -> None:
        self._slurm, self._journal, self._count, self._clock = slurm, journal, count, clock
        # For each step that has failed: the wait after its next failure, and when to try it.
        self._retries: dict[object, tuple[float, float]] = {}
        self._traceless: set[object] = set()

    @property
    def failing(self) -> bool:
        return bool(self._retries)

    def forget_all_but(self, actions: Iterable[Action]) -> None:
        wanted = set(map(_identity, actions)) if self._retries or self._traceless else set()
        self._traceless &= wanted
        self._retries = {key: retry for key, retry in self._retries.items() if key in wanted}

    def take(self, action: Action) -> bool:
        return self.attempt(action) in (Outcome.DONE, Outcome.DONE_BEFORE)

    def attempt(self, action: Action) -> Outcome:
        key = _identity(action)
        if key in self._traceless:
            return Outcome.DONE_BEFORE
        delay, due = self._retries.get(key, (_FIRST_RETRY, 0))
        if self._clock.monotonic() < due:
            return Outcome.NOT_DUE
        step = self._journal.begin(action)
        try:
            execute(action, self._slurm)
        except Outdated as change:
            _log.info("did not %s: %s", action, change)
            self._end(step, action, "skipped", change)
            return Outcome.OUTDATED
        except SlurmError as error:
            _log.warning("could not %s: %s", action, error)
            self._retries[key] = min(2 * delay, LONGEST_RETRY), self._clock.monotonic() + delay
            self._end(step, action, "failed", error)
            return Outcome.UNANSWERED if isinstance(error, NoAnswer) else Outcome.REFUSED
        log_step(action)
        self._retries.pop(key, None)
        if _leaves_no_trace(action):
            self._traceless.add(key)
        self._end(step, action, "done")
        return Outcome.DONE

    def _end(self, step: int, action: Action, outcome: str, why: Exception | None = None) -> None:
        self._journal.end(step, f"{outcome}: {why}" if why else outcome)
        self._count(type(action).__name__, outcome)


def _leaves_no_trace(action: Action) -> bool:
    """Whether Slurm will not show that the step was taken, so that we must remember it.

    That is so of a signal, where a second could kill the job, and of a note for a job that has
    ended, which goes into the journal alone.
    """
    return isinstance(action, (Warn, EndSteps)) or (isinstance(action, Tell) and action.job.ended)


def _identity(action: Action) -> object:
    """Return a key that is the same for this step in later passes, whatever its times and text."""
    steps = action.steps if isinstance(action, EndSteps) else ()
    return type(action), action.code, subject_of(action), steps
