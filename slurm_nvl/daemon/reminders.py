"""Reminding a watcher that Slurm has something on record about its node.

A healthy node's routine checks make no call, so it would not learn that we have drained it, and
would count no clean checks towards its return.
"""

from __future__ import annotations

import contextlib
import math
import socket
import threading
from collections.abc import Callable, Collection, Mapping

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.protocol import Reminder
from slurm_nvl.model.reports import is_on_record
from slurm_nvl.model.silence import Address
from slurm_nvl.model.snapshot import Snapshot

_GAP = 20  # seconds between the reminders to one node, as it may be cut off or starting
_ADDRESSES_LAST = 600  # seconds


class Reminders:
    def __init__(self, ask_addresses: Callable[[], Mapping[str, Address]]) -> None:
        self._ask_addresses = ask_addresses
        self._addresses: Mapping[str, Address] = {}
        self._addresses_due = -math.inf
        self._sent_at: dict[str, float] = {}
        self._sending = threading.Thread()

    def follow(self, snapshot: Snapshot) -> None:
        """Send the reminders that are due, in a thread, so that no recovery waits for them."""
        if self._sending.is_alive():
            return
        now, on_record = snapshot.now, filter(is_on_record, snapshot.nodes.values())
        self._sent_at = {name: at for name, at in self._sent_at.items() if 0 <= now - at < _GAP}
        if due := [node.name for node in on_record if node.name not in self._sent_at]:
            self._sent_at |= dict.fromkeys(due, now)
            self._sending = threading.Thread(target=self._send, args=[due, now])
            self._sending.start()

    def _send(self, nodes: Collection[str], now: float) -> None:
        from slurm_nvl.files.datagrams import encode  # slow to import, and most runs send none

        if now >= self._addresses_due:
            with contextlib.suppress(SlurmError):
                self._addresses, self._addresses_due = self._ask_addresses(), now + _ADDRESSES_LAST
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for address in filter(None, map(self._addresses.get, nodes)):
                with contextlib.suppress(OSError, UnicodeError):
                    sender.sendto(encode(Reminder()), address)
