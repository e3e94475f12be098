"""Reporting a fault again, after a controller has died before it saved the report.

Slurm saves its state every five seconds. The next controller would show the node in service, just
as if an administrator had resumed it, and the fault would be forgotten.
"""

from __future__ import annotations

import logging
import threading
import time

from slurm_nvl.model.reports import asks_for_a_drain, with_report_of
from slurm_nvl.slurm.backend import Backend, controller_start

_SAVED_WITHIN = 10  # seconds
_log = logging.getLogger(__name__)


class UnsavedReport:
    def __init__(self, node: str, slurm: Backend) -> None:
        self._node, self._slurm = node, slurm
        self._comment, self._told_at, self._seen_at = "", 0.0, 0.0
        self._turn = threading.Lock()

    def told(self, comment: str) -> None:
        """Note a comment that Slurm has just taken."""
        with self._turn:
            self._comment = comment if asks_for_a_drain(comment) else ""
            self._told_at = self._seen_at = time.time()

    def confirm(self) -> None:
        """Make the last report again if it is lost. Once it is saved, this makes no call."""
        with self._turn:
            if not self._comment:
                return
            now, node = time.time(), self._slurm.node(self._node)
            if asks_for_a_drain(node.comment) or not node.in_service:
                self._seen_at = now
                if now >= self._told_at + _SAVED_WITHIN:
                    self._comment = ""
            elif controller_start(self._slurm) >= int(self._seen_at):
                self._slurm.set_node_comment(node.name, with_report_of(self._comment, node.comment))
                self._told_at = self._seen_at = time.time()
                _log.info("the controller had lost the report on %s, and has it again", node.name)
            else:
                self._comment = ""  # someone has resumed it
