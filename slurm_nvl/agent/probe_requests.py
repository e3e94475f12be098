"""The watcher's probes for failed jobs. Any user may ask for one, so they are rationed."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from slurm_nvl.agent.checker import UNSENT, Checker
from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.protocol import ProbeRequest

_GAP = 3  # seconds from the start of one check to the next
_log = logging.getLogger(__name__)


class ProbeRequests:
    def __init__(self, folder: ChecksFolder, checker: Checker) -> None:
        self._folder, self._checker = folder, checker
        folder.open_to_requests()
        self._waiting: set[ProbeRequest] = set()
        self._unsent = False  # Slurm has not got the last check's report, so it is made again
        self._next = 0.0
        self._probing = threading.Thread()

    def serve(self) -> None:
        """Take new requests, and start a check if one is due. It waits for nothing."""
        with contextlib.suppress(OSError):
            self._waiting |= self._folder.take_requests()
        due = time.monotonic() >= self._next and not self._probing.is_alive()
        if due and (self._waiting or self._unsent):
            self._next = time.monotonic() + _GAP
            requests, self._waiting = self._waiting, set()
            self._probing = threading.Thread(target=self._check, args=[requests], daemon=True)
            self._probing.start()

    def _check(self, requests: set[ProbeRequest]) -> None:
        try:
            checked = self._checker.check_after_failure()
            self._unsent = bool(checked.unsent)
            if checked.unsent:
                _log.warning(UNSENT, self._checker.node, checked.unsent)
            self._folder.answer(requests, checked.needs_drain)
        except Exception as error:  # the log is still followed, and the next check may do better
            _log.warning("could not check %s: %r", self._checker.node, error)
