"""The port on which the daemon is woken. Anyone may send to it, so it only says where to look."""

from __future__ import annotations

import contextlib
import logging
import select
import socket
from typing import Protocol

from slurm_nvl.model.clock import Clock

_MOST_DISCARDED = 10_000  # at a time, so that a flood cannot keep the daemon here
_MOST_JOBS = 3
_log = logging.getLogger(__name__)


class WakeUps(Protocol):
    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether a wake-up has come since the last call."""

    def named_jobs(self) -> set[str]:
        """Return, and forget, the job ids that wake-ups have named. Only a few are kept."""


class NoWakeUps:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def wait(self, seconds: float) -> bool:
        if seconds:
            self._clock.sleep(seconds)
        return False

    def named_jobs(self) -> set[str]:
        return set()


class Port:
    def __init__(self, number: int, address: str = "") -> None:
        both = not address and socket.has_dualstack_ipv6()
        self._socket = socket.socket(socket.AF_INET6 if both else socket.AF_INET, socket.SOCK_DGRAM)
        try:
            if both:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.bind((address, number))
        except OSError:
            self._socket.close()
            raise
        self._socket.setblocking(False)
        self._jobs: set[str] = set()

    def wait(self, seconds: float) -> bool:
        if not select.select([self._socket], [], [], seconds)[0]:
            return False
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MOST_DISCARDED):
                word = self._socket.recv(10)
                if word.isdigit() and len(self._jobs) < _MOST_JOBS:
                    self._jobs.add(word.decode())
        return True

    def named_jobs(self) -> set[str]:
        jobs, self._jobs = self._jobs, set()
        return jobs


def listen(port: int, clock: Clock) -> WakeUps:
    """Open the wake-up port. If that fails the daemon still works, by polling."""
    if port:
        try:
            return Port(port)
        except OSError as error:
            _log.warning("no wake-ups on port %d (%s): set daemon.wake_port", port, error.strerror)
    return NoWakeUps(clock)
