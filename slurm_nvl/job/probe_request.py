"""A failed job's request for probes, on its way to the job's nodes."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.protocol import ProbeRequest
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.own_job import OwnJob
from slurm_nvl.slurm.sbcast import COPY_LIMIT

# In seconds:
_PROMPT = 0.3  # in which nodes that all answer have usually taken a request
_PROBE_TIME = 5  # for a node that was reached late to find a fault, or say that it is slow
_REPORT_TIME = 3  # by which a failed node's report may follow a healthy node's answer


class Delivery(Protocol):
    delivered: bool  # to every node
    unreached: frozenset[str]  # the nodes that the last attempt did not get to

    @property
    def unsettled(self) -> bool:
        """Whether it is still being sent, or a node that it reached late may still report."""

    @property
    def still_probing(self) -> bool:
        """Whether this node's watcher has taken it, and has not answered until just now.

        Only this node's answer can be seen. What has made it late has probably delayed the others.
        """

    def renew(self) -> None:
        """Send it again if need be: the controller has been away, and may have cut it off."""

    def withdraw(self) -> None: ...


class Broadcast:
    """A Delivery by sbcast. It runs in the background, as a dead node keeps it for ten seconds.

    A request that is refused at once, as by a node with no watcher, is given up. One that times out
    is sent again: the controller takes as long to miss that node, and the job must not end sooner.
    """

    def __init__(self, slurm: OwnJob, jobs: Sequence[Job]) -> None:
        """Send it to the nodes of each component, and give those a moment to take it."""
        self._slurm, self._folder = slurm, ChecksFolder()
        self._requests = [(job, ProbeRequest(job.id, job.started)) for job in jobs]
        self.delivered = self._withdrawn = False
        self.unreached = frozenset[str]()
        self._answers_by, self._sent_at = 0.0, time.monotonic()
        self._sending = self._start()
        self._sending.join(_PROMPT)

    @property
    def unsettled(self) -> bool:
        return self._sending.is_alive() or time.monotonic() < self._answers_by

    @property
    def still_probing(self) -> bool:
        if time.monotonic() < self._sent_at + _REPORT_TIME:
            return True  # the watcher may not even have taken it yet
        _, request = self._requests[0]
        if answer := self._folder.answer_to(request):
            return time.time() < answer.at + _REPORT_TIME
        return self._folder.has_a_watcher and not self._folder.is_untaken(request)

    def renew(self) -> None:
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
            self.unreached = frozenset(
                node
                for job, request in self._requests
                for node in self._slurm.nodes_refusing(job, request)
            )
            self.delivered = not self.unreached
            if time.monotonic() - began < COPY_LIMIT:
                return
            self._answers_by = time.monotonic() + _PROBE_TIME
            if self.delivered:
                return
