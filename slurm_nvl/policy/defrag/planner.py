"""Carrying a defragmentation out, or undoing it.

Each job that moves has a fence over its new nodes. The waiting job's fence is made last, and the
move goes forward only while that one stands. As in a recovery, each pass looks at the jobs and
fences as they are now, and asks for whatever is missing.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from slurm_nvl.model.actions import Action, Assign, DropFence, Plan, Release, Requeue, Warn
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.defrag.proposal import MoveProposal, agrees_to_move
from slurm_nvl.policy.restart import QUEUED, earliest, held_on_purpose, keep, needs_nudge

# After the signal, any of these may be the job's answer to it, and a rerun is the smaller harm.
_STOPPED = ("FAILED", "COMPLETED", "NODE_FAIL")
_SETTING_UP = 10  # seconds in which another process may still be making the fences


def first_steps(proposal: MoveProposal, snapshot: Snapshot, config: Config) -> list[Action]:
    job, now = proposal.job, int(snapshot.now)
    if job is None:
        return []
    if job.array_task.startswith(f"{job.id}_") and not job.marks.moved:
        # An update gives a waiting task a record and an id of its own, which its fence needs.
        return [Assign(job, "", replace(job.marks, moved=now))]
    places = [*((move.job, move.to) for move in proposal.moves), (job, proposal.nodes)]
    fences = [
        Fence(each.id, each.user, nodes, each.nodes or nodes, now, 0, serves=job.id)
        for each, nodes in places
    ]
    return [step for fence in fences for step in keep(fence, None, now, config)]


def plan_moves(
    snapshot: Snapshot, config: Config, failed: set[str], recoveries: Collection[Fence], plan: Plan
) -> list[Fence]:
    """Add the next steps to a plan that has the recoveries'. Gives the fences that will stand."""
    groups: dict[str, list[Fence]] = {}
    for fence in snapshot.reservations.moves.values():
        groups.setdefault(fence.serves, []).append(fence)
    standing: list[Fence] = []
    for serves, fences in groups.items():
        group = _Group(serves, fences, snapshot, config, failed, recoveries)
        # Fences cannot overlap, so these give way before a recovery takes their nodes.
        plan.sequences[:0] = [tuple(steps) for steps in group.next_steps() if steps]
        standing += group.standing.values()
    return standing


class _Group:
    def __init__(
        self,
        serves: str,
        fences: list[Fence],
        snapshot: Snapshot,
        config: Config,
        failed: set[str],
        recoveries: Collection[Fence],
    ) -> None:
        self.snapshot, self.config, self.now = snapshot, config, int(snapshot.now)
        self.serves, self.waiting = serves, snapshot.jobs.get(serves)
        self.standing = {fence.job: fence for fence in fences}
        self.main = self.standing.get(serves)
        self.others = [fence for fence in fences if fence is not self.main]
        self.recovering = {fence.job for fence in recoveries}
        self.lost = failed.union(*(fence.nodes for fence in recoveries))
        self.trouble = self._trouble()

    def next_steps(self) -> list[list[Action]]:
        steps = [self._for_waiting(self.main)] if self.main else []
        return steps + [self._for_mover(fence) for fence in self.others]

    def _in_place(self, fence: Fence) -> Job | None:
        """The job, if it is still on the nodes that it is to leave."""
        job = self.snapshot.jobs.get(fence.job)
        if job and job.on_nodes and job.nodes == fence.origin and job.reservation != fence.name:
            return job
        return None

    def _unusable(self, nodes: frozenset[str], leaving: Collection[str]) -> set[str]:
        known, occupants = self.snapshot.nodes, self.snapshot.occupants
        return {
            node
            for node in nodes
            if node in self.lost
            or node not in known
            or not known[node].healthy
            or any(job.id not in leaving for job in occupants.get(node, ()))
        }

    def _trouble(self) -> str:
        """Why the move goes no further, if it does not."""
        job, settings = self.waiting, self.config
        if not (self.main and job):
            return "the move is over"
        if job.state not in QUEUED or held_on_purpose(job):
            return f"job {job.handle} is {job.state if job.priority else 'held'}"
        if job.reservation != self.main.name and (job.reservation or not job.waits_for_nodes):
            return f"job {job.handle} no longer waits for nodes"
        if self.now - self.main.since > settings.defrag.grace + settings.recovery.give_up_after:
            return f"job {job.handle} did not start in time"
        for fence in self.standing.values():
            if fence.job in self.recovering:
                return "a recovery comes first"
            if nodes := self._unusable(fence.nodes, self.standing):
                return f"{brief(nodes)} failed or went to another job"
        for mover in filter(None, map(self._in_place, self.others)):
            if mover.state != "RUNNING" or not agrees_to_move(mover, settings):
                return f"job {mover.handle} can no longer be moved"
        return ""

    def _for_waiting(self, fence: Fence) -> list[Action]:
        job = self.waiting
        if job and job.state == "CONFIGURING" and job.id not in self.recovering:
            return self._keep(fence)
        if self.trouble or not job:
            return self._close(fence, self.trouble)
        return self._keep(fence) + self._start(job, fence, job.marks.note)

    def _for_mover(self, fence: Fence) -> list[Action]:
        job = self.snapshot.jobs.get(fence.job)
        if job is None or job.id in self.recovering:
            return self._close(fence, "a recovery comes first" if job else "the job is gone")
        warned = job.marks.warned >= fence.since
        if self._in_place(fence):
            return self._stay(job, fence, warned) if self.trouble else self._leave(job, fence)
        stopped = job.state in _STOPPED and warned and job.reservation != fence.name
        if job.state in ("COMPLETING", "CONFIGURING") or (stopped and job.nodes == fence.origin):
            requeue = [Requeue(job, "it stopped at the signal for its move")] * stopped
            return [*requeue, *self._hold(fence)]
        if job.state not in QUEUED or held_on_purpose(job):
            return self._close(fence, f"it is {job.state if job.priority else 'held'}")
        if self.now - max(job.submitted, fence.since) > self.config.recovery.give_up_after:
            return self._close(fence, "it did not start in time", wake=True)
        if self.trouble and self._unusable(fence.nodes, [job.id]):
            return self._aim_home(fence) or self._close(fence, self.trouble, wake=True)
        note = f"moved to make room for job {self.serves}"
        return self._keep(fence) + self._start(job, fence, note)

    def _leave(self, job: Job, fence: Fence) -> list[Action]:
        """Signal the job. All are requeued together, once the last has had its grace."""
        settings = self.config.defrag
        if not fence.signalled:
            # Marked first, so that a job that dies of the signal is known, whatever becomes of us.
            note = f"told to checkpoint, to make room for job {self.serves}"
            marks = replace(job.marks, moves=job.marks.moves + 1, warned=self.now, note=note)
            steps: list[Action] = [Assign(job, "", marks)] * (job.marks.warned < fence.since)
            steps.append(Warn(job, settings.signal.upper(), settings.signal_to))
            return steps + self._keep(replace(fence, signalled=self.now + 1))
        times = [other.signalled for other in self.others if self._in_place(other)]
        if min(times) and self.now >= max(times) + settings.grace:
            return [Requeue(job, f"it moves to make room for job {self.serves}")]
        return self._keep(fence)

    def _stay(self, job: Job, fence: Fence, warned: bool) -> list[Action]:
        """A job that was signalled may yet stop, and is then restarted where it was."""
        if warned and self.now <= job.marks.warned + 1 + self.config.defrag.grace:
            return self._aim_home(fence) or self._hold(fence)
        if not (warned or self.main) and self.now - fence.since < _SETTING_UP:
            return self._hold(fence)
        return self._close(fence, "its move is called off")

    def _aim_home(self, fence: Fence) -> list[Action]:
        others = (other.nodes for other in self.standing.values() if other.job != fence.job)
        taken = self.snapshot.reservations.spare_nodes.union(*others)
        home = fence.origin
        if fence.nodes == home or home & taken or self._unusable(home, [fence.job]):
            return []
        return self._keep(replace(fence, nodes=home))

    def _hold(self, fence: Fence) -> list[Action]:
        """Keep it up, without any node that has failed or that a recovery needs."""
        if fence.nodes.isdisjoint(self.lost):
            return self._keep(fence)
        return self._aim_home(fence) or self._close(fence, "its nodes are lost")

    def _keep(self, fence: Fence) -> list[Action]:
        self.standing[fence.job] = fence
        return keep(fence, self.snapshot.reservations.moves[fence.job], self.now, self.config)

    def _start(self, job: Job, fence: Fence, note: str) -> list[Action]:
        """Let the job into its fence, once all of that is free."""
        nodes, occupants = self.snapshot.nodes, self.snapshot.occupants
        if any(node in occupants or nodes[node].passed_over for node in fence.nodes):
            return []
        if job.reservation == fence.name and job.priority and not needs_nudge(job, self.now):
            return []
        marks = replace(job.marks, moved=self.now, note=note)
        assign = Assign(job, fence.name, marks, earliest(job, self.now))
        return [assign, *[Release(job)] * (job.priority == 0)]

    def _close(self, fence: Fence, why: str, wake: bool = False) -> list[Action]:
        """With `wake`, also spare the job the rest of Slurm's requeue delay."""
        del self.standing[fence.job]
        job, steps = self.snapshot.jobs.get(fence.job), list[Action]()
        if job and (job.on_nodes or job.state in QUEUED):
            start, marks = earliest(job, self.now) * wake, job.marks
            steps += [Release(job)] * (wake and job.priority == 0)
            inside = job.reservation == fence.name
            if fence is self.main and inside and why.endswith("in time"):
                marks = replace(marks, balked=True)
            elif marks.note.startswith("told to checkpoint") and not inside:
                marks = replace(marks, note=f"its move for job {self.serves} was called off")
            if start or inside or marks != job.marks:
                steps.append(Assign(job, "" if inside else job.reservation, marks, start))
        return [*steps, DropFence(fence, job, why)]
