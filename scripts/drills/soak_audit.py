"""The soak's audit of what became of its jobs, from their own logs and Slurm's records."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from drills import job_logs
from drills.job_logs import FOLDER, Logs, Run
from drills.outages import CUTS, NODE_CUTS, Outage
from drills.soak_jobs import Submitted
from harness.cluster import Cluster, JobView, by_rack, names

UNSAVED = 6  # seconds: a controller that crashes may forget so much
_LAUNCH = 5  # seconds for which a run needs the controller and all of its nodes
_SILENCE = 20  # seconds: a shorter cut is no reason to restart a job that is at work
_HOLD = 90  # seconds from a job's failure to the verdict on its nodes, at most
_CUT_OFF = re.compile(r"Unable to (?:confirm allocation|create step) for job \d+: (?!Job|Inv)")


def lost_in_a_crash(at: float, crashes: Sequence[float]) -> bool:
    """Whether a controller that crashed at one of these times may have forgotten that moment."""
    return any(crash - UNSAVED < at < crash + 1 for crash in crashes)


class Row(NamedTuple):
    """One of sacct's. Its times are 0 where it has none."""

    state: str
    start: int
    end: int
    nodes: set[str]
    minutes: int  # the time limit


@dataclass
class Evidence:
    submitted: Mapping[str, Submitted]
    logs: Logs
    views: Mapping[str, JobView]
    rows: Mapping[str, Sequence[Row]]
    outages: Sequence[Outage] = ()  # faults and cuts
    crashes: Sequence[float] = ()  # of the controller
    preempted: Counter[str] = field(default_factory=Counter)
    outputs: Mapping[str, str] = field(default_factory=dict)
    unsent: int = 0  # records that the controller still has for slurmdbd
    # When the controller started, on a release that can then lose the row of an array's task.
    row_losing_starts: Sequence[float] = ()
    # What is Slurm's own doing, and so is counted where it would otherwise be a problem.
    excused: Counter[str] = field(default_factory=Counter)

    def forgotten(self, at: float) -> bool:
        return lost_in_a_crash(at, self.crashes)

    def launch_was_cut(self, run: Run) -> bool:
        return self._was_cut(run.nodes, run.began)

    def launch_was_upset(self, job: str, since: float, at: float) -> bool:
        """Whether Slurm forgot a run in between, or one began `at` that its log may show late."""
        runs = (run for run in self.logs.get(job, ()) if since < run.began < at)
        if any(self.forgotten(run.began) for run in runs):
            return True
        rows = (row for row in self.rows.get(job, ()) if abs(row.start - at) < _LAUNCH)
        return any(self.forgotten(row.start) or self._was_cut(row.nodes, row.start) for row in rows)

    def _was_cut(self, nodes: set[str], at: float) -> bool:
        cuts = (outage for outage in self.outages if outage.kind in CUTS)
        return any(cut.meets(nodes, at - _LAUNCH, at + _LAUNCH) for cut in cuts)


def unsent_records(lab: Cluster) -> int:
    (size,) = re.findall(r"DBD Agent queue size: *(\d+)", lab.run("sdiag", root=True))
    return int(size)


def parse_rows(listed: str) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {}
    for line in listed.splitlines():
        job, state, nodes, *numbers = line.split("|")
        start, end, minutes = (int(text) if text.isdigit() else 0 for text in numbers)
        placed = set() if nodes.startswith("None") else names(nodes)
        rows.setdefault(job, []).append(Row(state.split()[0], start, end, placed, minutes))
    return rows


def gather(
    lab: Cluster,
    submitted: Mapping[str, Submitted],
    outages: Sequence[Outage],
    crashes: Sequence[float],
) -> Evidence:
    sacct = ("env", "SLURM_TIME_FORMAT=%s", "sacct", "-aXDPn", "--starttime=now-1days")
    listed = lab.run(*sacct, "--format=JobID,State,NodeList,Start,End,TimelimitRaw", root=True)
    log = lab.read("/var/log/slurm/slurmctld.log")
    starts = re.findall(r"^\[(\S+)] Running as primary", log, re.M)
    return Evidence(
        submitted,
        {job: job_logs.read(lab, job) for job in submitted},
        lab.jobs(),
        parse_rows(listed),
        outages,
        crashes,
        Counter(re.findall(r"preempted JobId=([0-9_]+)", log)),
        {job: lab.read(f"{FOLDER}/slurm-{job}.out") for job in submitted},
        unsent_records(lab),
        [datetime.fromisoformat(at).timestamp() for at in starts if lab.version < "25"],
    )


def audit(evidence: Evidence) -> Iterator[str]:
    if evidence.unsent:
        yield f"accounting has stopped, with {evidence.unsent} records unsent"
    for group in sorted({each.group for each in evidence.submitted.values()}):
        jobs = [job for job, each in evidence.submitted.items() if each.group == group]
        yield from job_logs.overlaps(evidence.logs, jobs)
    for job in evidence.submitted:
        for check in (_end, _order, _segments, _finished_once, _restarts, _limit, _accounting):
            yield from (f"job {job} {problem}" for problem in check(job, evidence))


def _end(job: str, evidence: Evidence) -> Iterator[str]:
    view, runs = evidence.views.get(job), evidence.logs[job]
    submitted = evidence.submitted[job]
    if view and view.state == submitted.planned_state and runs and runs[-1].ended:
        return
    if view and re.search("held|hold", view.state + view.reason, re.I):
        yield f"was left held: {view}"
    elif _failed_in_a_cut(job, evidence):
        evidence.excused["jobs whose launch a cut broke"] += 1
    elif not (view and view.state == "CANCELLED" and _failed_in_a_cut(submitted.after, evidence)):
        yield f"was lost or stranded: {view}, ending with {evidence.outputs.get(job, '')[-400:]!r}"


def _failed_in_a_cut(job: str, evidence: Evidence) -> bool:
    """Whether its srun gave up launching across a cut, as it does on stock Slurm."""
    view, runs = evidence.views.get(job), evidence.logs.get(job)
    failed = view is not None and view.state == "FAILED"
    return bool(failed and runs and not runs[-1].ended and evidence.launch_was_cut(runs[-1]))


def _order(job: str, evidence: Evidence) -> Iterator[str]:
    after, runs = evidence.submitted[job].after, evidence.logs[job]
    if after and runs:
        earlier = evidence.logs[after]
        if not earlier or earlier[-1].last_sign > runs[0].began:
            yield f"began before job {after} ended"


def _segments(job: str, evidence: Evidence) -> Iterator[str]:
    for run in evidence.logs[job]:
        if any(count % evidence.submitted[job].segment for count in by_rack(run.nodes).values()):
            yield f"had a segment across racks: {sorted(run.nodes)}"


def _finished_once(job: str, evidence: Evidence) -> Iterator[str]:
    """Slurm cannot know of a run or an end that its controller forgot, or a lost node kept."""
    if evidence.submitted[job].planned_state != "COMPLETED":
        return
    lost = [each for each in evidence.outages if each.kind in (*NODE_CUTS, "crash", "set down")]
    for run in evidence.logs[job][:-1]:
        if not run.ended:
            continue
        unheard = any(each.meets({min(run.nodes)}, run.ended, run.ended + 1) for each in lost)
        if unheard or evidence.forgotten(run.ended) or evidence.forgotten(run.began):
            evidence.excused["ends that Slurm never learned"] += 1
        else:
            yield f"ran again after it had finished at {run.ended:.1f}"


def _restarts(job: str, evidence: Evidence) -> Iterator[str]:
    submitted, unexplained = evidence.submitted[job], []
    asked = list(submitted.asked)
    for run, then in pairwise(evidence.logs[job]):
        if _had_a_fault(run, then.began, evidence):
            continue
        if asked and asked[0] < then.began:
            asked.pop(0)
            evidence.excused["restarts for the owner"] += 1
        else:
            unexplained.append(f"{then.began:.1f}")
    # A controller's restart is a fault of the run whose srun it cut off.
    cut_off = len(_CUT_OFF.findall(evidence.outputs.get(job, "")))
    if len(unexplained) > evidence.preempted[job] + cut_off and submitted.kind != "borrower":
        yield f"was run again with no fault, at {' or '.join(unexplained)}"


def _had_a_fault(run: Run, again: float, evidence: Evidence) -> bool:
    if evidence.forgotten(run.began) or evidence.launch_was_cut(run):
        return True
    if run.ended and evidence.forgotten(run.ended):
        return True
    for outage in evidence.outages:
        if not outage.meets(run.nodes, run.began, again):
            continue
        long = outage.end - outage.start > _SILENCE
        failed_in_it = run.ended and outage.meets(run.nodes, run.ended, run.ended + _HOLD)
        if outage.kind not in CUTS or (outage.kind in NODE_CUTS and (long or failed_in_it)):
            return True
    return False


def _limit(job: str, evidence: Evidence) -> Iterator[str]:
    asked = evidence.submitted[job].minutes
    seen = [round(run.limit / 60) for run in evidence.logs[job]]
    recorded = [row.minutes for row in evidence.rows.get(job, ())]
    if any(new > old for old, new in pairwise([asked, *seen])) or max([0, *recorded]) > asked:
        yield f"had a time limit that grew: {asked} minutes, then {seen}; sacct has {recorded}"


def _accounting(job: str, evidence: Evidence) -> Iterator[str]:
    view, rows = evidence.views.get(job), evidence.rows.get(job, ())
    last = max(rows, key=lambda row: (row.end, row.start), default=None)
    if view and (not last or last.state != view.state):
        yield f"is {view.state}, but sacct has {[row.state for row in rows]}"
    for row in (row for row in rows if row.start and not row.end):
        if evidence.forgotten(row.start):
            evidence.excused["open rows of runs that the controller forgot"] += 1
        else:
            yield f"has rows in sacct that never end: {row}"
    runs = evidence.logs[job]
    for run, again in zip(runs, [*(each.began for each in runs[1:]), 0], strict=False):
        around = (row for row in rows if row.start <= run.began < (row.end or run.began) + _LAUNCH)
        if any(row.nodes == run.nodes for row in around):
            continue
        if evidence.forgotten(run.began) or evidence.forgotten(run.last_sign):
            evidence.excused["runs that the controller forgot"] += 1
        elif "_" in job and any(run.began < at < again for at in evidence.row_losing_starts):
            evidence.excused["rows of arrays' tasks that a starting controller lost"] += 1
        else:
            yield f"has no row in sacct for its run at {run.began:.1f}"
