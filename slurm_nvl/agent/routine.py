"""The watcher's routine checks. Those of a healthy node cost the controller nothing."""

from __future__ import annotations

import contextlib
import logging
import random
import threading
import time
import zlib
from collections.abc import Sequence

from slurm_nvl.agent.checker import UNSENT, Checker
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.slurm.backend import Backend

_RETRY = 1  # seconds
# In case the daemon's reminders do not arrive, the nodes also take turns to ask Slurm about
# themselves, this many seconds apart. The cluster's calls are then the same at any size.
_TURN = 30
_log = logging.getLogger(__name__)


def start_routine_checks(checkers: Sequence[Checker], interval: float, slurm: Backend) -> None:
    """Learn the racks, and start a thread for each node."""
    racks = None
    while racks is None:
        time.sleep(random.uniform(0, interval / 10))  # all watchers may have been started together
        with contextlib.suppress(SlurmError):
            racks = {node: rack.name for rack in slurm.topology().blocks for node in rack.nodes}
    for checker in checkers:
        routine = Routine(checker, interval, racks.get(checker.node, ""), len(racks))
        threading.Thread(target=routine.run_forever, daemon=True).start()


class Routine:
    def __init__(self, checker: Checker, interval: float, rack: str, cluster_size: int) -> None:
        self._checker, self._interval, self._rack = checker, interval, rack
        self._round = _TURN * max(cluster_size, 1)
        self._turn_at = time.time() + _until_its_moment(checker.node, self._round)

    def run_forever(self) -> None:
        while True:
            # A rack's nodes probe together, so that a fault which they share is seen as one.
            time.sleep(_until_its_moment(self._rack, self._interval))
            while not self.check():
                time.sleep(_RETRY)

    def check(self) -> bool:
        """Check the node. Return False if it needs a drain and Slurm could not be told."""
        if time.time() >= self._turn_at:
            self._turn_at = time.time() + _until_its_moment(self._checker.node, self._round)
            self._checker.remind()
        try:
            checked = self._checker.check_routinely()
            why, urgent = checked.unsent, bool(checked.unsent) and checked.needs_drain
        except Exception as error:  # the log is still followed, and the next check may do better
            why, urgent = repr(error), False
        if why:
            _log.warning(UNSENT, self._checker.node, why)
        return not urgent


def _until_its_moment(name: str, period: float) -> float:
    """Return the seconds until this name's moment, a fixed point in each period."""
    offset = period * zlib.crc32(name.encode()) / 2**32
    return period - (time.time() - offset) % period
