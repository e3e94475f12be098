"""A held job's request for a check, on its way to the job's nodes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from slurm_nvl.slurm.own_job import COPY_LIMIT

_PROBE_TIME = 5  # seconds for a node that was reached late to find a fault, or say that it is slow


class Request:
    """It is sent in the background, as a dead node keeps it waiting for ten seconds.

    One that is refused at once, as by a node with no watcher, is given up. One that has waited in
    vain is sent again: the controller takes as long to miss that node, and the job must not end
    before it has.
    """

    def __init__(self, send: Callable[[], bool]) -> None:
        self.delivered = self._withdrawn = False
        self._send, self._answers_by = send, 0.0
        self._sending = self._start()

    @property
    def unsettled(self) -> bool:
        return self._sending.is_alive() or time.monotonic() < self._answers_by

    def wait(self, seconds: float) -> None:
        """Wait until every node has taken it or refused it, for so long at most."""
        self._sending.join(seconds)

    def renew(self) -> None:
        """The controller has been away, which may have cut off the request or a node's report."""
        self._answers_by = time.monotonic() + _PROBE_TIME
        if not (self._sending.is_alive() or self.delivered):
            self._sending = self._start()

    def withdraw(self) -> None:
        self._withdrawn = True

    def _start(self) -> threading.Thread:
        sending = threading.Thread(target=self._deliver, daemon=True)
        sending.start()
        return sending

    def _deliver(self) -> None:
        while not self._withdrawn:
            began = time.monotonic()
            self.delivered = self._send()
            if time.monotonic() - began < COPY_LIMIT:
                return
            self._answers_by = time.monotonic() + _PROBE_TIME
            if self.delivered:
                return
