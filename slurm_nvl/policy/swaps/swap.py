"""Whether a job's standbys can replace its nodes, and where that swap stands."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from slurm_nvl.model.causes import Cause, reason_for, traits_of
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.incident import Incident, Phase, incident_id
from slurm_nvl.model.protocol import KEEP_STEP, Died
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.reports import SLOW_PROBES, asks_for_a_drain, found_suspect, report_in
from slurm_nvl.model.rules import SUSPECT
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.model.swaps import Swaps
from slurm_nvl.policy.requests import granted
from slurm_nvl.policy.swaps.lineup import Lineup, joining, lineup_of, record_of

SWAP_TIME = 30  # seconds from the end of a job's steps, in which it must start another


def running_with_standbys(snapshot: Snapshot, config: Config) -> list[Job]:
    return [
        job
        for job in snapshot.jobs.values()
        if job.marks.standby and job.has_standbys and config.manages(job.partitions)
    ]


def can_lose(job: Job, node: str) -> bool:
    """Whether the node can be taken out of the job while that runs on."""
    return job.may_resize and not (job.batch and node == job.batch_host)


def find_swaps(
    snapshot: Snapshot, config: Config, failed: set[str], recovering: Collection[str]
) -> list[Incident]:
    """Return the swaps that are due or under way, except in the jobs that are `recovering`."""
    jobs = (job for job in running_with_standbys(snapshot, config) if job.id not in recovering)
    return [found for job in jobs if (found := Swap(job, snapshot, config, failed).incident())]


class Swap:
    def __init__(self, job: Job, snapshot: Snapshot, config: Config, failed: set[str]) -> None:
        self._job, self._snapshot, self._config = job, snapshot, config
        self._failed = failed
        self._record = record = record_of(job)
        self._now = int(snapshot.now)
        at_fault = record.origin - job.nodes | job.nodes & failed
        if job.exited:
            at_fault |= {name for name in job.nodes if snapshot.nodes[name].retiring}
        self._request = request = granted(job, snapshot, config)
        self._asked = request.cause if request else None
        self._named = {request.node} - at_fault - {""} if request else set()
        at_fault |= self._named
        self._new = sorted(at_fault.difference(record.left, record.leaving))
        self.nodes = frozenset({*record.leaving, *self._new})  # all that the job must leave
        # The step of a kept folder does no work, and ends only when the next one is due.
        self._old_steps = [s for s in job.steps if s.nodes & self.nodes and s.name != KEEP_STEP]

    @property
    def needs_a_requeue(self) -> bool:
        job, record = self._job, self._record
        if job.lost_its_script:
            return True
        if self._request and not self._request.node:
            return True
        if not self.nodes:
            return False
        script_has_ended = job.died is Died.SCRIPT
        overdue = not (self._new or record.awaits) and 0 < record.ends < self._now - SWAP_TIME
        return (
            script_has_ended
            or not self._work_would_start_again
            or bool(lineup_of(job, self._snapshot, self._new).unreplaced)
            or (overdue and self._old_steps_work)
            or any(map(self._ends_the_run, self.nodes))
            or (job.requeueable and not all(map(self._is_worth_waiting_for, self._unstoppable)))
        )

    @property
    def _work_would_start_again(self) -> bool:
        """Whether the runner or nvl-srun would start again what the failed nodes did.

        On a node of nvl-srun's or on a standby, any other step is taken for a monitor or a shell.
        """
        job = self._job
        if job.reruns_its_script or job.died is Died.STEP:
            return True
        covered = {node for step in job.steps if step.supervised for node in step.nodes}
        if covered:
            covered.update(lineup_of(job, self._snapshot).standbys)
        used = {node for step in self._old_steps if step.is_the_jobs for node in step.nodes}
        return used.intersection(self._new) <= covered

    def _ends_the_run(self, name: str) -> bool:
        """Whether the job has a dead node that it cannot lose, so that Slurm will end its run."""
        return name in self._job.nodes and not can_lose(self._job, name) and self._is_dead(name)

    def _is_dead(self, name: str) -> bool:
        """Whether it has failed, and the roll call has proved that nothing works there.

        One that an earlier swap has left does no harm by being away, so it gets time to return.
        """
        silence = self._snapshot.silences.get(name)
        if not (silence and silence.stopped and name in self._failed):
            return False
        return name not in self._record.left or silence.seconds >= self._config.recovery.silence

    @cached_property
    def _unstoppable(self) -> set[str]:
        """Return the nodes whose old tasks could work beside a step that started now."""
        doubted = set(self._record.awaits)
        if self._new or self._old_steps_work:
            working = set(lineup_of(self._job, self._snapshot).working)
            if self._old_steps_work or not working.isdisjoint(self._new):  # not just a standby
                doubted.update(working, *(step.nodes for step in self._old_steps))
        return set(filter(self._may_be_cut_off, doubted.difference(self._record.left)))

    def _may_be_cut_off(self, name: str) -> bool:
        """Whether Slurm cannot end its tasks, and they are not known to have stopped for good."""
        silence = self._snapshot.silences.get(name)
        if name not in self._job.nodes:  # Slurm has given up on it, so only a proof can still come
            return bool(silence and silence.may_work)
        return not self._is_dead(name) if silence else self._snapshot.nodes[name].silent

    def _is_worth_waiting_for(self, name: str) -> bool:
        """Whether it will answer, or be known to have stopped, within seconds.

        A requeue is safe beside any other node, as Slurm waits for that to end the old run.
        """
        silence = self._snapshot.silences.get(name)
        if not (silence and silence.may_work):
            return False
        return silence.seconds > 0 or name not in self._job.nodes

    @property
    def _old_steps_work(self) -> bool:
        """Whether no new step has followed the old ones, which Slurm lists long afterwards."""
        return any(step.number > self._newest_follower for step in self._old_steps)

    @cached_property
    def _newest_follower(self) -> int:
        """The number of the newest step that can have taken the place of an old one, or -1.

        It must be on a standby that has joined, as the job's other steps merely go on.
        """
        new = joining(
            self._job,
            self._snapshot,
            replace(self._record, leaving=(*self._record.leaving, *self._new)),
        )
        clear = (
            step for step in self._job.steps if step.is_the_jobs and step not in self._old_steps
        )
        return max((step.number for step in clear if step.nodes & new or not new), default=-1)

    def incident(self) -> Incident | None:
        """Return the swap's incident, or None if none is due. The job must need no requeue."""
        record, now = self._record, self._now
        self._record = replace(record, awaits=tuple(sorted(self._unstoppable)))
        if self._unstoppable:
            return self._open(Phase.SWAP_WAITING, self._new, ends=record.ends or now)
        if record.awaits:
            return self._open(Phase.SWAPPING, self._new, ends=now)
        if self._new and self._can_checkpoint_first():
            self._record = replace(record, told=(*record.told, *self._new))
            return self._open(Phase.SWAP_SIGNALLING, self._new, ends=0)
        if self._new:
            return self._open(Phase.SWAPPING, self._new, ends=now)
        if dead := [name for name in record.left if self._ends_the_run(name)]:
            # They are at fault once more, and the next pass finds that this needs a requeue.
            self._record = replace(record, left=tuple(n for n in record.left if n not in dead))
            return self._open(Phase.SWAPPING, dead, ends=now)
        if record.leaving:
            return self._under_way()
        if not any(self._is_doubtful(name) for name in self._job.nodes.difference(record.left)):
            return None
        lineup = lineup_of(self._job, self._snapshot)
        used = {node for step in self._job.steps for node in step.nodes}
        idle = [n for n in lineup.standbys if self._snapshot.nodes[n].retiring and n not in used]
        if idle:
            return self._open(Phase.SWAPPING, idle, ends=now)
        if any(map(self._may_be_cut_off, lineup.working)):
            return None
        for node in lineup.working:
            if self._is_worth_leaving(node, lineup):
                self._record = replace(record, told=(*record.told, node))
                return self._open(Phase.SWAP_SIGNALLING, [node], ends=0)
        return None

    def _can_checkpoint_first(self) -> bool:
        """Return whether the job has asked to leave a node while it still works."""
        job, works = self._job, self._asked and traits_of(self._asked).checkpoints
        if not (works and self.nodes == self._named and job.marks.signal):
            return False
        return bool(self._config.recovery.checkpoint_wait) and self._may_signal_for(*self._named)

    def _may_signal_for(self, name: str) -> bool:
        """Whether every step would start again, as the signal goes to all and may end them."""
        steps = [step for step in self._job.steps if step.is_the_jobs]
        if any(step.supervised for step in steps):
            return all(step.supervised and name in step.nodes for step in steps)
        return bool(steps) and self._job.reruns_its_script

    def _under_way(self) -> Incident:
        record, now = self._record, self._now
        if not record.ends:
            if self._old_steps_work:
                return self._in(Phase.SWAP_SIGNALLING, record, record.opened + SWAP_TIME)
            return self._open(Phase.SWAPPING, [], ends=now)  # a signal now could kill the next step
        if self._old_steps_work:
            if now < record.ends:
                return self._in(Phase.SWAP_CHECKPOINTING, record, record.ends)
            return self._in(Phase.SWAPPING, record, record.ends + SWAP_TIME)
        # With no step at work the script may be about to fail, and only an open swap says why.
        settled = record.ends + self._config.recovery.fault_grace
        if self._newest_follower < 0 and now < settled:
            return self._in(Phase.SWAPPING, record, settled)
        return self._in(Phase.SWAP_CLOSING, record, record.ends + SWAP_TIME)

    def _is_doubtful(self, name: str) -> bool:
        node = self._snapshot.nodes[name]
        slow = report_in(node.comment, SUSPECT) == SLOW_PROBES
        return node.retiring or (found_suspect(node.comment) and not slow)

    def _is_worth_leaving(self, name: str, lineup: Lineup) -> bool:
        """Whether to leave a node that works: only for a better one, and with a checkpoint."""
        job, nodes, standby = self._job, self._snapshot.nodes, lineup.standby_for(name)
        if not (job.marks.signal and self._config.recovery.checkpoint_wait) or job.exited:
            return False
        if not (standby and self._is_doubtful(name)) or self._is_doubtful(standby):
            return False
        if not nodes[standby].healthy or asks_for_a_drain(nodes[standby].comment):
            return False
        if not self._may_signal_for(name):
            return False
        suspects = sum(found_suspect(nodes[n].comment) for n in self._snapshot.rack_of[name].nodes)
        return nodes[name].retiring or suspects <= self._config.guardrails.drains_per_rack

    def _open(self, phase: Phase, nodes: list[str], ends: int) -> Incident:
        record, now = self._record, self._now
        leaving, opened = (*record.leaving, *nodes), record.opened or now
        record = replace(record, leaving=leaving, opened=opened, ends=ends)
        return self._in(phase, record, now + SWAP_TIME)

    def _in(self, phase: Phase, record: Swaps, deadline: float) -> Incident:
        nodes = frozenset(record.leaving)
        code = ReasonCode.NODE_DOUBTFUL if nodes <= set(record.told) else ReasonCode.NODE_FAILED
        cause, reason = Cause.NODE_FAULT, Reason(code, fold(nodes))
        if self._asked and nodes == self._named:
            cause, reason = self._asked, reason_for(self._asked, fold(nodes))
        return Incident(
            incident_id(self._job.id, record.opened),
            cause,
            phase,
            deadline,
            reason,
            self._job.id,
            (self._job,),
            nodes,
            swaps=record,
        )
