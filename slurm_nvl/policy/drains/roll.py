"""Which nodes are silent, and since when, from the roll call's answers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from slurm_nvl.model.silence import Address, Answer, Silence
from slurm_nvl.model.snapshot import Node


def is_expected(node: Node) -> bool:
    """Whether its silence would be news. One that is out of service may have been switched off."""
    rebooting = "reboot_issued" in node.states
    return not (node.failed or node.asleep or rebooting) and (node.in_service or node.busy)


class Roll:
    def __init__(self, crowd: int) -> None:
        """More than `crowd` silent nodes, or than half of all, are a fault of the network."""
        self._crowd = crowd
        self._shared: set[str] = set()
        self._first_missed: dict[str, float] = {}
        self._last_crowd = -math.inf
        self._gone: set[str] = set()
        self._crowded = False
        # Only a node whose watcher has been answering can be missed.
        self.answering: set[str] = set()
        # Any other is mute if its slurmd does not answer, and then counts toward a crowd.
        self._mute: set[str] = set()
        self._last_knocked: dict[str, float] = {}

    def take_addresses(self, addresses: Mapping[str, Address]) -> None:
        """Nodes that share a machine, as in a lab, have no kernel of their own to refuse a call."""
        hosts = Counter(address.host for address in addresses.values())
        self._shared = {name for name, address in addresses.items() if hosts[address.host] > 1}

    def to_knock(self, present: Collection[str], expected: Collection[str]) -> list[str]:
        """The nodes whose slurmd is to be tried, the most urgent first.

        While a node is missed, these include the unheard ones, each in its turn: they may have
        been cut off with it, but before the daemon's first call.
        """
        missed = self.answering.difference(present)
        if not missed:
            return []
        unheard = sorted(set(expected).difference(self.answering, present))
        unheard.sort(key=lambda name: (name not in self._mute, self._last_knocked.get(name, 0)))
        return sorted(missed) + unheard

    def record(
        self,
        at: float,
        present: Collection[str],
        knocked: Mapping[str, Answer],
        expected: Collection[str],
    ) -> None:
        """One round. `knocked` has what the slurmd of some of the absent nodes did."""
        self.forget(present)
        self.answering.update(present)
        for name, answer in knocked.items():
            self._last_knocked[name] = at
            if answer is Answer.ALIVE or (answer is Answer.REFUSED and name not in self._shared):
                self.forget([name])
            elif name not in self.answering:
                self._mute.add(name)
            elif answer is Answer.HUNG:
                self._first_missed.setdefault(name, at)
                self._gone.discard(name)
            else:
                self._first_missed.setdefault(name, at)
                self._gone.add(name)
        self._mute = self._mute.intersection(expected) if self._first_missed else set()
        silent = len(self._mute) + sum(name in expected for name in self._first_missed)
        half = (len(self.answering) + len(self._mute)) // 2
        was_crowded, self._crowded = self._crowded, silent > max(1, min(self._crowd, half))
        if self._crowded or was_crowded:  # the last to come back must not be taken for dead
            self._last_crowd = at

    def forget(self, names: Collection[str]) -> None:
        self.answering.difference_update(names)
        self._gone.difference_update(names)
        self._mute.difference_update(names)
        self._first_missed = {n: at for n, at in self._first_missed.items() if n not in names}

    def silences(self, last_call: float) -> dict[str, Silence]:
        """Each lasts until the last call that it missed, however long ago that was."""
        return {name: self._silence(name, last_call) for name in self._first_missed}

    def _silence(self, name: str, last_call: float) -> Silence:
        first = self._first_missed[name]
        since = max(first, self._last_crowd)
        return Silence(last_call - since, name in self._gone, self._crowded, since - first)
