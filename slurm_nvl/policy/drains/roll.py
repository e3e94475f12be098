"""The daemon's side of the roll call (model/roll_call.py): who is silent, and what is proven."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from slurm_nvl.model.protocol import Call, Present
from slurm_nvl.model.reports import out_for_silence
from slurm_nvl.model.roll_call import INTERVAL, LEASE, RACK_LOST, STOPS_WITHIN
from slurm_nvl.model.settings import Config
from slurm_nvl.model.silence import Silence
from slurm_nvl.model.snapshot import Node, Snapshot
from slurm_nvl.policy.drains.restartable import would_restart

_KEPT = 60  # seconds for which a silent node that is out of service stays on the roll
_NEVER = -1e9


class Standing(NamedTuple):
    """What Slurm shows of a node, as far as the roll call cares."""

    rack: tuple[str, ...]
    restartable: tuple[str, ...] | None = ()  # as in a Call
    expected: bool = True  # its silence would be news. One that is out may have been switched off
    in_use: bool = False
    out: bool = False  # as in a Call
    dismissed: bool = False  # Slurm has ended all of its jobs, whether it knows that or not


def standings(snapshot: Snapshot, config: Config) -> dict[str, Standing]:
    """Return the standing of each node that is to be called."""
    found, paused = {}, snapshot.reservations.pause is not None
    for rack in snapshot.racks:
        for node in map(snapshot.nodes.__getitem__, rack.nodes):
            if node.asleep or not config.manages(node.partitions):
                continue
            jobs, down = snapshot.occupants.get(node.name, ()), "down" in node.states
            acts = not paused and would_restart(node, snapshot, config)
            found[node.name] = Standing(
                rack.nodes,
                tuple(job.id for job in jobs) if acts else None,
                _is_expected(node),
                node.busy or node.completing,
                down or out_for_silence(node),
                node.has_lost_its_jobs and (down or not jobs),
            )
    return found


def _is_expected(node: Node) -> bool:
    rebooting = "reboot_issued" in node.states
    return not (node.failed or rebooting) and (node.in_service or node.busy)


@dataclass
class _Entry:
    """A node whose watcher has answered. Times are those of the daemon's monotonic clock."""

    stamp: float
    called_at: float  # the last call that it answered
    heard_at: float
    reached_at: float  # by the daemon or a rack-mate
    will_stop: bool  # it has said so, and no later call can have released it


class _RackNews(NamedTuple):
    heard: set[str]  # within RACK_LOST
    missed: tuple[str, ...]
    dismissed: tuple[str, ...]


class Roll:
    """Who answers. In each round use `calls`, `take_answer` for each, `missed` and `silences`."""

    def __init__(self, crowd: int) -> None:
        """More than `crowd` nodes that nobody reaches are a fault of the network."""
        self._crowd = max(1, crowd)
        self._entries: dict[str, _Entry] = {}
        self._standings: Mapping[str, Standing] = {}
        self._rounds: dict[str, float] = {}  # the times of the last two, by their tokens
        self._at = _NEVER
        self._missed: set[str] = set()  # in the last round
        self._crowded, self._last_crowd = False, -math.inf

    @property
    def answering(self) -> set[str]:
        """The nodes that have answered, and so can be missed."""
        return set(self._entries)

    def calls(self, standing: Mapping[str, Standing], token: str, at: float) -> dict[str, Call]:
        """Begin a round, and return the call for each node."""
        self._rounds = {key: time for key, time in self._rounds.items() if time == self._at}
        self._rounds[token], self._at, self._standings = at, at, standing
        self.forget([name for name in self._entries if self._is_off_the_roll(name)])
        racks: dict[str, _RackNews] = {}
        calls = {}
        for name, node in standing.items():
            if node.rack[0] not in racks:
                racks[node.rack[0]] = self._news_of(node.rack)
            heard, missed, dismissed = racks[node.rack[0]]
            has_witnesses = _are_most_of(node.rack, len(heard) - (name in heard))
            jobs, entry = node.restartable if has_witnesses else None, self._entries.get(name)
            if entry and jobs is None:
                entry.will_stop = False
            stamp = entry.stamp if entry else _NEVER
            calls[name] = Call(token, stamp, jobs, node.out, missed, dismissed)
        return calls

    def take_answer(self, answer: Present, now: float) -> bool:
        """Take an answer to this round or the last. Return whether it was to this one."""
        called_at, old = self._rounds.get(answer.token), self._entries.get(answer.node)
        if called_at is None or answer.node not in self._standings:
            return False
        if old and old.called_at >= called_at:
            return False
        # This round's call may have released a node whose late answer still makes the promise.
        current = called_at == self._at
        will_stop = answer.will_stop and (current or bool(old and old.will_stop))
        self._entries[answer.node] = _Entry(answer.stamp, called_at, now, now, will_stop)
        for mate in filter(None, map(self._entries.get, answer.reached)):
            mate.reached_at = now
        return current

    def missed(self) -> list[str]:
        """Return the nodes that have not answered in this round, the most lately heard first."""
        absent = [name for name, entry in self._entries.items() if entry.heard_at < self._at]
        return sorted(absent, key=lambda name: -self._entries[name].heard_at)

    def forget(self, names: Iterable[str]) -> None:
        """Leave these nodes to Slurm until their watchers answer again."""
        for name in names:
            self._entries.pop(name, None)

    def silences(self) -> dict[str, Silence]:
        """End the round, and return what is known of each node that has missed it."""
        self._missed = set(self.missed())
        unreached = [name for name in self._missed if self._entries[name].reached_at < self._at]
        count = sum(self._standings[name].expected for name in unreached)
        was_crowded, self._crowded = self._crowded, count > self._crowd
        if self._crowded or was_crowded:  # the last to come back must not be taken for dead
            self._last_crowd = self._at
        return {name: self._silence(name) for name in self._missed}

    def _silence(self, name: str) -> Silence:
        entry = self._entries[name]
        began = min(entry.reached_at + INTERVAL / 2, self._at)
        since = max(began, self._last_crowd)
        stopped = entry.will_stop and self._lease_has_run_out(name)
        may_work = entry.will_stop and not stopped
        return Silence(self._at - since, stopped, self._crowded, since - began, may_work)

    def _lease_has_run_out(self, name: str) -> bool:
        """Whether most of the rack has lost the node, and no other can have renewed its lease."""
        rack, due = self._standings[name].rack, self._entries[name].reached_at + STOPS_WITHIN
        mates = [entry for mate in rack if mate != name and (entry := self._entries.get(mate))]
        others = [mate for mate in mates if mate.called_at < due]
        if any(self._at < mate.heard_at + LEASE + STOPS_WITHIN for mate in others):
            return False
        return _are_most_of(rack, len(mates) - len(others))

    def _news_of(self, rack: tuple[str, ...]) -> _RackNews:
        listed = [name for name in rack if name in self._entries]
        heard = {name for name in listed if self._at < self._entries[name].heard_at + RACK_LOST}
        missed = tuple(name for name in listed if name in self._missed)
        dismissed = tuple(name for name in missed if self._standings[name].dismissed)
        return _RackNews(heard, missed, dismissed)

    def _is_off_the_roll(self, name: str) -> bool:
        node = self._standings.get(name)
        long_gone = self._at > self._entries[name].reached_at + _KEPT
        return node is None or (long_gone and not (node.expected or node.in_use))


def _are_most_of(rack: Collection[str], count: int) -> bool:
    return 2 * count > len(rack)
