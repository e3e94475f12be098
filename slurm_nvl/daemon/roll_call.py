"""Calling the roll (model/roll_call.py), in a thread beside the daemon's passes."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from slurm_nvl.files.datagrams import LONGEST, decode, encode
from slurm_nvl.files.knock import knock
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.protocol import Call, Present
from slurm_nvl.model.roll_call import INTERVAL
from slurm_nvl.model.settings import Config
from slurm_nvl.model.silence import Address, Silence
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.drains.roll import Roll, Standing, standings

_BATCH = 64  # calls between reads, as the socket has room for few answers
_MOST_KNOCKS = 32  # in a round
_ANSWER_TIME = 0.4  # seconds
_ADDRESSES_LAST = 600  # seconds
_log = logging.getLogger(__name__)


class RollCall:
    def __init__(
        self,
        config: Config,
        ask_addresses: Callable[[], Mapping[str, Address]],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called when a node has fallen silent."""
        self._config, self._ask_addresses, self._wake = config, ask_addresses, wake
        self._roll = Roll(config.guardrails.drains_per_rack)
        self._addresses: dict[str, Address] = {}
        self._snapshot: Snapshot | None = None
        self._was_answered = False
        self._unheard: set[str] = set()
        self._naming_due = time.monotonic() + _ADDRESSES_LAST / 10
        self._silences: Mapping[str, Silence] = {}
        self._unanswered: Mapping[str, float] | None = None
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)

    def follow(self, snapshot: Snapshot) -> None:
        first, self._snapshot = self._snapshot is None, snapshot
        if first:
            threading.Thread(target=self._call_forever, daemon=True).start()

    def silences(self) -> Mapping[str, Silence]:
        return self._silences

    def unanswered(self) -> Mapping[str, float] | None:
        return self._unanswered

    @property
    def answering(self) -> set[str]:
        return self._roll.answering

    def _call_forever(self) -> None:
        seen, nodes = None, dict[str, Standing]()
        self.learn_addresses()
        threading.Thread(target=self._keep_addresses, daemon=True).start()
        while snapshot := self._snapshot:
            began = time.monotonic()
            try:
                if snapshot is not seen:
                    seen, nodes = snapshot, standings(snapshot, self._config)
                self.call(nodes)
                self._name_the_unheard(nodes)
            except Exception as error:  # Slurm's own time-out still stands behind this
                self._silences = {}
                _log.warning("the roll call failed: %r", error)
            time.sleep(max(0, began + INTERVAL - time.monotonic()))

    def _name_the_unheard(self, nodes: Mapping[str, Standing]) -> None:
        """Log the nodes that never answer, or a firewall would silently disable the roll call."""
        if time.monotonic() < self._naming_due:
            return
        self._naming_due = time.monotonic() + _ADDRESSES_LAST
        expected = {name for name, node in nodes.items() if node.expected}
        unheard, before = expected - self._roll.answering, self._unheard
        self._unheard = unheard
        if unheard - before:
            _log.warning(
                "%s do not answer the roll call, so only Slurm's time-out would miss them: run "
                "their watchers, and let UDP reach their slurmd's port",
                brief(unheard),
            )

    def _keep_addresses(self) -> None:
        """Refresh the addresses for ever, in its own thread so a slow controller delays no call."""
        while True:
            time.sleep(_ADDRESSES_LAST if self._addresses else _ADDRESSES_LAST / 20)
            self.learn_addresses()

    def learn_addresses(self) -> None:
        with contextlib.suppress(SlurmError):
            self._addresses = dict(_resolved(self._ask_addresses()))

    def call(self, nodes: Mapping[str, Standing]) -> None:
        """Make one round of calls."""
        roll, addresses = self._roll, self._addresses
        nodes = {name: node for name, node in nodes.items() if name in addresses}
        calls = roll.calls(nodes, os.urandom(8).hex(), time.monotonic())
        called_at, present = time.time(), self._send(calls, addresses)
        if not self._was_answered and any(c.restartable is not None for c in calls.values()):
            self._was_answered = True
            _log.info("%d of %d nodes answer the roll call", present, len(calls))
        if missed := roll.missed()[:_MOST_KNOCKS]:
            with ThreadPoolExecutor(_MOST_KNOCKS) as pool:
                alive = list(pool.map(knock, map(addresses.__getitem__, missed)))
            # Only its watcher is missing, which would stop nothing.
            roll.forget(name for name, answers in zip(missed, alive, strict=True) if answers)
            self._read_answers()
        before, self._silences = self._silences, roll.silences()
        absent, since = (calls.keys() - roll.answering) | self._silences.keys(), self._unanswered
        self._unanswered = {name: (since or {}).get(name, called_at) for name in absent}
        if self._silences.keys() - before.keys():
            self._wake()

    def _send(self, calls: Mapping[str, Call], addresses: Mapping[str, Address]) -> int:
        """Send the calls, wait for their answers, and return the number of those.

        A node that has missed the last round is not waited for, as the knock gives it as long.
        """
        present: set[str] = set()
        for count, (name, call) in enumerate(calls.items(), 1):
            with contextlib.suppress(OSError):
                self._socket.sendto(encode(call), addresses[name])
            if count % _BATCH == 0:
                present |= self._read_answers()
        deadline, awaited = time.monotonic() + _ANSWER_TIME, calls.keys() - self._silences.keys()
        present |= self._read_answers()
        while not awaited <= present and (left := deadline - time.monotonic()) > 0:
            self._readable.poll(1000 * left)
            present |= self._read_answers()
        return len(present)

    def _read_answers(self) -> set[str]:
        """Return the nodes whose answers to this round have come in."""
        present = set()
        with contextlib.suppress(OSError):
            for _ in range(len(self._addresses) + _BATCH):  # so that no flood keeps the thread here
                answer = decode(self._socket.recv(LONGEST))
                if isinstance(answer, Present) and self._roll.take_answer(answer, time.monotonic()):
                    present.add(answer.node)
        return present


def _resolved(addresses: Mapping[str, Address]) -> Iterator[tuple[str, Address]]:
    """Yield each node's IPv4 address. A node that has none is left to Slurm."""
    for name, (host, port) in addresses.items():
        with contextlib.suppress(OSError, UnicodeError):
            yield name, Address(socket.gethostbyname(host), port)
