"""A watcher's two threads for its datagrams: the roll call (model/roll_call.py), and reminders.

One keeps the node's lease, and waits for nothing but datagrams. The other does all that may be
slow: it asks Slurm, and tries the rack-mates that the daemon misses.
"""

from __future__ import annotations

import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Mapping

from slurm_nvl.agent.checker import Checker
from slurm_nvl.agent.stopper import Stopper
from slurm_nvl.files.datagrams import LONGEST, decode, encode
from slurm_nvl.files.knock import knock
from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.protocol import Call, Ping, Pong, Reminder
from slurm_nvl.model.roll_call import INTERVAL, LEASE
from slurm_nvl.model.silence import Address
from slurm_nvl.model.spans import DAY
from slurm_nvl.policy.drains.contact import Contact
from slurm_nvl.slurm.backend import Backend

_LOOK = 0.25  # seconds
_RETRY = 10  # seconds
_RACK_RETRY = 60  # seconds
_DAEMON_HEARS_WITHIN = 2.5 * INTERVAL  # of a node's return, through its rack-mates if need be
_log = logging.getLogger(__name__)


class Presence:
    def __init__(
        self,
        checker: Checker,
        slurm: Backend,
        stopper: Stopper,
        ask_rack: Callable[[], Mapping[str, Address]],
        answers_calls: bool,
    ) -> None:
        """`ask_rack` returns the rack's addresses. `answers_calls` turns the roll call on."""
        self._node = node = checker.node
        self._checker, self._slurm, self._stopper = checker, slurm, stopper
        self._ask_rack, self._answers_calls = ask_rack, answers_calls
        self._contact = Contact(node, stopper.all_would_restart)
        self._mates: dict[str, Address] = {}
        self._turn = threading.Lock()  # guards `_contact`
        self._last_call = Call("", 0, None)
        self._has_been_away = False  # from the daemon, and has not been checked since
        self._away_at = self._rack_due = self._out_due = 0.0
        self._settle_due, self._slurm_answered_at = math.inf, -math.inf
        self._lonely_since, self._has_warned = math.inf, False

    def run_forever(self) -> None:
        threading.Thread(target=self._keep_lease, args=[self._listen()], daemon=True).start()
        while True:
            time.sleep(_LOOK if self._stopper.has_stopped else INTERVAL / 2)
            try:
                self._attend()
            except (NvlError, OSError) as error:
                _log.debug("%s cannot attend to the roll call: %s", self._node, error)

    def _listen(self) -> socket.socket:
        pause = _RETRY
        while True:
            port = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            try:
                self._stopper.all_would_restart(())  # which asks Slurm for the spool, once
                port.bind(("", self._learn_rack().port))
                return port
            except (NvlError, OSError, KeyError) as error:
                _log.debug("%s cannot answer the roll call yet: %r", self._node, error)
                port.close()
                time.sleep(pause)
                # A node with no IPv4 address, or whose port is taken, must not ask Slurm for ever.
                pause = _RETRY if isinstance(error, NvlError) else min(2 * pause, DAY)

    def _learn_rack(self) -> Address:
        """Learn the rack-mates, and return this node's own address."""
        self._rack_due = time.monotonic() + _RACK_RETRY
        rack = dict(self._ask_rack())
        own = rack.pop(self._node)
        self._contact.mates = self._mates = rack
        return own

    def _keep_lease(self, port: socket.socket) -> None:
        next_look = 0.0
        while True:
            with contextlib.suppress(OSError):
                port.settimeout(_LOOK)
                datagram, sender = port.recvfrom(LONGEST)
                with self._turn:
                    reply = self._reply_to(datagram)
                if reply:
                    port.sendto(reply, sender)
            if (now := time.monotonic()) >= next_look:
                next_look = now + _LOOK / 2
                with contextlib.suppress(OSError):
                    self._look(port, now)

    def _reply_to(self, datagram: bytes) -> bytes:
        contact, now = self._contact, time.monotonic()
        match decode(datagram):
            case Reminder():
                self._checker.remind()
            case Call() as call if self._answers_calls:
                self._last_call = call
                return encode(contact.answer_call(call, now))
            case Ping() as ping if pong := contact.answer_ping(ping, now):
                return encode(pong)
            case Pong() as pong:
                contact.take_pong(pong, now)
        return b""

    def _look(self, port: socket.socket, now: float) -> None:
        with self._turn:
            ping, must_stop = self._contact.ping(now), self._contact.must_stop(now)
        if ping:
            for address in self._mates.values():
                with contextlib.suppress(OSError):
                    port.sendto(encode(ping), address)
        if 0 < self._contact.heard_at < now - LEASE:
            self._has_been_away = True
        if not (self._contact.has_lease(now) or now < self._slurm_answered_at + _RETRY):
            self._away_at = now
        if must_stop and not self._stopper.has_stopped and self._stopper.has_tasks():
            _log.warning("%s is cut off, so its jobs are stopped until it is back", self._node)
            self._away_at, self._slurm_answered_at = now, -math.inf
            self._stopper.stop()

    def _attend(self) -> None:
        now, call = time.monotonic(), self._last_call
        with self._turn:
            missed = self._contact.mates_to_knock(now)
            dismissed = self._contact.dismissals_to_confirm(now)
        for mate in missed:
            threading.Thread(target=self._knock_at, args=[mate], daemon=True).start()
        is_heard = now < self._contact.heard_at + LEASE
        if self._stopper.has_stopped:
            self._settle_when_due(now, is_heard)
        elif call.out and is_heard and now >= self._out_due:
            self._come_back()
        elif call.restartable is not None and not self._contact.has_met_its_rack:
            self._look_for_rack(now)
        for mate in dismissed:
            if self._slurm.node(mate).has_lost_its_jobs:
                with self._turn:
                    self._contact.confirm_dismissal(mate, time.monotonic())

    def _look_for_rack(self, now: float) -> None:
        self._lonely_since = min(self._lonely_since, now)
        if not self._mates and now >= self._rack_due:
            self._learn_rack()  # the watcher was started before Slurm had the blocks
        elif now > self._lonely_since + _RACK_RETRY and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "most of its rack does not answer %s, so only Slurm's time-out would miss it: "
                "let UDP reach slurmd's port between the nodes of a rack",
                self._node,
            )

    def _knock_at(self, mate: str) -> None:
        if knock(self._mates[mate]):
            with self._turn:
                self._contact.has_reached(mate, time.monotonic())

    def _settle_when_due(self, now: float, is_heard: bool) -> None:
        """Settle the stopped jobs once the daemon, which may restart them, can know we are back.

        A call to Slurm that is made while the node is cut off hangs on after its return. So with
        no lease one is made only now and then, in case the daemon and the rack-mates have gone.
        """
        self._settle_due = min(self._settle_due, now + _RETRY)
        if is_heard or now >= self._away_at + _DAEMON_HEARS_WITHIN:
            self._settle_due = math.inf
            self._stopper.settle()
        elif now >= self._settle_due:
            self._settle_due = now + 2 * _RETRY
            threading.Thread(target=self._try_slurm, daemon=True).start()

    def _try_slurm(self) -> None:
        with contextlib.suppress(NvlError):
            self._slurm.node(self._node)
            self._slurm_answered_at = time.monotonic()

    def _come_back(self) -> None:
        """End what is left of jobs on a node that is down, and report if it was only cut off."""
        if self._stopper.has_tasks():
            self._out_due = time.monotonic() + INTERVAL
            if "down" in self._slurm.node(self._node).states:
                self._stopper.stop()
                self._stopper.settle()
        elif self._has_been_away:
            self._out_due = time.monotonic() + INTERVAL
            self._has_been_away = bool(self._checker.check(report=True).unsent)
