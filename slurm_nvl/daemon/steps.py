"""Taking one step: journalled first, logged after, and tried ever less often if it fails."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable

from slurm_nvl.daemon.executor import execute
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.model.actions import Action
from slurm_nvl.model.errors import Outdated, SlurmError
from slurm_nvl.slurm.backend import Backend

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 30
_log = logging.getLogger(__name__)


class Steps:
    def __init__(self, slurm: Backend, journal: Journal, count: Callable[[str, str], None]) -> None:
        self._slurm, self._journal, self._count = slurm, journal, count
        self._backoff: dict[str, tuple[float, float]] = {}  # action: delay, time of the next try

    @property
    def failing(self) -> bool:
        return bool(self._backoff)

    def forget_all_but(self, actions: Iterable[Action]) -> None:
        wanted = set(map(str, actions))
        self._backoff = {what: wait for what, wait in self._backoff.items() if what in wanted}

    def take(self, action: Action) -> bool:
        what = str(action)
        delay, due = self._backoff.get(what, (_FIRST_BACKOFF, 0))
        if time.monotonic() < due:
            return False
        step = self._journal.begin(action)
        try:
            execute(action, self._slurm)
        except Outdated as change:
            _log.info("did not %s: %s", what, change)
            self._end(step, action, "skipped", change)
            return False
        except SlurmError as error:
            _log.warning("could not %s: %s", what, error)
            self._backoff[what] = min(2 * delay, _LONGEST_BACKOFF), time.monotonic() + delay
            self._end(step, action, "failed", error)
            return False
        _log.info("%s", what, extra={"event": _fields(action)})
        self._backoff.pop(what, None)
        self._end(step, action, "done")
        return True

    def _end(self, step: int, action: Action, outcome: str, why: Exception | None = None) -> None:
        self._journal.end(step, f"{outcome}: {why}" if why else outcome)
        self._count(type(action).__name__, outcome)


def _fields(action: Action) -> dict[str, str]:
    """What a JSON log can be searched by."""
    fields = {"action": type(action).__name__}
    if node := getattr(action, "node", None):
        fields["node"] = node.name
    if fence := getattr(action, "fence", None):
        fields["job"] = fence.job
    if job := getattr(action, "job", None):
        fields["job"] = job.handle
    return fields
