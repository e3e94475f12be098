"""A node's side of the roll call (model/roll_call.py): whether it is cut off, and what it answers.

The node's lease is renewed by the daemon, by any rack-mate that the daemon hears, or by half of the
rack. In each case the daemon cannot find a majority of the rack that has lost the node.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from slurm_nvl.model.protocol import Call, Ping, Pong, Present
from slurm_nvl.model.roll_call import DAEMON_GONE, LEASE, STOPS_WITHIN

_ASKS_AFTER = 2.25  # seconds since its lease began. The daemon renews it when it is 2 s old
_ASKS_FOR = 0.5  # seconds at least, as a watcher that was delayed has given no one time to answer
_GREETS_EVERY = 2  # seconds, until half of the rack has answered
_CONFIRMED_FOR = 10  # seconds
_NEVER = -1e9


class Contact:
    """A node's lease, and what it knows of its rack. Times are by its monotonic clock."""

    def __init__(self, node: str, can_stop: Callable[[Collection[str]], bool]) -> None:
        """`can_stop` says whether all of the node's jobs would be restarted, given those ids."""
        self.node, self._can_stop = node, can_stop
        self.mates: Collection[str] = ()
        self.heard_at = _NEVER  # by the daemon
        self._renewed_at = _NEVER
        self._asking_since = math.inf
        self._call = Call("", _NEVER, None)
        self._pongs: dict[str, tuple[float, float]] = {}  # each one's stamp and unheard_for
        self._pinged_at: dict[str, float] = {}  # by each node that has asked this one
        self._reached_at: dict[str, float] = {}
        self._dismissed_at: dict[str, float] = {}  # when Slurm last confirmed that
        # Behind a firewall between nodes, each restart of the daemon would stop every job.
        self.has_met_its_rack = False
        self._greeted_at = _NEVER

    def answer_call(self, call: Call, now: float) -> Present:
        self._call = call
        if self.heard_at < call.stamp <= now:  # a later one is from before a reboot
            self.heard_at = call.stamp
            self._renew(call.stamp, now)
        reached = (name for name, at in self._reached_at.items() if now < at + STOPS_WITHIN)
        return Present(call.token, self.node, now, self._will_stop(), tuple(reached))

    def answer_ping(self, ping: Ping, now: float) -> Pong | None:
        if ping.node not in self.mates:
            return None
        self._pinged_at[ping.node] = now
        is_confirmed = now < self._dismissed_at.get(ping.node, _NEVER) + _CONFIRMED_FOR
        if is_confirmed and ping.node in self._dismissed(now):
            return None
        if ping.stamp is not None:
            self.has_reached(ping.node, now)
        return Pong(self.node, ping.stamp, now - self.heard_at)

    def take_pong(self, pong: Pong, now: float) -> None:
        if pong.node not in self.mates:
            return
        if pong.stamp is None:
            self._asking_since = math.inf  # so the next Ping has a stamp
            return
        if not pong.stamp <= now:
            return
        self._pongs[pong.node] = pong.stamp, pong.unheard_for
        recent = [each for each in self._pongs.values() if now < each[0] + _ASKS_AFTER]
        if pong.unheard_for < LEASE:
            self._renew(pong.stamp, now)
        if self._are_half_of_the_rack(len(recent)):
            self.has_met_its_rack = True
            self._renew(min(stamp for stamp, _ in recent), now)
        abandoned = sum(unheard_for > DAEMON_GONE for _, unheard_for in recent)
        if self._are_half_of_the_rack(abandoned) and now > self.heard_at + DAEMON_GONE:
            self._call = Call("", _NEVER, None)

    def has_reached(self, mate: str, now: float) -> None:
        self._reached_at[mate] = now

    def mates_to_knock(self, now: float) -> list[str]:
        """Return the missed rack-mates that send no Ping, as they may only lack a watcher."""
        missed = self._call.missed if now < self.heard_at + LEASE else ()
        quiet = (name for name in missed if now > self._pinged_at.get(name, _NEVER) + LEASE)
        return [name for name in quiet if name in self.mates]

    def dismissals_to_confirm(self, now: float) -> list[str]:
        """Return the rack-mates to ask Slurm about, as any user could have sent the Call."""
        asking = (m for m in self._dismissed(now) if now < self._pinged_at.get(m, _NEVER) + LEASE)
        return [m for m in asking if now > self._dismissed_at.get(m, _NEVER) + _CONFIRMED_FOR / 2]

    def confirm_dismissal(self, mate: str, now: float) -> None:
        self._dismissed_at[mate] = now

    def ping(self, now: float) -> Ping | None:
        """Return what to send to each rack-mate, to meet them or as the lease is running low."""
        if not self.has_met_its_rack:
            if not self._call.token or now < self._greeted_at + _GREETS_EVERY:
                return None
            self._greeted_at = now
            return Ping(self.node, now)
        if now < self._renewed_at + _ASKS_AFTER or self._call.restartable is None:
            self._asking_since = math.inf
            return None
        self._asking_since = min(self._asking_since, now)
        return Ping(self.node, None if self._has_lapsed(now) else now)

    def has_lease(self, now: float) -> bool:
        return now < self._renewed_at + LEASE

    def must_stop(self, now: float) -> bool:
        return self._has_lapsed(now) and self._will_stop()

    def _dismissed(self, now: float) -> Collection[str]:
        return self._call.dismissed if now < self.heard_at + LEASE else ()

    def _has_lapsed(self, now: float) -> bool:
        return now >= self._asking_since + _ASKS_FOR and not self.has_lease(now)

    def _will_stop(self) -> bool:
        jobs = self._call.restartable
        return jobs is not None and self.has_met_its_rack and self._can_stop(jobs)

    def _renew(self, stamp: float, now: float) -> None:
        self._renewed_at = max(self._renewed_at, stamp)
        if now < self._renewed_at + _ASKS_AFTER:
            self._asking_since = math.inf

    def _are_half_of_the_rack(self, mates: int) -> bool:
        """Whether this node and `mates` others are at least half of the rack."""
        return 2 * (mates + 1) >= len(self.mates) + 1
