"""Between the passes on a calm cluster: noticing a fault without reading the jobs.

A glance reads the nodes, and after a wake-up the reservations and any job that it names. Only what
it finds in Slurm, or the roll call, brings a pass forward, so a wake-up needs no trust.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping

from slurm_nvl.daemon.wakeups import WakeUps
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.reports import clean_checks, without_report
from slurm_nvl.model.settings import DaemonSettings
from slurm_nvl.model.snapshot import Node, Reservations, Snapshot
from slurm_nvl.slurm.backend import Backend

_FIRST_GAP = 0.1  # seconds for which wake-ups wait after one that was for nothing


class Lookout:
    def __init__(
        self,
        settings: DaemonSettings,
        slurm: Backend,
        wake_ups: WakeUps,
        clock: Clock,
        silent: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self._silent = silent
        self._settings, self._slurm, self._wake_ups, self._clock = settings, slurm, wake_ups, clock
        self._gap = _FIRST_GAP
        self._deaf_until = 0.0

    def forget_wake_ups(self) -> None:
        """Discard pending wake-ups before a pass, which will see whatever they were about."""
        self._wake_ups.wait(0)
        self._wake_ups.named_jobs()

    def wait(self, seen: Snapshot, seconds: float, after_each_glance: Callable[[], object]) -> None:
        """Return after `seconds`, or as soon as Slurm shows trouble that `seen` lacks."""
        now, known = self._clock.monotonic, _troubles(seen.nodes)
        next_pass = now() + seconds
        while True:
            until = min(next_pass, now() + self._settings.glance_interval)
            woken = self._sleep(until)
            if not woken and until == next_pass:
                return
            if any(name not in seen.silences for name in self._silent()):
                return
            if any(self._has_new_request(job, seen) for job in self._wake_ups.named_jobs()):
                self._back_off()
                return
            nodes = self._slurm.nodes()
            if _troubles(nodes) != known:
                return
            if woken:
                if _ours(self._slurm.reservations()) != _ours(seen.reservations):
                    return
                self._back_off()
                if any(nodes[name].busy for name in known):
                    return  # a job on such a node may have ended, which no glance shows
            after_each_glance()

    def _has_new_request(self, job_id: str, seen: Snapshot) -> bool:
        with contextlib.suppress(SlurmError):
            job, known = self._slurm.job(job_id), seen.jobs.get(job_id)
            if job and job.request and job.request.cause:
                return not known or known.request != job.request
        return False

    def _sleep(self, until: float) -> bool:
        """Sleep until this time or a wake-up, and return whether it was a wake-up."""
        if (deaf := min(self._deaf_until, until) - self._clock.monotonic()) > 0:
            self._clock.sleep(deaf)
        left = until - self._clock.monotonic()
        return left > 0 and self._wake_ups.wait(left)

    def _back_off(self) -> None:
        """Ignore wake-ups for a growing time, so that a flood glances no faster than the poll."""
        now, longest = self._clock.monotonic(), self._settings.glance_interval
        flood = now < self._deaf_until + longest
        self._gap = min(2 * self._gap, longest) if flood else _FIRST_GAP
        self._deaf_until = now + self._gap


def _troubles(nodes: Mapping[str, Node]) -> dict[str, object]:
    """What is amiss with each node. Jobs that come and go change nothing here."""
    found: dict[str, object] = {}
    for name, node in nodes.items():
        # A drained node counts its clean checks in its comment, which can wait for the next pass.
        reports = node.comment != without_report(node.comment) and not clean_checks(node.comment)
        if reports or not (node.healthy and node.reliable):
            report = node.comment if reports else ""
            found[name] = node.in_service, node.failed, node.reliable, node.reason, report
    return found


def _ours(reserved: Reservations) -> object:
    return reserved.fences.keys(), reserved.moves.keys(), reserved.closed, reserved.pause
