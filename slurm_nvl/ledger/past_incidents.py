"""Past incidents: from the journal, or, for a user who may not read that, from a job's runs."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from slurm_nvl.daemon.journal import Step, StoredIncident
from slurm_nvl.daemon.records import Fault, Restore
from slurm_nvl.model.causes import Cause, traits_of
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.incident import RESTARTED, SWAPPED
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reasons import ReasonCode as Code
from slurm_nvl.slurm.accounting import Run

UNDER_WAY = "under-way"

_UNREPORTED = {cause.value for cause in Cause if not traits_of(cause).reported}
# The codes of the steps that blame something for a job's restart, each with its cause.
_KIND_BY_CODE = {
    code.value: cause.value
    for cause in Cause
    if traits_of(cause).reported
    for code in (traits_of(cause).code, traits_of(cause).code_with_nodes)
} | dict.fromkeys((Code.NODE_DOUBTFUL.value, Code.FENCE_REFUSED.value), Cause.NODE_FAULT.value)
_CLOSING = ("DropFence", "Tell")  # kinds of step
_LONGEST_NOTICE = 900  # seconds. A node's fault from before then is not what began an incident
_OVER_AFTER = 3600  # seconds after its last step, if none has closed it


@dataclass
class PastIncident:
    """One incident as the report lists it. Times are in seconds since the epoch."""

    id: str
    job: str
    kind: str  # the value of a Cause
    nodes: list[str]  # those to blame
    cause: str
    outcome: str
    began: float  # the first sign of it
    noticed: float
    stopped: float  # the old run was over, and its nodes free
    ended: float | None  # the job ran again
    size: int = 0  # the job's nodes
    measured: bool = True
    loses_work: bool = True  # it had no signal to checkpoint on
    racks: list[str] = field(default_factory=list)
    saved: float | None = None  # when the job had saved the kept files that it started again from

    @property
    def seconds(self) -> float | None:
        return None if self.ended is None else max(0, self.ended - self.began)


def from_journal(
    steps: Iterable[Step], stored: Mapping[str, StoredIncident], faults: Sequence[Fault], now: float
) -> list[PastIncident]:
    """Return the journal's incidents, less moves and failures that blamed no node."""
    grouped: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        if step.incident and not step.serves and step.outcome in ("done", "interrupted"):
            grouped[step.incident].append(step)
    by_node: dict[str, list[Fault]] = defaultdict(list)
    for fault in faults:  # which must be in order of time
        by_node[fault.node].append(fault)
    seen: dict[str, set[Fault]] = defaultdict(set)
    found = (
        _incident(own, _summary(own, stored), by_node, seen, now)
        for own in _joined(grouped, by_node)
    )
    return sorted(filter(None, found), key=lambda incident: incident.began)


def add_restores(incidents: Sequence[PastIncident], restores: Iterable[Restore]) -> None:
    """Give each restore's time of saving to the job's last incident before it."""
    by_job: dict[str, list[PastIncident]] = defaultdict(list)
    for incident in sorted(incidents, key=lambda incident: incident.noticed):
        by_job[incident.job].append(incident)
    for restore in restores:
        own = by_job.get(restore.job, [])
        for incident in own[: bisect.bisect(own, restore.at, key=lambda each: each.noticed)][-1:]:
            # A later run's restore follows a restart that is no incident, such as a move.
            is_its_own = restore.run <= (incident.ended or restore.run) + 1
            if is_its_own and incident.saved is None:
                incident.saved = restore.saved


def _joined(grouped: dict[str, list[Step]], faults: dict[str, list[Fault]]) -> list[list[Step]]:
    """Join the ids of one fault.

    It has two if its fence follows its requeue, a swap fails, or a controller forgets the restart.
    """
    joined: list[list[Step]] = []
    latest: dict[str, list[Step]] = {}
    for name, steps in grouped.items():
        job = name.rpartition("-")[0]
        earlier = latest.get(job)
        if earlier and (_continues(earlier, steps, faults) or _cuts_swap_short(earlier, steps)):
            latest[job] += steps
        else:
            joined.append(steps)
            latest[job] = steps
    return joined


def _continues(earlier: list[Step], later: list[Step], faults: dict[str, list[Fault]]) -> bool:
    kinds = {step.kind for step in earlier}
    # A second requeue for the same fault repeats one that a controller died with.
    asked_again = any(s.kind == "Requeue" and s.code != Code.NODE_FAILED.value for s in later)
    if asked_again:
        return False
    nodes = _blamed(later)
    if "DropFence" in kinds:
        lasting = {node for node in nodes if _stayed_faulty(faults.get(node, []), earlier, later)}
        return bool(nodes) and nodes <= lasting & _blamed(earlier)
    if "Requeue" not in kinds:
        return False
    if not nodes:  # a fence that was made anew may name none
        return any(map(_lets_the_job_in, later))
    times = (fault.at for node in nodes for fault in faults.get(node, ()))
    failed_again = any(earlier[-1].at < at <= later[-1].at for at in times)
    return nodes <= _blamed(earlier) and not failed_again


def _stayed_faulty(faults: list[Fault], earlier: list[Step], later: list[Step]) -> bool:
    """Whether one fault of a node lasted from the earlier steps until the later ones."""
    begun = (fault for fault in faults if fault.at <= earlier[-1].at)
    return any(fault.until is None or fault.until >= later[0].at for fault in begun)


def _cuts_swap_short(earlier: list[Step], later: list[Step]) -> bool:
    codes = {step.code for step in earlier}
    swapping = any(step.kind == "Mark" for step in earlier) and Code.SWAPPED.value not in codes
    if not swapping or _only_lost_a_standby(earlier) or _has_a_requeue(earlier):
        return False
    return _has_a_requeue(later) and not _blamed(later).isdisjoint(_blamed(earlier))


def _has_a_requeue(steps: list[Step]) -> bool:
    """Whether the steps show a requeue: ours, or one of Slurm's that we have fenced."""
    return any(step.kind in ("Requeue", "SetFence", "DropFence") for step in steps)


def _lets_the_job_in(step: Step) -> bool:
    """Whether it is the step that lets a recovering job into its fence."""
    return step.kind == "Assign" and step.code in _KIND_BY_CODE


def _blamed(steps: list[Step]) -> set[str]:
    """Return the nodes that the steps blame. A SetFence's are left out, as it lists sound ones."""
    on_job = _on_the_job(steps)
    blaming = (step for step in on_job if step.code in _KIND_BY_CODE or step.kind == "Tell")
    return {node for step in blaming if step.kind != "SetFence" for node in expand(step.node)}


def _summary(steps: list[Step], stored: Mapping[str, StoredIncident]) -> StoredIncident:
    """Return the cause and outcome of one incident's steps, which may have several ids."""
    names = list(dict.fromkeys(step.incident for step in steps))
    if not all(name in stored for name in names):
        return _guessed(steps)
    causes = [stored[name].cause for name in names]
    reported = [cause for cause in causes if cause not in _UNREPORTED]
    return StoredIncident((reported or causes)[-1], stored[names[-1]].outcome)


def _guessed(steps: list[Step]) -> StoredIncident:
    """Infer what an earlier release's journal does not say."""
    on_job = _on_the_job(steps)
    causes = [_KIND_BY_CODE[step.code] for step in on_job if step.code in _KIND_BY_CODE]
    cause = causes[-1] if causes else Cause.NODE_FAULT.value
    if not _has_a_requeue(on_job) and any(step.code == Code.SWAPPED.value for step in on_job):
        return StoredIncident(cause, SWAPPED)
    closing = [step.code for step in on_job if step.kind in _CLOSING][-1:]
    return StoredIncident(cause, RESTARTED if closing == [Code.RUNNING.value] else "".join(closing))


def _on_the_job(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.job and "Guard" not in step.kind]


def _incident(
    steps: list[Step],
    summary: StoredIncident,
    faults: dict[str, list[Fault]],
    seen: dict[str, set[Fault]],
    now: float,
) -> PastIncident | None:
    """Build the incident, if it is reported. `seen` collects each job's faults as they are used."""
    on_job, (kind, outcome) = _on_the_job(steps), summary
    blames = any(s.code in _KIND_BY_CODE or (s.kind == "Tell" and s.node) for s in on_job)
    if kind in _UNREPORTED or not blames:
        return None
    first, last, nodes = on_job[0], on_job[-1], sorted(_blamed(steps))
    own: list[Fault] = []
    if kind == Cause.NODE_FAULT.value:
        own = _new_faults(nodes, first, last, faults, seen[first.job])
    # The Epilog may have made the fence before the daemon's first step.
    opened = int(first.incident.rpartition("-")[2])
    noticed = min(steps[0].at, opened + 1)
    recent = [fault.at for fault in own if fault.at > noticed - _LONGEST_NOTICE]
    stopped, ended = _times(on_job, outcome)
    if outcome == SWAPPED and _only_lost_a_standby(on_job):
        return None
    fences = [step for step in on_job if step.kind == "SetFence"]
    job = next((step.job for step in on_job if "_" in step.job), first.job)
    on_its_nodes = (each.split(":") for fault in own for each in fault.jobs.split())
    size = next((int(count) for handle, count in on_its_nodes if handle == job), 0)
    return PastIncident(
        first.incident,
        job,
        kind,
        nodes,
        own[0].cause if own else kind,
        outcome or (UNDER_WAY if now < last.at + _OVER_AFTER else "unknown"),
        min([noticed, *recent]),
        noticed,
        stopped,
        ended,
        size=len(set(expand(fences[-1].node)).difference(nodes)) if fences else size,
        loses_work=not any(step.kind == "Warn" for step in on_job),
        racks=sorted({fault.rack for fault in own}),
    )


def _only_lost_a_standby(steps: list[Step]) -> bool:
    """Whether the job lost only a standby, so that its work went on undisturbed."""
    codes = {step.code for step in steps if step.kind == "Mark"}
    return Code.STANDBY_LOST.value in codes and codes.isdisjoint(_KIND_BY_CODE)


def _new_faults(
    nodes: list[str], first: Step, last: Step, faults: dict[str, list[Fault]], seen: set[Fault]
) -> list[Fault]:
    """Return the faults of these nodes that are behind an incident, and add them to `seen`."""
    found = (_fault_behind(faults.get(node, []), first.at, last.at) for node in nodes)
    own = sorted(filter(None, found), key=lambda fault: fault.at)
    # A requeue also names the nodes that the job has been swapped away from.
    own = [fault for fault in own if fault not in seen] or own
    seen.update(own)
    return own


def _fault_behind(faults: list[Fault], first: float, last: float) -> Fault | None:
    """Return the node's fault that ended during an incident, or else the one that outlasted it."""
    begun = faults[: bisect.bisect(faults, last, key=lambda fault: fault.at)]
    ended_since = (fault for fault in begun if fault.until and fault.until >= first)
    return next(ended_since, begun[-1] if begun and begun[-1].until is None else None)


def _times(steps: list[Step], outcome: str) -> tuple[float, float | None]:
    """Return when the old run was over, and when the job was seen running again if it was."""
    last = steps[-1].at
    if outcome == SWAPPED:
        ends = (s.at for s in steps if s.kind == "GiveBack" or s.code == Code.SWAPPED.value)
        at = min(ends, default=last)
        return at, at
    closed = max((step.at for step in steps if step.kind in _CLOSING), default=last)
    if outcome != RESTARTED:
        return closed, None
    return max((step.at for step in steps if _lets_the_job_in(step)), default=closed), closed


def from_runs(runs: Sequence[Run]) -> Iterator[PastIncident]:
    """Infer one job's incidents from its runs. Accounting has no fault's cause or time."""
    yield from _swaps_with_no_resize(runs)
    for before, after in pairwise(runs):
        old, new = Marks.parse(before.admin_comment), Marks.parse(after.admin_comment)
        left = sorted(set(expand(before.nodes)).difference(expand(after.nodes)))
        swapped = before.state == "RESIZING" and new.standby
        # Accounting has no comment yet for a run that has not ended.
        ours = new.restarts > old.restarts or not after.end
        if swapped or before.state == "NODE_FAIL" or (before.state == "REQUEUED" and ours):
            kind = Cause.NODE_FAULT.value if left else Cause.OWNER.value
            yield PastIncident(
                f"{before.job}-{before.end}",
                before.job,
                kind,
                left,
                "not in accounting",
                SWAPPED if swapped else RESTARTED,
                *(before.end,) * 3,
                after.start,
                size=before.size,
                measured=False,
            )


def _swaps_with_no_resize(runs: Sequence[Run]) -> Iterator[PastIncident]:
    """Yield the swaps that only the job's marks show, which accounting has once the run is over."""
    kept = {each for run in runs for each in Marks.parse(run.admin_comment).swaps.kept}
    for at in sorted({at for _, at in kept}):
        yield PastIncident(
            f"{runs[0].job}-{at}",
            runs[0].job,
            Cause.NODE_FAULT.value,
            sorted(node for node, left_at in kept if left_at == at),
            "not in accounting",
            SWAPPED,
            *(at,) * 4,
            size=runs[0].size,
            measured=False,
        )
