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

    def take_addresses(self, addresses: Mapping[str, Address]) -> None:
        """Nodes that share a machine, as in a lab, have no kernel of their own to refuse a call."""
        hosts = Counter(address.host for address in addresses.values())
        self._shared = {name for name, address in addresses.items() if hosts[address.host] > 1}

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
            if answer is Answer.ALIVE or (answer is Answer.REFUSED and name not in self._shared):
                self.forget([name])
            elif answer is Answer.HUNG:
                self._first_missed.setdefault(name, at)
                self._gone.discard(name)
            else:
                self._first_missed.setdefault(name, at)
                self._gone.add(name)
        silent = sum(name in expected for name in self._first_missed)
        was_crowded = self._crowded
        self._crowded = silent > max(1, min(self._crowd, len(self.answering) // 2))
        if self._crowded or was_crowded:  # the last to come back must not be taken for dead
            self._last_crowd = at

    def forget(self, names: Collection[str]) -> None:
        self.answering.difference_update(names)
        self._gone.difference_update(names)
        self._first_missed = {n: at for n, at in self._first_missed.items() if n not in names}

    def silences(self, last_call: float) -> dict[str, Silence]:
        """Each lasts until the last call that it missed, however long ago that was."""
        return {name: self._silence(name, last_call) for name in self._first_missed}

    def _silence(self, name: str, last_call: float) -> Silence:
        first = self._first_missed[name]
        since = max(first, self._last_crowd)
        return Silence(last_call - since, name in self._gone, self._crowded, since - first)
