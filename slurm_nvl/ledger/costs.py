"""Node-hours lost, by class, and each job's effective training time."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from slurm_nvl.ledger.past_incidents import UNDER_WAY, PastIncident, from_runs
from slurm_nvl.model.incident import RESTARTED, SWAPPED
from slurm_nvl.model.settings import Config
from slurm_nvl.model.spans import MID_SECOND
from slurm_nvl.slurm.accounting import Run

CLASSES = ("noticing", "stopping", "waiting", "starting_up", "work_redone", "holds", "idle_spares")
ESTIMATED = ("starting_up", "work_redone", "holds")
MOST_JOBS_LISTED = 10_000  # that have lost nothing to an incident

_FOLLOWED = ("REQUEUED", "RESIZING", "NODE_FAIL", "PREEMPTED")  # states that another run may follow


class Assumed(NamedTuple):
    """What the estimates assume of every job, in seconds."""

    checkpoint_interval: float
    restart_time: float


@dataclass
class JobTime:
    """A job's time in seconds. `elapsed` is sacct's, which `productive` and `lost` add up to."""

    job: str
    user: str
    nodes: int
    elapsed: float = 0
    lost_by_class: dict[str, float] = field(default_factory=dict)  # while it had its nodes
    between_runs: float = 0  # after its incidents

    @property
    def lost(self) -> float:
        return sum(self.lost_by_class.values())

    @property
    def productive(self) -> float:
        return self.elapsed - self.lost

    @property
    def effective(self) -> float:
        """Productive time, as a share of its time on nodes and between them."""
        whole = self.elapsed + self.between_runs
        return self.productive / whole if whole else 1


class Costs:
    """Adds up lost time. A run that began before the report's start counts whole, as in sacct."""

    def __init__(self, config: Config, assumed: Assumed, now: float) -> None:
        self._config, self._assumed, self._now = config, assumed, now
        self.node_seconds: dict[str, float] = defaultdict(float)  # lost, by class
        self.allocated = 0.0  # node-seconds
        self.job_count = 0
        self.jobs: list[JobTime] = []
        self.incidents: list[PastIncident] = []

    def add_without_accounting(self, incidents: Iterable[PastIncident]) -> None:
        for incident in incidents:
            self._add_incident(incident, None, None, JobTime(incident.job, "", incident.size))

    def add(self, runs: Iterable[Run], incidents: Sequence[PastIncident] | None) -> None:
        """Add the runs and their incidents, which are inferred from the runs if None."""
        by_job: dict[str, list[PastIncident]] = defaultdict(list)
        for incident in incidents or ():
            by_job[incident.job].append(incident)
        kept: dict[str, list[Run]] = defaultdict(list)
        manages = self._config.shape_of
        for run in runs:
            if not manages(run.partition):
                continue
            swapped = ",kept=" in run.admin_comment  # see model/swaps.py; parsing each is too slow
            may_be_followed = run.state in _FOLLOWED or swapped or not run.end
            if run.job in kept or run.job in by_job or may_be_followed:
                kept[run.job].append(run)
            else:
                self._add_plain(run)
        for job, own in kept.items():
            own.sort(key=lambda run: run.start)
            # A controller that died may have forgotten a resize, whose row lies inside the run's.
            own[:] = [r for r in own if r.end or not any(o.start < r.start < o.end for o in own)]
            # Or it may have forgotten a whole run, which then never ends in accounting.
            own[:-1] = [run._replace(end=run.end or then.start) for run, then in pairwise(own)]
            self._add_job(own, list(from_runs(own)) if incidents is None else by_job.pop(job, []))
        self.add_without_accounting(each for left in by_job.values() for each in left)
        self.incidents.sort(key=lambda incident: incident.began)

    def _length(self, run: Run) -> float:
        return max(0, (run.end or int(self._now)) - run.start)

    def _hold(self, run: Run) -> float:
        """Estimate the seconds for which a run that failed by itself waited for a verdict."""
        if run.state != "FAILED" or self._config.daemon.observe_only:
            return 0
        return min(self._config.recovery.fault_grace, self._length(run) / 2)

    def _add_plain(self, run: Run) -> None:
        length, hold = self._length(run), self._hold(run)
        self.job_count += 1
        self.allocated += length * run.size
        if hold:
            self.node_seconds["holds"] += hold * run.size
        if self.job_count <= MOST_JOBS_LISTED:
            lost = {"holds": hold} if hold else {}
            self.jobs.append(JobTime(run.job, run.user, run.size, length, lost))

    def _add_job(self, runs: list[Run], incidents: list[PastIncident]) -> None:
        time = JobTime(runs[0].job, runs[0].user, runs[0].size, sum(map(self._length, runs)))
        self.job_count += 1
        self.allocated += sum(self._length(run) * run.size for run in runs)
        self._charge(time, "holds", self._hold(runs[-1]))
        last_restart, runs = 0.0, _across_resizes(runs)
        # A standby may have failed before the fault that brought the work to it.
        for incident in sorted(incidents, key=lambda incident: incident.noticed):
            at = bisect.bisect(runs, incident.noticed, key=lambda run: run.start)
            if at and _is_the_restart(runs[at - 1], incident):
                at -= 1
            hit, after = runs[at - 1] if at else None, runs[at] if at < len(runs) else None
            hit, after = (None if run and run.start_erased else run for run in (hit, after))
            if incident.outcome == SWAPPED:  # the run goes on
                after = None
            if hit and hit.start < last_restart:  # a swap starts the work anew
                hit = hit._replace(start=int(last_restart))
            self._add_incident(incident, hit, after, time)
            last_restart = incident.ended or 0
        self.jobs.append(time)

    def _add_incident(
        self, incident: PastIncident, hit: Run | None, after: Run | None, time: JobTime
    ) -> None:
        if hit:
            incident.size = time.nodes
            incident.began = max(incident.began, hit.start)
        if after:
            # An inferred incident began at a whole second too.
            incident.ended = after.start + (MID_SECOND if incident.measured else 0)
            if incident.outcome in (UNDER_WAY, "unknown"):
                incident.outcome = RESTARTED
        self.incidents.append(incident)
        stopped = min(incident.stopped, incident.ended or incident.stopped)
        # A requeued run ends in accounting as it is told to, and not once its nodes are free.
        left_at = hit.end if hit and hit.end and incident.outcome != SWAPPED else stopped
        moments = (incident.began, incident.noticed, stopped, incident.ended or stopped)
        for name, start, end in zip(CLASSES, moments, moments[1:], strict=False):
            inside = max(0, min(end, left_at) - start)
            self._charge(time, name, inside)
            outside = max(0, end - start) - inside
            time.between_runs += outside
            self.node_seconds[name] += outside * time.nodes
        if incident.saved is not None:
            since = max(incident.saved, hit.start if hit else 0)
            self._charge(time, "work_redone", incident.began - since)
        elif incident.loses_work:
            worked = incident.began - hit.start if hit else self._assumed.checkpoint_interval
            self._charge(time, "work_redone", expected_loss(worked, self._assumed))
        if incident.ended is not None:
            next_run = self._length(after) if after else self._assumed.restart_time
            self._charge(time, "starting_up", min(self._assumed.restart_time, next_run))

    def _charge(self, time: JobTime, name: str, seconds: float) -> None:
        """Book lost seconds to a job and a class, but never more than the job had."""
        seconds = min(seconds, time.productive) if time.user else seconds
        if seconds > 0:
            time.lost_by_class[name] = time.lost_by_class.get(name, 0) + seconds
            self.node_seconds[name] += seconds * time.nodes


def _is_the_restart(run: Run, incident: PastIncident) -> bool:
    """Whether the run is the one in which the job restarted after the incident."""
    if incident.outcome != RESTARTED or incident.ended is None:
        return False
    outlasts_it = not run.end or run.end > incident.ended
    # A start is cut down to a whole second, so a quick restart can seem to precede the notice.
    return outlasts_it and incident.noticed <= run.start + 1


def _across_resizes(runs: list[Run]) -> list[Run]:
    """Join the rows that accounting starts when a job loses a node, as its script runs on."""
    joined: list[Run] = []
    for run in runs:
        resized = joined and joined[-1].state == "RESIZING"
        joined.append(run._replace(start=joined.pop().start) if resized else run)
    return joined


def expected_loss(worked: float, assumed: Assumed) -> float:
    """Return the seconds of work lost: all before the first checkpoint, else half an interval."""
    interval = assumed.checkpoint_interval
    return max(0, worked) if worked < interval else interval / 2
