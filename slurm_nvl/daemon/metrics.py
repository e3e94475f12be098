"""Figures for Prometheus: in a file for node_exporter, on a loopback port, or both."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from slurm_nvl.daemon import journal
from slurm_nvl.files.state import StateFile
from slurm_nvl.files.text import file_errors, refuse_special, write_bytes
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.views.fault_costs import Cost
from slurm_nvl.views.overview import USES, standbys, survey, swapping_jobs

FILE_NAME = "counts.json"

# Counted from zero, so that Prometheus sees the first of each as an increase.
_COUNTED = ("Drain", "EndSteps", "GiveBack", "Requeue", "SetFence", "Warn")
_ALWAYS = [f"{action} {outcome}" for action in _COUNTED for outcome in ("done", "failed")]
_OUTCOMES = ("done", "skipped", "failed")
_log = logging.getLogger(__name__)


@dataclass
class _Counts:
    steps: dict[str, int] = field(default_factory=dict)  # by "action outcome"


class Exporter:
    """Exports the metrics. The journal counts the steps, whichever process takes them.

    A daemon that exports metrics also counts its own in a file, which outlasts a lost journal.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._due = config, 0.0
        self._file = StateFile(Path(config.daemon.state_dir, FILE_NAME), _Counts, only_times=True)
        self._unsaved = Counter[str]()
        self._families: list[Metric] = []
        self.uncounted: str | None = None  # why the last text had NaN for the counts of steps
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> list[Metric]:
        return self._families

    def serve(self) -> None:
        if port := self._config.metrics.port:
            try:
                start_http_server(port, "127.0.0.1", self._registry)
            except OSError as error:
                _log.warning("no metrics on port %d (%s): set metrics.port", port, error.strerror)

    def count(self, action: str, outcome: str) -> None:
        self._unsaved[f"{action} {outcome}"] += 1

    def update(self, snapshot: Snapshot) -> None:
        """Save the counts after a pass, and refresh the metrics if due or if it took a step."""
        settings = self._config.metrics
        if self._unsaved:
            self._file.save(_Counts(dict(Counter(self._file.load().steps) + self._unsaved)))
            self._unsaved.clear()
        elif time.monotonic() < self._due:
            return
        self._due = time.monotonic() + settings.interval
        text = self.text(snapshot)
        if settings.file:
            refuse_special(Path(settings.file))
            write_bytes(Path(settings.file), text)

    def text(self, snapshot: Snapshot) -> bytes:
        counts: dict[str, float] = dict.fromkeys(_ALWAYS, 0)
        try:
            counts.update(self._counts())
            self.uncounted = None
        except FileError as error:  # 0 would say that no step was taken
            counts, self.uncounted = dict.fromkeys(_ALWAYS, math.nan), str(error)
        self._families = list(_families(snapshot, self._config, counts))
        return generate_latest(self._registry)

    def _counts(self) -> Counter[str]:
        folder, counts = self._file.path.parent, Counter[str]()
        with file_errors(folder, "read"):
            has_journal = journal.FILE_NAME in os.listdir(folder)
        if has_journal:
            for (kind, outcome), count in journal.count_steps(folder / journal.FILE_NAME).items():
                if outcome in _OUTCOMES:
                    counts[f"{kind} {outcome}"] = count
        with contextlib.suppress(OSError, ValueError, FileError):
            counts |= Counter(self._file.peek().steps)  # the greater of each
        return counts


def _families(snapshot: Snapshot, config: Config, counts: Mapping[str, float]) -> Iterator[Metric]:
    overview, reserved = survey(snapshot, config), snapshot.reservations
    waiting = sum(job.waits_for_nodes for job in snapshot.jobs.values())
    oldest = min((fence.since for fence in reserved.fences.values()), default=snapshot.now)
    for name, value, meaning in (
        ("free_slices", overview.free_slices, "Whole slices that are free."),
        ("fragmentation_ratio", overview.fragmentation, "Free nodes outside whole free slices."),
        ("waiting_jobs", waiting, "Jobs that wait for nodes."),
        ("unprotected_jobs", len(overview.unprotected), "Jobs that would not restart in place."),
        ("recovering_jobs", len(reserved.fences), "Jobs behind a recovery's fence."),
        ("moving_jobs", len(reserved.moves), "Jobs in a defragmentation."),
        ("swapping_jobs", len(swapping_jobs(snapshot)), "Jobs in a swap."),
        ("standby_nodes", sum(map(len, standbys(snapshot).values())), "Jobs' idle standbys."),
        ("oldest_recovery_seconds", snapshot.now - oldest, "The age of the oldest recovery."),
        ("closed_racks", len(reserved.closed), "Racks in which no new job starts."),
        ("paused", reserved.pause is not None, "1 during a pause, or while the breaker is open."),
        ("breaker_tripped", reserved.tripped, "1 while the breaker is open."),
        ("observe_only", config.daemon.observe_only, "1 if the daemon takes no step."),
        ("last_pass_timestamp_seconds", snapshot.now, "When these figures were read from Slurm."),
    ):
        yield GaugeMetricFamily(f"nvl_{name}", meaning, value)
    nodes = GaugeMetricFamily("nvl_nodes", "Nodes by rack and use.", labels=["rack", "use"])
    for rack in overview.racks:
        for use in USES:
            nodes.add_metric([rack.name, use], rack.count(use))
    spared = GaugeMetricFamily("nvl_rack_has_spare", "1 if it has a spare now.", labels=["rack"])
    for rack in overview.racks:
        spared.add_metric([rack.name], rack.name in overview.racks_with_a_spare)
    costs = Counter(each.cost for each in overview.fault_costs.values())
    jobs = GaugeMetricFamily(
        "nvl_jobs", "Running jobs by what a fault costs.", labels=["fault_cost"]
    )
    for cost in Cost:
        jobs.add_metric([cost.value], costs[cost])
    steps = CounterMetricFamily("nvl_steps", "The daemon's steps.", labels=["action", "outcome"])
    for key, count in sorted(counts.items()):
        steps.add_metric(key.partition(" ")[::2], count)
    yield from (nodes, spared, jobs, steps)
