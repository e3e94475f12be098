"""Each way in which a job fared worse with slurm-nvl than its twin did on stock Slurm."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from drills.job_logs import Run, overlaps
from drills.outages import CUT_CONTROLLER, Outage
from drills.twin_workload import Job

# Seconds by which the two sites differ by chance.
_EXIT_NOISE = 0.1  # one look at the queue
_START_NOISE = 3  # the scheduler's ticks
_PAUSE_NOISE = 2

_LONGEST_HOLD = 90  # seconds: a hold may last 75 beyond fault_grace
_RESUMES_WITHIN = 5  # seconds of a cut's end


class Kind(Enum):
    EXIT = "a fraction of a second at its exit"
    HOLD = "the hold at a failed job's end"
    UNREACHABLE = "the pause or restart of a job whose node nobody could reach"
    SPARES = "a wait for nodes that are spares"
    NOT_ALLOWED = "NOT ALLOWED"


class Finding(NamedTuple):
    kind: Kind
    job: str
    what: str
    seconds: float = 0  # more than on stock Slurm


@dataclass
class Fate:
    """What became of one job, or one task of an array, on one site."""

    runs: Sequence[Run] = ()
    state: str = "unknown"  # with its exit code
    restarts: int = 0  # by Slurm's count
    eligible: float = 0  # when it was submitted, or the job before it had ended
    left_at: float = math.inf  # when Slurm was last seen to end its RUNNING
    ended_at: float = math.inf  # when Slurm was first seen to have its final state
    for_spares: float = 0  # seconds for which it waited, and would have fitted but for the spares
    files: set[str] = field(default_factory=set)  # in its folder, but for its output
    output: str = ""
    cuts: Sequence[Outage] = ()  # all of the site's

    def unreachable(self, nodes: set[str], start: float, end: float) -> list[Outage]:
        return [c for c in self.cuts if c.kind != CUT_CONTROLLER and c.meets(nodes, start, end)]


def compare(job: Job, name: str, ours: Fate, stock: Fate) -> Iterator[Finding]:
    if ours.state != stock.state and ours.state != _planned(job):
        yield Finding(Kind.NOT_ALLOWED, name, f"ended {ours.state}, against {stock.state}")
    for overlap in overlaps({name: ours.runs}, [name]):
        yield Finding(Kind.NOT_ALLOWED, name, overlap)
    if files := ours.files - stock.files:
        yield Finding(Kind.NOT_ALLOWED, name, f"found {', '.join(sorted(files))} in its folder")
    if ours.runs and stock.runs:
        for measure in (_wait, _pauses, _restarts, _exit, _words):
            for kind, what, seconds in measure(job, ours, stock):
                yield Finding(kind, name, what, seconds)


def void(job: Job, stock: Fate) -> bool:
    """Whether the job did not run its course on stock Slurm, and so is no yardstick."""
    return not (stock.runs and stock.runs[-1].ended and stock.state == _planned(job))


def _planned(job: Job) -> str:
    return "FAILED 1:0" if job.kind == "failing" else "COMPLETED 0:0"


_Measured = Iterator[tuple[Kind, str, float]]


def _wait(job: Job, ours: Fate, stock: Fate) -> _Measured:
    mine, its = (fate.runs[0].began - fate.eligible for fate in (ours, stock))
    if mine - its > _START_NOISE:
        kind = Kind.SPARES if mine - its - ours.for_spares <= _START_NOISE else Kind.NOT_ALLOWED
        yield kind, f"waited {mine:.1f} s to start, against {its:.1f}", mine - its


def _pauses(job: Job, ours: Fate, stock: Fate) -> _Measured:
    def gaps(fate: Fate) -> list[tuple[str, float, float]]:
        tasks = (task for run in fate.runs for task in run.tasks)
        return [(task.node, *gap) for task in tasks for gap in task.gaps(_PAUSE_NOISE)]

    its = max((end - start for _, start, end in gaps(stock)), default=0)
    longest: dict[Kind, tuple[float, str]] = {}
    for node, start, end in gaps(ours):
        if end - start - its <= _PAUSE_NOISE:
            continue
        cuts = ours.unreachable({node}, start, end)
        within = [c for c in cuts if c.start - 1 < start and end < c.end + _RESUMES_WITHIN]
        kind = Kind.UNREACHABLE if within and job.restartable else Kind.NOT_ALLOWED
        why = f"in {_described(cuts[0])}" if cuts else f"on {node}, which could be reached"
        longest[kind] = max(longest.get(kind, (0, "")), (end - start, why))
    for kind, (seconds, why) in longest.items():
        yield kind, f"was paused for {seconds:.1f} s {why}", seconds - its


def _restarts(job: Job, ours: Fate, stock: Fate) -> _Measured:
    if max(ours.restarts, len(ours.runs) - 1) <= max(stock.restarts, len(stock.runs) - 1):
        return
    if ours.restarts >= len(ours.runs):
        yield Kind.NOT_ALLOWED, f"was requeued {ours.restarts} times, for {len(ours.runs)} runs", 0
    for old, new in pairwise(ours.runs):
        stopped = min((task.ticks[-1] for task in old.tasks), default=old.began)
        seconds = max((task.ticks[0] for task in new.tasks), default=new.began) - stopped
        cuts = ours.unreachable(old.nodes, old.began, new.began)
        finished = old.ended and job.kind != "failing"
        kind = Kind.UNREACHABLE if cuts and job.restartable and not finished else Kind.NOT_ALLOWED
        why = f"in {_described(cuts[0])}" if cuts else "though its nodes could be reached"
        again = "ran again once finished" if finished else "was restarted"
        yield kind, f"{again} {why}, and did not work for {seconds:.1f} s", seconds


def _exit(job: Job, ours: Fate, stock: Fate) -> _Measured:
    """In a cut a job stays COMPLETING until Slurm next tries the node, so that is left out."""
    in_a_cut = job.cut is not None and job.ends < job.cut.at + job.cut.seconds
    mine, its = (
        (fate.left_at if in_a_cut else fate.ended_at) - fate.runs[-1].last_sign
        for fate in (ours, stock)
    )
    if (more := mine - its) > _EXIT_NOISE:
        kind = Kind.EXIT if more < 1 else Kind.NOT_ALLOWED
        if job.kind == "failing" and 1 <= more < _LONGEST_HOLD:
            kind = Kind.HOLD
        yield kind, f"took {mine:.2f} s from its last line to its end, against {its:.2f}", more


def _words(job: Job, ours: Fate, stock: Fate) -> _Measured:
    """The owner of a job that was restarted is rightly told so."""
    said = [line for line in ours.output.splitlines() if "nvl" in line]
    if said and len(ours.runs) == 1:
        yield Kind.NOT_ALLOWED, f"has {said[0]!r} in its output", 0


def _described(cut: Outage) -> str:
    return f"a {cut.kind} of {cut.end - cut.in_place:.0f} s"
