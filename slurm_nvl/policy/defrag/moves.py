"""Where each job of a defragmentation stands.

Each job that moves (a mover) has a fence over its new nodes. The fence of the job that room is made
for (the waiting job) is made last, and the move goes forward only while that one stands.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from slurm_nvl.model.causes import Cause
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.incident import Incident, Phase, incident_id
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.defrag.proposal import MoveProposal, agrees_to_move
from slurm_nvl.policy.eligibility import Eligibility
from slurm_nvl.policy.restart import old_run_may_work
from slurm_nvl.policy.time_left import with_run_of

# After the signal, any of these may be the job's answer to it, and a rerun is the smaller harm.
_STOPPED = ("FAILED", "COMPLETED", "NODE_FAIL")
_PREPARING = 10  # seconds in which another process may still be making the fences


def open_move(proposal: MoveProposal, snapshot: Snapshot) -> list[Incident]:
    """The incidents of a move that has no fences yet, with the waiting job's last."""
    waiting, now = proposal.job, int(snapshot.now)
    if waiting is None:
        return []
    places = [*((move.job, move.to) for move in proposal.moves), (waiting, proposal.nodes)]
    fences = []
    for job, nodes in places:
        fence = Fence(job.id, job.user, nodes, job.nodes or nodes, now, 0, serves=waiting.id)
        fences.append(with_run_of(job, fence) if job.on_nodes else fence)
    return [_incident(fence, snapshot, Phase.PREPARING, now + _PREPARING) for fence in fences]


def find_moves(
    snapshot: Snapshot, config: Config, failed: set[str], recoveries: Collection[Fence]
) -> list[Incident]:
    """Return the incidents of the moves under way. Each gives way to the `recoveries` fences."""
    groups: dict[str, list[Fence]] = {}
    for fence in snapshot.reservations.moves.values():
        groups.setdefault(fence.serves, []).append(fence)
    return [
        incident
        for fences in reversed(groups.values())
        for incident in _Move(fences, snapshot, config, failed, recoveries).incidents()
    ]


def _incident(fence: Fence, snapshot: Snapshot, phase: Phase, deadline: float) -> Incident:
    job, reason = snapshot.jobs.get(fence.job), Reason(ReasonCode.MAKING_ROOM, fence.serves)
    return Incident(
        incident_id(fence.serves, fence.since),
        Cause.FRAGMENTATION,
        phase,
        deadline,
        Reason(ReasonCode.ROOM_WANTED) if fence.job == fence.serves else reason,
        fence.job,
        (job,) if job else (),
        fences=(fence,),
        serves=fence.serves,
    )


class _Move:
    """The waiting job and its movers."""

    def __init__(
        self,
        fences: list[Fence],
        snapshot: Snapshot,
        config: Config,
        failed: set[str],
        recoveries: Collection[Fence],
    ) -> None:
        self.snapshot, self.config, self.now = snapshot, config, int(snapshot.now)
        serves = fences[0].serves
        self.standing = {fence.job: fence for fence in fences}  # kept up to date, job by job
        self.waiting, self.waiting_fence = snapshot.jobs.get(serves), self.standing.get(serves)
        self.mover_fences = [fence for fence in fences if fence.job != serves]
        self.recovering = {fence.job for fence in recoveries}
        self.lost = failed.union(*(fence.nodes for fence in recoveries))
        since = (self.waiting_fence or fences[0]).since
        self.gives_up_at = since + config.defrag.grace + config.recovery.give_up_after
        self.trouble = self._trouble()

    def incidents(self) -> list[Incident]:
        first = [self._of_waiting_job(self.waiting_fence)] if self.waiting_fence else []
        return first + [self._of_mover(fence) for fence in self.mover_fences]

    def _trouble(self) -> Reason | None:
        """Return why the move must be called off, or None if it can go on."""
        job, main = self.waiting, self.waiting_fence
        if not (main and job):
            return Reason(ReasonCode.MOVE_OVER)
        if not job.queued or job.held_on_purpose:
            return Reason(ReasonCode.WAITING_JOB_STATE, job.handle, _state(job))
        if job.reservation != main.name and (job.reservation or not job.waits_for_nodes):
            return Reason(ReasonCode.NO_LONGER_WAITING, job.handle)
        if self.now > self.gives_up_at:
            return Reason(ReasonCode.ROOM_UNUSED, job.handle)
        for fence in self.standing.values():
            if fence.job in self.recovering:
                return Reason(ReasonCode.RECOVERY_FIRST)
            if nodes := self._unusable(fence, fence.nodes, leaving=self.standing):
                return Reason(ReasonCode.NODES_TAKEN, brief(nodes))
        for mover in filter(None, map(self._not_yet_left, self.mover_fences)):
            if mover.state != "RUNNING" or not agrees_to_move(mover, self.config):
                return Reason(ReasonCode.NOT_MOVABLE, mover.handle)
        return None

    def _of_waiting_job(self, fence: Fence) -> Incident:
        job = self.waiting
        if job and job.state == "CONFIGURING" and job.id not in self.recovering:
            return self._in(Phase.LAUNCHING, math.inf, fence)
        if self.trouble:
            return self._closing(fence, self.trouble)
        return self._queued(fence, self.gives_up_at)

    def _of_mover(self, fence: Fence) -> Incident:
        job = self.snapshot.jobs.get(fence.job)
        if job is None:
            return self._closing(fence, Reason(ReasonCode.MOVER_UNKNOWN))
        if job.id in self.recovering:
            return self._closing(fence, Reason(ReasonCode.RECOVERY_FIRST))
        warned = job.marks.warned >= fence.since
        if self._not_yet_left(fence):
            return self._staying(job, fence, warned) if self.trouble else self._leaving(fence)
        stopped = job.state in _STOPPED and warned and job.reservation != fence.name
        if stopped and job.nodes == fence.origin:
            return self._stopped_at_signal(fence)
        if job.state in ("COMPLETING", "CONFIGURING"):
            phase = Phase.STOPPING if job.state == "COMPLETING" else Phase.LAUNCHING
            return self._keeping(phase, math.inf, fence)
        if not job.queued or job.held_on_purpose:
            return self._closing(fence, Reason(ReasonCode.JOB_STATE, _state(job)))
        deadline = max(job.submitted, fence.since) + self.config.recovery.give_up_after
        if self.now > deadline:
            return self._closing(fence, Reason(ReasonCode.MOVE_TIMED_OUT), skip_delay=True)
        if self.trouble and self._unusable(fence, fence.nodes, leaving=[job.id]):
            if back := self._aimed_back(fence):
                return self._in(Phase.AWAITING_NODES, deadline, back)
            return self._closing(fence, self.trouble, skip_delay=True)
        return self._queued(fence, deadline)

    def _leaving(self, fence: Fence) -> Incident:
        """Return a running mover's incident. All leave together, when the last grace ends."""
        if not fence.signalled:
            return self._in(Phase.SIGNALLING, self.gives_up_at, fence)
        times = [other.signalled for other in self.mover_fences if self._not_yet_left(other)]
        grace_ends = max(times) + self.config.defrag.grace if min(times) else math.inf
        if self.now >= grace_ends:
            return self._in(Phase.LEAVING, self.gives_up_at, fence)
        return self._in(Phase.CHECKPOINTING, min(grace_ends, self.gives_up_at), fence)

    def _staying(self, job: Job, fence: Fence, warned: bool) -> Incident:
        """Return a mover's incident once the move is off. If it yet stops, it restarts in place."""
        grace_ends = job.marks.warned + 1 + self.config.defrag.grace
        if warned and self.now <= grace_ends:
            return self._keeping(Phase.CHECKPOINTING, grace_ends, self._aimed_back(fence) or fence)
        if not (warned or self.waiting_fence) and self.now < fence.since + _PREPARING:
            return self._keeping(Phase.PREPARING, fence.since + _PREPARING, fence)
        return self._closing(fence, Reason(ReasonCode.CALLED_OFF))

    def _stopped_at_signal(self, fence: Fence) -> Incident:
        """Return an incident that requeues the stopped mover, even with no nodes to keep."""
        fences = self._keeping(Phase.LEAVING, fence.until, fence).fences
        incident = _incident(fence, self.snapshot, Phase.LEAVING, fence.until)
        return replace(incident, fences=fences, reason=Reason(ReasonCode.STOPPED_AT_SIGNAL))

    def _queued(self, fence: Fence, deadline: float) -> Incident:
        """Return a waiting job's incident, which lets it into its fence once all of it is free."""
        nodes, occupants = self.snapshot.nodes, self.snapshot.occupants
        busy = any(node in occupants or nodes[node].passed_over for node in fence.nodes)
        busy = busy or (fence.job != fence.serves and old_run_may_work(fence, self.snapshot))
        return self._in(Phase.AWAITING_NODES if busy else Phase.STARTING, deadline, fence)

    def _keeping(self, phase: Phase, deadline: float, fence: Fence) -> Incident:
        """Return an incident whose fence avoids failed nodes and recoveries', or else closes."""
        kept = fence if fence.nodes.isdisjoint(self.lost) else self._aimed_back(fence)
        if kept is None:
            return self._closing(fence, Reason(ReasonCode.NODES_LOST))
        return self._in(phase, deadline, kept)

    def _aimed_back(self, fence: Fence) -> Fence | None:
        """Return the fence moved to the job's old nodes; None if it is there or they are taken."""
        others = (other.nodes for other in self.standing.values() if other.job != fence.job)
        taken = self.snapshot.reservations.spare_nodes.union(*others)
        old = fence.origin
        if fence.nodes == old or old & taken or self._unusable(fence, old, leaving=[fence.job]):
            return None
        return replace(fence, nodes=old)

    def _not_yet_left(self, fence: Fence) -> Job | None:
        """The mover, if it is still on the nodes that it is to leave."""
        job = self.snapshot.jobs.get(fence.job)
        if job and job.on_nodes and job.nodes == fence.origin and job.reservation != fence.name:
            return job
        return None

    def _unusable(self, fence: Fence, nodes: frozenset[str], leaving: Collection[str]) -> set[str]:
        """Return the nodes that the fence's job may not use, or that have a job not `leaving`."""
        job, occupants = self.snapshot.jobs.get(fence.job), self.snapshot.occupants
        if job is None:
            return set()  # no job will use them
        own = () if fence.job == fence.serves else fence.origin
        usable = Eligibility(job, self.snapshot, 0, self.lost, own).usable(nodes)
        staying = {n for n in nodes for each in occupants.get(n, ()) if each.id not in leaving}
        return staying | nodes.difference(usable)

    def _in(self, phase: Phase, deadline: float, fence: Fence) -> Incident:
        self.standing[fence.job] = fence
        return _incident(fence, self.snapshot, phase, deadline)

    def _closing(self, fence: Fence, reason: Reason, skip_delay: bool = False) -> Incident:
        del self.standing[fence.job]
        incident = _incident(fence, self.snapshot, Phase.CLOSING, fence.until)
        return replace(incident, reason=reason, fences=(), skip_delay=skip_delay)


def _state(job: Job) -> str:
    return job.state if job.priority else "held"
