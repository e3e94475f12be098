"""What the planners need to know of the past, which Slurm does not keep."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_nvl.model.guard import Guard
from slurm_nvl.model.reports import drain_asked_for, report_in, was_only_cut_off
from slurm_nvl.model.rules import may_be_shared
from slurm_nvl.model.settings import ReturnSettings
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.model.spans import HOUR

LONGEST_RETRY = 30  # seconds that the daemon waits, at most, before it tries a failed step again
REFUSALS_KEPT = 120  # seconds after the last one; what was given up is then tried anew

# By job id: the times of the first and the last of an unbroken run of refusals.
Refusals = dict[str, list[int]]


@dataclass
class UnsavedFence:
    """A recovery's fence as it was last written, with the drains of its failed nodes."""

    at: int
    user: str
    nodes: str  # a node list
    overlap: bool
    comment: str
    drains: dict[str, str]  # by node: the reason
    requeued: int = 0  # the start of the run that we have ended, if we have
    retried: bool = False  # it was found lost, and has not been written since


@dataclass
class UnsavedDrain:
    at: int
    reason: str
    seen: int  # when Slurm last showed it


@dataclass
class History:
    """What the daemon remembers between passes. Times are in seconds since the epoch."""

    # By node:
    drains: dict[str, list[int]] = field(default_factory=dict)
    out: dict[str, int] = field(default_factory=dict)  # when we drained it, while it is out
    repaired: list[str] = field(default_factory=list)  # of those: the repair command has run
    returned: dict[str, int] = field(default_factory=dict)  # when its probation began
    complaining: dict[str, int] = field(default_factory=dict)  # when it first had a shared fault

    counted_from: int = 0  # the hourly cap leaves out the drains before the breaker last tripped
    moves: dict[str, int] = field(default_factory=dict)  # of the last hour, by job and its count
    refused_fences: Refusals = field(default_factory=dict)
    refused_requeues: Refusals = field(default_factory=dict)
    # Of the last hour's drains, those of nodes that were down already, which count against no cap.
    drains_while_down: list[int] = field(default_factory=list)
    # By node: a fault that it reported while someone else had it out of service.
    failed_while_out: dict[str, str] = field(default_factory=dict)
    unsaved: dict[str, UnsavedFence] = field(default_factory=dict)  # by job: Slurm may yet lose it
    unsaved_drains: dict[str, UnsavedDrain] = field(default_factory=dict)  # by node, likewise
    # By job: when we last let it start, likewise, and when we found that Slurm had lost that.
    unsaved_starts: dict[str, int] = field(default_factory=dict)
    lost_starts: dict[str, int] = field(default_factory=dict)
    # By node: when it last passed the site's test, and when it has failed that since.
    passed: dict[str, int] = field(default_factory=dict)
    flunked: dict[str, int] = field(default_factory=dict)
    guarded: list[list[int]] = field(default_factory=list)  # each quota guard's start and end

    def observe(self, snapshot: Snapshot, settings: ReturnSettings) -> None:
        """Add what this snapshot shows, and forget what no longer counts."""
        now = int(snapshot.now)
        self._follow_drains(snapshot, now)
        self._follow_reports(snapshot, now)
        warned = (job for job in snapshot.jobs.values() if job.marks.warned)
        self.moves |= {f"{job.id}/{job.marks.moves}": job.marks.warned for job in warned}
        self._follow_guard(snapshot.reservations.guard, now)
        self._forget_the_old(now, settings)

    def _follow_drains(self, snapshot: Snapshot, now: int) -> None:
        """Learn the drains from Slurm, so that those which nodes make themselves count too."""
        nodes = snapshot.nodes.values()
        out = {n.name: self.out.get(n.name) or n.since or now for n in nodes if n.drained_by_us}
        for name in out.keys() - self.out.keys():
            self.drains.setdefault(name, []).append(out[name])
            if "down" in snapshot.nodes[name].states:
                self.drains_while_down.append(out[name])
        for name in (name for name in out if was_only_cut_off(snapshot.nodes[name])):
            self._forget_drain(name, out[name])
        back = (name for name in self.out.keys() - out.keys() if self.is_blamed(name))
        self.returned |= dict.fromkeys(back, now)
        self.out, self.repaired = out, [name for name in self.repaired if name in out]
        if snapshot.reservations.tripped:
            self.counted_from = max([self.counted_from, *out.values()])

    def _follow_reports(self, snapshot: Snapshot, now: int) -> None:
        nodes = snapshot.nodes.values()
        self.failed_while_out = {
            node.name: fault
            for node in nodes
            if node.reason and not (node.in_service or node.drained_by_us)
            if (fault := report_in(node.comment) or self.failed_while_out.get(node.name))
        }
        shared = (n.name for n in nodes if n.comment and may_be_shared(drain_asked_for(n.comment)))
        self.complaining = {name: self.complaining.get(name, now) for name in shared}

    def _forget_the_old(self, now: int, settings: ReturnSettings) -> None:
        self.drains_while_down = [at for at in self.drains_while_down if now - at < HOUR]
        self.returned = {n: at for n, at in self.returned.items() if now - at < settings.probation}
        start = now - max(settings.forget_after, HOUR)
        self.drains = {
            name: kept
            for name, times in self.drains.items()
            if (kept := times if name in self.out else [at for at in times if at > start])
        }
        self.moves = {key: at for key, at in self.moves.items() if now - at < HOUR}
        for refusals in (self.refused_fences, self.refused_requeues):
            for job in [job for job, times in refusals.items() if now - times[-1] > REFUSALS_KEPT]:
                del refusals[job]

    def _follow_guard(self, guard: Guard | None, now: int) -> None:
        """Record when the guard stands, up to its expiry, in case no daemon sees it again."""
        until = max(guard.until, now) if guard else now
        if self.guarded and self.guarded[-1][1] > now:
            self.guarded[-1][1] = until
        elif until > now:
            self.guarded.append([now, until])
        self.guarded = [span for span in self.guarded if now - span[1] < HOUR]

    def guarded_within_the_hour(self, now: int) -> int:
        """Return the seconds for which the quota guard has stood."""
        return sum(min(end, now) - start for start, end in self.guarded if now - end < HOUR)

    def is_blamed(self, name: str) -> bool:
        """Whether the drain of a node that is out counts against it."""
        return self.out[name] in self.drains.get(name, ())

    def _forget_drain(self, name: str, at: int) -> None:
        if at in self.drains.get(name, ()):
            self.drains[name].remove(at)
            if at in self.drains_while_down:
                self.drains_while_down.remove(at)

    def moves_within_the_hour(self, now: float) -> int:
        return sum(now - at < HOUR for at in self.moves.values())

    def drains_within_the_hour(self, now: float) -> int:
        start = max(now - HOUR, self.counted_from)
        count = sum(at > start for times in self.drains.values() for at in times)
        return count - sum(at > start for at in self.drains_while_down)


def add_refusal(refusals: Refusals, job: Job, now: int) -> None:
    """Record a refusal. The count restarts for a new run, or after a gap with no try."""
    first, last = refusals.get(job.id, (now, now))
    unbroken = first >= job.started and now - last <= 2 * LONGEST_RETRY
    refusals[job.id] = [first if unbroken else now, now]
