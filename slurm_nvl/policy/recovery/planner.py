"""Restarting a job that lost a node, behind a fence.

No step depends on remembering the one before: each pass looks at the job and its fence as they
are now, and asks for whatever is missing.
"""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.actions import (
    Action,
    Assign,
    DropFence,
    Plan,
    Release,
    Requeue,
    Tell,
)
from slurm_nvl.model.fence import PREFIX, Fence
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.recovery.placement import Pool
from slurm_nvl.policy.restart import QUEUED, earliest, held_on_purpose, keep, needs_nudge, obstacle
from slurm_nvl.policy.spares.lending import is_borrower

# Slurm's own words for why it drains a node that could not launch a job.
_LAUNCH_FAULTS = ("Prolog error", "batch job complete failure", "SlurmdSpoolDir is full")
_FAILED = ("FAILED", "NODE_FAIL")


def plan_recoveries(
    snapshot: Snapshot, config: Config, failed: set[str], plan: Plan
) -> list[Fence]:
    """Add each recovery's next steps to the plan. Gives the fences that will then stand."""
    fences, jobs = snapshot.reservations.fences, snapshot.jobs
    for fence in fences.values():
        if fence.job not in jobs:
            plan.add(DropFence(fence, None, "Slurm no longer knows the job"))
    hit = [job for node in failed for job in snapshot.occupants.get(node, ())]
    hit = [job for job in hit if config.manages(job.partitions)]
    hit += [job for job in jobs.values() if job.id in fences or _astray(job)]
    groups: dict[str, list[Job]] = {job.het_leader or job.id: [] for job in hit}
    for job in sorted(jobs.values(), key=lambda job: int(job.id)) if groups else ():
        groups.get(job.het_leader or job.id, []).append(job)
    pool = Pool(snapshot, config, failed)
    ranked = sorted(groups.values(), key=lambda group: group[0].rank)
    cases = [_Case(group, snapshot, config, failed, pool, plan.notes) for group in ranked]
    steps = [case.next_steps() for case in cases]
    # Fences cannot overlap, so the one that gives a node up goes before the one that takes it.
    for _, sequence in sorted(zip(cases, steps, strict=True), key=lambda pair: not pair[0].shrinks):
        plan.add(*sequence)
    return [fence for case in cases for fence in case.standing]


def _astray(job: Job) -> bool:
    """Is it still out of its site reservation? Its fence may have expired meanwhile."""
    return bool(job.marks.home) and (job.on_nodes or job.state in QUEUED)


class _Case:
    """One job, or all the components of a heterogeneous one, which restart together."""

    def __init__(
        self,
        jobs: list[Job],
        snapshot: Snapshot,
        config: Config,
        failed: set[str],
        pool: Pool,
        notes: list[str],
    ) -> None:
        self.jobs, self.lead, self.pool, self.notes = jobs, jobs[0], pool, notes
        self.snapshot, self.config, self.now = snapshot, config, int(snapshot.now)
        known = snapshot.reservations.fences
        self.fences = {job.id: known[job.id] for job in jobs if job.id in known}
        self.standing: list[Fence] = []
        completing = any(job.state == "COMPLETING" for job in jobs)
        self.state = "COMPLETING" if completing else self.lead.state
        self.since = min((fence.since for fence in self.fences.values()), default=self.now)
        if self.state == "RUNNING" or self.state in _FAILED:
            # The clock for giving up must not run out before the job has been requeued.
            late = self.now - self.since > config.recovery.give_up_after / 2
            self.since = self.now if late and self._cause(failed) else self.since
        self.cause = self._cause(failed)
        self.story = f"{fold(self.cause)} failed"

    @property
    def shrinks(self) -> bool:
        kept = {node for fence in self.standing for node in fence.nodes}
        return any(fence.nodes - kept for fence in self.fences.values())

    def next_steps(self) -> list[Action]:
        age, settings = self.snapshot.now - self.since, self.config.recovery
        if self.lead.on_nodes and not (self.cause and self.state == "RUNNING"):
            return self._hold() if self.state == "CONFIGURING" else self._close("it is running")
        if self.state not in ("RUNNING", "COMPLETING", *QUEUED, *_FAILED):
            return self._close(f"it is {self.state}")
        if self.state in QUEUED and any(map(held_on_purpose, self.jobs)):
            return self._close("it was put on hold")
        # The nodes' epilogs wait to see the fence, so it stays while they may be looking.
        awaited = self.state == "COMPLETING" and age < settings.fault_grace
        let_in = self.state in QUEUED and self.lead.reservation == PREFIX + self.lead.id
        if why := obstacle(self.lead, self.config, uncounted=let_in):
            message = f"{self.story}; slurm-nvl does not restart this job, as {why}"
            if awaited:
                return self._hold()
            return self._close(why, message if self.cause else "")
        if not self.cause:
            patience = (
                settings.give_up_after if self.state == "COMPLETING" else settings.fault_grace
            )
            evicted = self.state in QUEUED and is_borrower(self.lead, self.config)
            waiting = self.fences and age < patience and not evicted
            return self._hold() if waiting else self._close("none of its nodes has failed")
        if self.state == "COMPLETING" and (age > settings.give_up_after or self._unfenced()):
            # It may yet turn out FAILED, and then only the fence remembers why.
            return self._hold() if awaited else self._hold_failed_nodes_only()
        if age > settings.give_up_after:
            why = f"it could not restart within {settings.give_up_after:g} s"
            return self._close(why, f"{self.story}, and {why}; it now queues as usual", wake=True)
        return self._recover()

    def _origin(self, job: Job) -> frozenset[str]:
        """Where the run in question was."""
        fence = self.fences.get(job.id)
        if job.on_nodes:
            return job.nodes
        stale = fence and job.state in _FAILED and not job.nodes <= fence.origin
        return fence.origin if fence and not stale else frozenset()

    def _cause(self, failed: set[str]) -> frozenset[str]:
        origin = {node for job in self.jobs for node in self._origin(job)}
        origin &= self.snapshot.rack_of.keys()
        cause = origin & failed
        if not self.lead.on_nodes:
            nodes = self.snapshot.nodes
            cause |= {node for node in origin if nodes[node].reason.startswith(_LAUNCH_FAULTS)}
        if self.state in ("COMPLETING", *QUEUED):  # a quick repair does not undo the requeue
            cause = cause.union(*(fence.cause for fence in self.fences.values()))
        return frozenset(cause)

    def _home(self, job: Job) -> str:
        """The site reservation that the job belongs to, if that still exists."""
        name = job.marks.home or job.reservation
        return name if name in self.snapshot.reservations.foreign else ""

    def _unfenced(self) -> bool:
        """No fence for a borrower, inside a maintenance window, or if -w names the failed node."""
        if any(job.required & self.cause for job in self.jobs):
            return True
        homes = [self.snapshot.reservations.foreign.get(self._home(job)) for job in self.jobs]
        return is_borrower(self.lead, self.config) or any(h and h.maintenance for h in homes)

    def _recover(self) -> list[Action]:
        requeue: list[Action] = []
        if self.state == "RUNNING" or self.state in _FAILED:
            requeue = [Requeue(self.lead, self.story)]
        wanted: dict[str, frozenset[str]] = {}
        whole = True
        racked = [job for job in self.jobs if self._origin(job) <= self.snapshot.rack_of.keys()]
        for job in () if self._unfenced() else racked:
            origin, fence = self._origin(job), self.fences.get(job.id)
            nodes = self.pool.place(job, origin, fence.nodes if fence else frozenset())
            whole = whole and nodes is not None
            wanted[job.id] = nodes or self.pool.survivors(job, origin)
            self.pool.claim(job.id, wanted[job.id])
        if not any(wanted.values()):
            if self.state == "COMPLETING":
                return self._hold()
            return requeue or self._close("it has no nodes to keep", wake=True)
        steps: list[Action] = []
        evictions: dict[str, Action] = {}
        for job in (job for job in racked if wanted[job.id]):
            steps += self._set_fence(job, wanted[job.id])
            for borrower in self.pool.borrowers_on(wanted[job.id] - self._origin(job), job):
                evictions[borrower.id] = Requeue(borrower, f"job {job.handle} needs its nodes")
        steps += [*requeue, *evictions.values()]
        if not whole:
            self.notes.append(f"job {self.lead.handle} waits for room: {self.story}, with no spare")
        if not steps and self.state in QUEUED:
            steps += self._start(whole)
        return steps

    def _set_fence(self, job: Job, nodes: frozenset[str]) -> list[Action]:
        old = self.fences.get(job.id)
        fence = old or Fence(job.id, job.user, nodes, nodes, 0, 0, overlap=bool(self._home(job)))
        origin = self._origin(job)
        return self._keep(
            replace(fence, nodes=nodes, origin=origin, since=self.since, cause=self.cause)
        )

    def _keep(self, fence: Fence) -> list[Action]:
        self.standing.append(fence)
        return keep(fence, self.fences.get(fence.job), self.now, self.config)

    def _hold(self) -> list[Action]:
        return [step for fence in self.fences.values() for step in self._keep(fence)]

    def _hold_failed_nodes_only(self) -> list[Action]:
        steps: list[Action] = []
        for fence in self.fences.values():
            nodes = fence.origin & self.cause or fence.nodes
            steps += self._keep(replace(fence, nodes=nodes, cause=self.cause))
        return steps

    def _start(self, whole: bool) -> list[Action]:
        """Let the job into its fence, once Slurm's best choice is to start it there.

        A job that lacks nodes is let in too, so that it is first in line for any that come free.
        Not so from a site reservation: its overlapping fence would open every other one to it.
        """
        nodes = {node for fence in self.standing for node in fence.nodes}
        if (
            any(self.snapshot.nodes[node].passed_over for node in nodes)
            or nodes & self.snapshot.reservations.spare_nodes
            or (not whole and any(map(self._home, self.jobs)))
        ):
            return []
        steps: list[Action] = []
        for fence in self.standing:
            job = self.snapshot.jobs[fence.job]
            marks = replace(job.marks, moved=self.now, note=f"restarted because {self.story}")
            if job.reservation != fence.name:
                marks = replace(marks, restarts=marks.restarts + 1, home=self._home(job))
            elif job.priority and (not whole or not needs_nudge(job, self.now)):
                continue
            if priority := self._ahead_of_home(job):
                marks = replace(marks, priority=marks.priority or job.priority)
            steps.append(Assign(job, fence.name, marks, earliest(job, self.now), priority))
            steps += [Release(job)] * (job.priority == 0)
        return steps

    def _ahead_of_home(self, job: Job) -> int:
        """A priority above every job that waits in its site reservation, if it needs one.

        Slurm keeps all of a reservation's nodes for the first job in it that cannot start.
        """
        home = self._home(job)
        jobs = self.snapshot.jobs.values() if home and job.priority else ()
        rivals = [other for other in jobs if other.reservation == home and other is not job]
        top = max((other.priority for other in rivals if other.state == "PENDING"), default=0)
        return top + 1 if rivals and top >= job.priority else 0

    def _close(self, why: str, message: str = "", wake: bool = False) -> list[Action]:
        """Undo what is ours. With `wake`, also spare the job the rest of Slurm's requeue delay."""
        steps: list[Action] = []
        if message and message != self.lead.marks.note:
            steps.append(Tell(self.lead, message))
        for job in self.jobs:
            start = earliest(job, self.now) if wake and job.state in QUEUED else 0
            if start and job.priority == 0:
                steps.append(Release(job))
            inside = job.reservation == PREFIX + job.id
            if start or ((inside or job.marks.home) and (job.on_nodes or job.state in QUEUED)):
                marks = replace(job.marks, home="", priority=0, note=message or job.marks.note)
                priority = job.marks.priority if job.priority else 0  # setting one ends a hold
                steps.append(Assign(job, self._home(job), marks, start, priority))
            if job.id in self.fences:
                steps.append(DropFence(self.fences[job.id], job, why))
        return steps
