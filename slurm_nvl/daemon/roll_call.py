"""Calling the roll (model/silence.py), in a thread beside the daemon's passes."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from slurm_nvl.files.knock import knock
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.settings import Config
from slurm_nvl.model.silence import CALL, CALL_TO_DOWN, INTERVAL, PRESENT, Address, Silence
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.drains.roll import Roll, is_expected

_BATCH = 64  # calls between reads, as the socket has room for few answers
_MOST_KNOCKS = 32  # in a round
_ANSWER_TIME, _SHORT_INTERVAL = 0.5, 1  # seconds
_ADDRESSES_LAST = 600  # seconds
_log = logging.getLogger(__name__)


class Silences(Protocol):
    def follow(self, snapshot: Snapshot) -> None:
        """Learn which nodes to call."""

    def silences(self) -> Mapping[str, Silence]: ...


class NoRollCall:
    def follow(self, snapshot: Snapshot) -> None:
        pass

    def silences(self) -> Mapping[str, Silence]:
        return {}


class RollCall:
    def __init__(
        self,
        config: Config,
        ask_addresses: Callable[[], Mapping[str, Address]],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called when a node has fallen silent."""
        self._config, self._ask_addresses, self._wake = config, ask_addresses, wake
        # A round finds no more silent nodes than it knocks at, and those must make a crowd.
        self._roll = Roll(min(config.guardrails.drains_per_rack, _MOST_KNOCKS - 1))
        self._addresses: dict[str, Address] = {}
        self._names: dict[Address, str] = {}
        self._addresses_due = 0.0
        self._snapshot: Snapshot | None = None
        self._expected: set[str] = set()
        self._was_answered = False
        self._unheard: set[str] = set()
        self._naming_due = time.monotonic() + _ADDRESSES_LAST / 10
        self._silences: Mapping[str, Silence] = {}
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

    @property
    def answering(self) -> set[str]:
        return self._roll.answering

    def _call_forever(self) -> None:
        seen, calls = None, dict[str, bytes]()
        while snapshot := self._snapshot:
            began = time.monotonic()
            try:
                if snapshot is not seen:
                    seen, calls = snapshot, self._calls_for(snapshot)
                self.call(calls)
                self._name_the_unheard()
            except Exception as error:  # Slurm's own time-out still stands behind this
                self._silences = {}
                _log.warning("the roll call failed: %r", error)
            pause = _SHORT_INTERVAL if self._silences else INTERVAL
            time.sleep(max(0, began + pause - time.monotonic()))

    def _name_the_unheard(self) -> None:
        """Now and then, as a firewall would otherwise switch all this off without a word."""
        if time.monotonic() < self._naming_due:
            return
        self._naming_due = time.monotonic() + _ADDRESSES_LAST
        unheard, before = self._expected - self._roll.answering, self._unheard
        self._unheard = unheard
        if unheard - before:
            _log.warning(
                "%s do not answer the roll call, so only Slurm's time-out would miss them: run "
                "their watchers, and let UDP reach their slurmd's port",
                brief(unheard),
            )

    def _calls_for(self, snapshot: Snapshot) -> dict[str, bytes]:
        nodes = [snapshot.nodes[name] for name in snapshot.rack_of]
        nodes = [node for node in nodes if self._config.manages(node.partitions)]
        self._expected = {node.name for node in nodes if is_expected(node)}
        awake = (node for node in nodes if not node.asleep)
        return {node.name: CALL_TO_DOWN if "down" in node.states else CALL for node in awake}

    def _learn_addresses(self) -> None:
        if time.monotonic() < self._addresses_due:
            return
        with contextlib.suppress(SlurmError):
            self._addresses_due = time.monotonic() + _ADDRESSES_LAST / 20
            self._addresses = dict(_resolved(self._ask_addresses()))
            self._names = {address: name for name, address in self._addresses.items()}
            self._roll.take_addresses(self._addresses)
            self._addresses_due = time.monotonic() + _ADDRESSES_LAST

    def call(self, calls: Mapping[str, bytes]) -> None:
        """One round."""
        self._learn_addresses()
        roll, at = self._roll, time.monotonic()
        calls = {name: word for name, word in calls.items() if name in self._addresses}
        roll.forget({name for name in roll.answering if calls.get(name) != CALL})
        present = self._answers(calls)
        if present and not self._was_answered:
            self._was_answered = True
            _log.info("%d of %d nodes answer the roll call", len(present), len(calls))
        absent = roll.to_knock(present, self._expected & calls.keys())[:_MOST_KNOCKS]
        with ThreadPoolExecutor(_MOST_KNOCKS) as pool:
            answers = pool.map(knock, [self._addresses[name] for name in absent])
            roll.record(at, present, dict(zip(absent, answers, strict=True)), self._expected)
        before, self._silences = self._silences, roll.silences(at)
        if self._silences.keys() - before.keys():
            self._wake()

    def _answers(self, calls: Mapping[str, bytes]) -> set[str]:
        """A late answer to the last round counts too."""
        present: set[str] = set()
        for count, (name, word) in enumerate(calls.items(), 1):
            with contextlib.suppress(OSError):
                self._socket.sendto(word, self._addresses[name])
            if count % _BATCH == 0:
                self._read_into(present)
        deadline = time.monotonic() + _ANSWER_TIME
        self._read_into(present)
        while len(present) < len(calls) and (left := deadline - time.monotonic()) > 0:
            self._readable.poll(1000 * left)
            self._read_into(present)
        return present & calls.keys()

    def _read_into(self, present: set[str]) -> None:
        with contextlib.suppress(OSError):
            for _ in range(len(self._names) + _BATCH):  # so that no flood holds the thread here
                word, sender = self._socket.recvfrom(len(PRESENT) + 1)
                if word == PRESENT and (name := self._names.get(sender)):
                    present.add(name)


def _resolved(addresses: Mapping[str, Address]) -> Iterator[tuple[str, Address]]:
    """A node that has no IPv4 address is left to Slurm."""
    for name, (host, port) in addresses.items():
        with contextlib.suppress(OSError, UnicodeError):
            yield name, Address(socket.gethostbyname(host), port)
