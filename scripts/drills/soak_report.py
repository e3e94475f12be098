"""The soak's audit of `slurm-nvl report`, against its faults, its jobs' own logs and sacct."""

from __future__ import annotations

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from drills.job_logs import Logs
from drills.outages import Outage
from drills.soak_audit import Evidence
from drills.soak_faults import KILL_FAILED, SLURMD_TIMEOUT
from harness.cluster import Cluster

Record = dict[str, Any]

_CAUSES = {
    "crash": "responding",
    "set down": "soak",
    "GPU vanishes": "GPU",
    "rack": "Xid 149",
    KILL_FAILED: KILL_FAILED,
}
_SLACK = 1  # seconds: Slurm's times are whole
_LAUNCH = 2  # seconds from a run's start to its first line, at most


def audit_report(
    lab: Cluster, outages: Sequence[Outage], evidence: Evidence
) -> tuple[list[str], str]:
    """Return what is wrong with it, and a line of figures. A cut is no fault, so none is given."""
    report = json.loads(lab.run("slurm-nvl", "report", "--json", root=True))
    problems = [*_faults(report["faults"], outages), *_job_times(report["jobs"], evidence)]
    logged = [
        each
        for each in report["incidents"]
        if not evidence.launch_was_upset(
            each["job"], each["began"], each["began"] + (each["seconds"] or 0)
        )
    ]
    errors = sorted(_errors(logged, outages, evidence.logs), reverse=True)
    mean = statistics.fmean([seconds for seconds, _ in errors] or [0])
    if mean > 1 or not errors:
        problems.append(f"the report's seconds are off by {mean:.2f} s for {len(errors)} incidents")
    return problems, (
        f"the report has {len(report['faults'])} faults and {len(report['incidents'])} incidents; "
        f"{len(report['jobs'])} jobs' times were added up; {len(errors)} incidents are timed to "
        f"{mean:.2f} s on average, the worst being {', '.join(what for _, what in errors[:5])}"
    )


def _earliest(outage: Outage) -> float:
    """That the report may give for it. It estimates the time of a crash that only Slurm saw."""
    return outage.start - (SLURMD_TIMEOUT / 2 if outage.kind == "crash" else _SLACK)


def _is_of(fault: Record, outage: Outage) -> bool:
    """A node that is out already has no second fault, when its rack fails."""
    whole_rack = len(fault["nodes"]) > 1
    same_place = outage.nodes.issuperset(fault["nodes"]) and whole_rack == (len(outage.nodes) > 1)
    return same_place and _earliest(outage) <= fault["at"] <= outage.end


def _faults(faults: list[Record], outages: Sequence[Outage]) -> Iterator[str]:
    # The first that fits, as a crash's estimated time can reach back to the node's last outage.
    fits = [next((each for each in outages if _is_of(fault, each)), None) for fault in faults]
    for outage in outages:
        causes = [fault["cause"] for fault, of in zip(faults, fits, strict=True) if of is outage]
        if outage.harmless and not causes:
            continue
        if len(causes) != 1 or not re.search(_CAUSES.get(outage.kind, "Xid 79"), causes[0]):
            yield f"the report has {causes} for {outage}"
    for fault, of in zip(faults, fits, strict=True):
        if of is None:
            yield f"the report has a fault that was not injected: {fault}"


def _errors(
    incidents: list[Record], outages: Sequence[Outage], logs: Logs
) -> Iterator[tuple[float, str]]:
    """The soak's own figure is from the fault, or the run's start, to the next run's first line.

    For a swap, it is to the next step's first task.
    """
    runs = {job: [(run.began, run.nodes) for run in logs[job]] for job in logs}
    steps = {job: [step for run in logs[job] for step in run.steps()] for job in logs}
    for incident in incidents:
        job, began = incident["job"], incident["began"]
        starts = {"restarted": runs, "swapped": steps}.get(incident["outcome"], {}).get(job, [])
        own = (each for each in outages if each.nodes.intersection(incident["nodes"]))
        faults = [each for each in own if _earliest(each) <= began <= each.end]
        # A run that was being launched as its node failed writes its first line after the fault.
        later = (
            at
            for at, nodes in starts
            if at > began and not (at < began + _LAUNCH and all(f.nodes <= nodes for f in faults))
        )
        again = next(later, None)
        # A node that an owner names may happen to crash soon after.
        if again is None or not faults or incident["cause"] == "owner":
            continue
        run_began = max((at for at, _ in runs[job] if at < again), default=0)
        # An incident also names the nodes that the job had left before, or that stood by.
        worked_on = next((nodes for at, nodes in steps[job][::-1] if at < again), set[str]())
        faults = [each for each in faults if each.nodes & worked_on] or faults
        first = max(run_began, min(each.in_place for each in faults))
        start, end = began - first, began + incident["seconds"] - again
        what = f"job {job}, {incident['outcome']} for {incident['cause']}"
        yield abs(end - start), f"{what} ({start:+.1f} s to {end:+.1f} s)"


def _job_times(jobs: list[Record], evidence: Evidence) -> Iterator[str]:
    elapsed = Counter[str]()
    for job, rows in evidence.rows.items():
        runs = sorted((row for row in rows if row.start), key=lambda row: row.start)
        # A row that a crashed controller left open may lie inside another, which has its seconds.
        runs = [r for r in runs if r.end or not any(o.start < r.start < o.end for o in runs)]
        for run, then in zip(runs, [*runs[1:], *runs[-1:]], strict=True):
            elapsed[job] += (run.end or then.start) - run.start
    reported = {job["job"]: job for job in jobs}
    for name, seconds_run in (+elapsed).items():
        job_time = reported.get(name, {"productive": 0, "lost": 0})
        parts = job_time["productive"], job_time["lost"]
        if min(parts) < -1e-6 or abs(sum(parts) - seconds_run) > 0.01:
            yield f"the report has {job_time} for job {name}, which ran for {seconds_run} s"
