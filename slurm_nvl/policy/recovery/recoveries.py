"""Where each recovery stands, and which nodes its fence should have."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from slurm_nvl.model.causes import Cause, reason_for, traits_of
from slurm_nvl.model.fence import PREFIX, Fence
from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.incident import Eviction, Incident, Phase, incident_id
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import QUEUED, SHORT, Job, Snapshot
from slurm_nvl.policy.job_end import Exit, JobEnd, Move, Stage, Verdict, decide
from slurm_nvl.policy.loops import is_counted
from slurm_nvl.policy.recovery import evacuations, refusals
from slurm_nvl.policy.recovery.placement import Pool, kept_to_the_end
from slurm_nvl.policy.recovery.relaunches import needs_a_relaunch
from slurm_nvl.policy.recovery.successors import released_by
from slurm_nvl.policy.requests import granted
from slurm_nvl.policy.restart import keep, old_run_may_work, restart_obstacle, shows_trouble
from slurm_nvl.policy.spares.lending import is_borrower, is_test
from slurm_nvl.policy.swaps.swap import Swap, running_with_standbys
from slurm_nvl.policy.time_left import restart_limit, time_left, with_run_of

_FAILED = ("FAILED", "NODE_FAIL")
_NOT_YET_REQUEUED = ("RUNNING", *_FAILED)
_LIMIT_SETTLES = 5  # seconds after a requeue by which Slurm's reason for the job is a fresh one


def find_recoveries(
    snapshot: Snapshot, config: Config, failed: set[str], history: History
) -> list[Incident]:
    """Return the recoveries, in the order in which their steps are to be taken."""
    fences = snapshot.reservations.fences
    orphans = [_orphan(fence) for fence in fences.values() if fence.job not in snapshot.jobs]
    evacuees = evacuations.evacuees(snapshot, config)
    groups = _affected_jobs(snapshot, config, failed, evacuees)
    if not groups:
        return orphans
    pool = Pool(snapshot, config, failed)
    leaving = {job.id for job in evacuees}
    recoveries = [
        _Recovery(jobs, snapshot, config, failed, pool, history, leaving) for jobs in groups
    ]
    # The most deserving job has the first choice of replacements, and an evacuation the last.
    recoveries.sort(key=lambda each: (each.is_optional, each.lead.rank))
    found = list(filter(None, (each.incident() for each in recoveries)))

    def gives_nodes_up(incident: Incident) -> bool:
        kept = {node for fence in incident.fences for node in fence.nodes}
        return any(fences[job.id].nodes - kept for job in incident.jobs if job.id in fences)

    # Fences cannot overlap, so the one that gives a node up goes before the one that takes it.
    return orphans + sorted(found, key=gives_nodes_up, reverse=True)


def _orphan(fence: Fence) -> Incident:
    return Incident(
        incident_id(fence.job, fence.opened or fence.since),
        fence.asked or (Cause.NODE_FAULT if fence.failed else Cause.JOB_FAILURE),
        Phase.CLOSING,
        fence.until,
        Reason(ReasonCode.JOB_UNKNOWN),
        fence.job,
        failed=fence.failed,
    )


def _affected_jobs(
    snapshot: Snapshot, config: Config, failed: set[str], evacuees: list[Job]
) -> list[list[Job]]:
    """Return the jobs to recover, grouping a heterogeneous job's parts, which restart together."""
    jobs, fences = snapshot.jobs.values(), snapshot.reservations.fences
    hit = [job for node in failed for job in snapshot.occupants.get(node, ())]
    hit += [job for job in jobs if job.lost_its_script and job.batch_host in snapshot.rack_of]
    for job in jobs:
        died = (job.exited and job.on_nodes) or _is_revivable(job, snapshot, config)
        if died and (not job.nodes.isdisjoint(failed) or _retiring(job.nodes, snapshot)):
            hit.append(job)
    hit += [job for job in jobs if job.request and granted(job, snapshot, config)]
    hit += [job for job in jobs if needs_a_relaunch(job, snapshot, config)]
    hit = [job for job in hit if config.manages(job.partitions) and not job.has_standbys]
    hit = [job for job in hit if not is_test(job, config)]
    for job in running_with_standbys(snapshot, config):
        if Swap(job, snapshot, config, failed).needs_a_requeue:
            hit.append(job)
    hit += evacuees
    hit += [job for job in jobs if job.id in fences or _still_changed(job, snapshot)]
    groups: dict[str, list[Job]] = {job.het_leader or job.id: [] for job in hit}
    for job in jobs if groups else ():
        if (leader := job.het_leader or job.id) in groups:
            groups[leader].append(job)
    return [sorted(group, key=lambda job: int(job.id)) for group in groups.values()]


def _retiring(names: Iterable[str], snapshot: Snapshot) -> set[str]:
    """Return the retiring nodes. They are to blame for a dead job, even if another works on."""
    return {name for name in names if name in snapshot.rack_of and snapshot.nodes[name].retiring}


def _is_revivable(job: Job, snapshot: Snapshot, config: Config) -> bool:
    """Return whether a job with no fence is to be requeued from FAILED, if a node is at fault."""
    if job.state != "FAILED":
        return False
    end = JobEnd(Stage.ENDED, Exit.FAILED, snapshot.now - job.started, verdict=Verdict.IN_TROUBLE)
    return decide(end, config.recovery.fault_grace).move is Move.REQUEUE


def _still_changed(job: Job, snapshot: Snapshot) -> bool:
    """Whether the job is owed its site reservation or time limit, even if its fence expired."""
    changed = job.marks.home or (job.marks.limit and job.id not in snapshot.reservations.moves)
    return bool(changed) and not job.ended


class _Recovery:
    def __init__(
        self,
        jobs: list[Job],
        snapshot: Snapshot,
        config: Config,
        failed: set[str],
        pool: Pool,
        history: History,
        evacuees: set[str],
    ) -> None:
        self.jobs, self.lead, self.pool = jobs, jobs[0], pool
        self.snapshot, self.config, self.now = snapshot, config, int(snapshot.now)
        self.reserved = snapshot.reservations
        self.fences = {
            j.id: self.reserved.fences[j.id] for j in jobs if j.id in self.reserved.fences
        }
        completing = any(job.state == "COMPLETING" for job in jobs)
        self.state = "COMPLETING" if completing else self.lead.state
        self.asked, self.named = self._request()
        self.blamed = self._blamed(failed)
        # A fault comes before a request, as the job then has a right to a replacement.
        if self.blamed - (self.named - failed):
            self.asked = None
        self.blamed |= self.named
        if self._is_its_own_doing(failed):
            self.asked, self.named = Cause.OWNER, self.blamed
        self.let_in = self.state in QUEUED and self.lead.reservation == PREFIX + self.lead.id
        self.relaunched = (self.let_in and is_counted(self.lead)) or any(
            needs_a_relaunch(job, snapshot, config) for job in jobs
        )
        committed = any(evacuations.is_committed(job, self.fences.get(job.id)) for job in jobs)
        is_needed = bool(self.blamed or self.asked or self.relaunched or committed)
        # An evacuation that has not disturbed the job yet, and so can still be left undone.
        self.is_optional = not is_needed and any(job.id in evacuees for job in jobs)
        self.evacuates, self.is_due = committed or self.is_optional, is_needed or self.is_optional
        self.start_was_lost = self.lead.id in history.lost_starts
        self.refused = refusals.of_this_run(self.lead, history, config)

        fences, settings = self.fences.values(), config.recovery
        self.since = min((fence.since for fence in fences), default=self.now)
        opened = (fence.opened or fence.since for fence in fences)
        self.opened = min(opened, default=self.refused.since or self.now)
        # The clock for giving up stands until the job is requeued, and while it has a known wait.
        late = self.now - self.since > settings.give_up_after / 2
        self.guests_leave_by = self.opened + settings.fault_grace + SHORT
        waits = self.state in _NOT_YET_REQUEUED or self.start_was_lost
        if late and self.is_due and (waits or self._awaits_a_guest()):
            self.since = self.now
        self.grace_ends = self.since + settings.fault_grace
        self.gives_up_at = self.since + settings.give_up_after

    def incident(self) -> Incident | None:
        if self.is_optional:
            return self._beginning_to_evacuate()
        if self._is_launching():
            return self._fenced(Phase.LAUNCHING, math.inf)
        if outcome := self._outcome():
            return self._closing(outcome)
        now, ending = self.snapshot.now, self.state == "COMPLETING"
        # The nodes' epilogs wait to see the fence, so it stays while they may be looking.
        epilogs_wait = ending and now < self.grace_ends
        if obstacle := self._obstacle():
            if epilogs_wait:
                return self._fenced(Phase.STOPPING, self.grace_ends)
            return self._closing(obstacle)
        if not self.is_due:
            return self._with_no_node_to_blame()
        if ending and (now > self.gives_up_at or self._gets_no_fence()):
            if epilogs_wait:
                return self._fenced(Phase.STOPPING, self.grace_ends)
            return self._fenced_failed_nodes_only()
        if now > self.gives_up_at:
            limit = self.config.recovery.give_up_after
            return self._closing(Reason(ReasonCode.RESTART_TIMED_OUT, limit), skip_delay=True)
        if self._blocked_by_limit():
            return self._closing(Reason(ReasonCode.LIMIT_REACHED, self.lead.reason))
        if reason := self._asks_too_much():
            return self._closing(reason, skip_delay=True)
        return self._restarting()

    def _is_launching(self) -> bool:
        """Whether the job has its new nodes, on which its launch may still fail.

        Slurm shows it RUNNING during its Prologs, and frees all of its nodes if one of those fails.
        """
        in_prolog = self.state == "RUNNING" and self.lead.in_prolog
        return self.state == "CONFIGURING" or (in_prolog and bool(self.fences) and not self.is_due)

    def _beginning_to_evacuate(self) -> Incident | None:
        """Fence the job's new nodes, and disturb it only once Slurm shows them held and free."""
        self.since = self.now
        refused = self.refused.fence_given_up or self._obstacle()
        fences, short = ((), True) if refused else self._place()
        if short or not fences:
            why = Reason(ReasonCode.CALLED_OFF if refused else ReasonCode.NO_ROOM)
            return self._closing(why) if self.fences else None
        new = {node for fence in fences for node in fence.nodes - fence.origin}
        old = {job: (fence.nodes, fence.evacuates) for job, fence in self.fences.items()}
        is_held = old == {fence.job: (fence.nodes, True) for fence in fences}
        if not is_held or any(self.snapshot.nodes[node].passed_over for node in new):
            deadline = self.now + self.config.recovery.give_up_after
            return self._in(Phase.PREPARING, deadline, fences=fences)
        return self._in(*self._before_requeue(fences), fences=fences)

    def _awaits_a_guest(self) -> bool:
        """Whether its fence has a replacement on which another job is soon to end."""
        new = (node for fence in self.fences.values() for node in fence.nodes - fence.origin)
        guests = [job for node in new for job in self.snapshot.occupants.get(node, ())]
        is_short = (job not in self.jobs and job.due <= self.guests_leave_by for job in guests)
        return self.now < self.guests_leave_by and any(is_short)

    def _request(self) -> tuple[Cause | None, frozenset[str]]:
        """Return the cause of the request that this is for, if any, and the node that it names."""
        for job in self.jobs:
            if request := granted(job, self.snapshot, self.config):
                return request.cause, frozenset({request.node} - {""})
        for fence in self.fences.values() if self.state in ("COMPLETING", *QUEUED) else ():
            if fence.asked:
                return fence.asked, fence.failed
        return None, frozenset()

    def _is_its_own_doing(self, failed: set[str]) -> bool:
        """Whether a job with standbys has shrunk itself, or has ended in a swap that it asked for.

        With no node in trouble that is a request, or it would win the job a whole new time limit.
        """
        job = self.lead
        if self.asked or not (self.blamed and job.has_standbys) or job.lost_its_script:
            return False
        if any(fence.failed and not fence.asked for fence in self.fences.values()):
            return False
        return not any(node in failed or shows_trouble(node, self.snapshot) for node in self.blamed)

    def _blocked_by_limit(self) -> bool:
        """Whether a limit keeps it from starting. Its nodes would then idle, maybe for days."""
        settled = self.now > self.lead.submitted + _LIMIT_SETTLES
        return self.let_in and settled and self.lead.waits_on_limit

    def _asks_too_much(self) -> Reason | None:
        """Return why a request would get more than the job had, as a fence jumps the queue."""
        if not (self.asked and self.state in QUEUED) or self._old_run_may_work():
            return None
        for job in self.jobs:
            if fence := self.fences.get(job.id):
                if job.size > len(fence.origin):
                    return Reason(ReasonCode.JOB_GREW)
                if not self.let_in and time_left(fence, self.now) < 60:
                    return Reason(ReasonCode.TIME_USED)
        return None

    def _outcome(self) -> Reason | None:
        """Why there is nothing left to recover, if that is so."""
        if self.lead.on_nodes and not (self.is_due and self.state == "RUNNING"):
            return Reason(ReasonCode.RUNNING)
        if self.state not in ("COMPLETING", *QUEUED, *_NOT_YET_REQUEUED):
            return Reason(ReasonCode.JOB_STATE, self.state)
        held = (job.held_on_purpose and not job.at_requeue_limit for job in self.jobs)
        if self.state in QUEUED and any(held):
            return Reason(ReasonCode.HELD)
        return None

    def _obstacle(self) -> Reason | None:
        if self.refused.requeue_given_up and self.state in _NOT_YET_REQUEUED and self.is_due:
            return Reason(ReasonCode.REQUEUE_REFUSED)
        ended = self.state in _FAILED and self.blamed
        if ended and (successor := released_by(self.lead, self.snapshot)):
            return Reason(ReasonCode.SUCCESSOR_RELEASED, successor.handle)
        return restart_obstacle(self.lead, self.config)

    def _with_no_node_to_blame(self) -> Incident:
        deadline = self.gives_up_at if self.state == "COMPLETING" else self.grace_ends
        evicted = self.state in QUEUED and is_borrower(self.lead, self.config)
        if not self.fences or self.snapshot.now >= deadline or evicted:
            return self._closing(Reason(ReasonCode.NO_FAULT))
        if self.snapshot.now < self.grace_ends:
            return self._fenced(Phase.AWAITING_VERDICT, self.grace_ends)
        ending = {node for job in self.jobs for node in job.nodes}
        if any(shows_trouble(node, self.snapshot) for node in ending):
            return self._fenced(Phase.AWAITING_VERDICT, deadline)
        # A task that ignores SIGTERM must not keep the job's other nodes from the next job.
        fences = (replace(f, nodes=f.nodes & ending or f.nodes) for f in self.fences.values())
        return self._in(Phase.AWAITING_VERDICT, deadline, fences=tuple(fences))

    def _restarting(self) -> Incident:
        if self.state in _NOT_YET_REQUEUED and self.refused.fence_given_up:
            unfenced = self._fenced(Phase.REQUEUEING_UNFENCED, self._requeue_deadline())
            return replace(unfenced, reason=Reason(ReasonCode.FENCE_REFUSED, fold(self.blamed)))
        fences, short = self._place()
        if self.state in _NOT_YET_REQUEUED:
            phase, deadline = self._before_requeue(fences)
        elif self.state == "COMPLETING":
            phase, deadline = Phase.STOPPING, self.gives_up_at
            if not fences:
                return self._fenced_without_room(phase)
        elif not fences:
            if self._old_run_may_work():
                return self._fenced_without_room(Phase.AWAITING_NODES)
            return self._closing(Reason(ReasonCode.NOTHING_TO_KEEP), skip_delay=True)
        else:
            phase, deadline = Phase.AWAITING_NODES, self.gives_up_at
        evictions = self._evictions(fences)
        if phase is Phase.AWAITING_NODES and not evictions and self._may_start(fences, short):
            phase = Phase.STARTING
        short = short and bool(fences)
        return self._in(phase, deadline, fences=fences, evictions=evictions, short=short)

    def _before_requeue(self, fences: tuple[Fence, ...]) -> tuple[Phase, float]:
        """Return the phase and deadline: a job that can checkpoint is signalled, and given time."""
        job, wait = self.lead, self.config.recovery.checkpoint_wait
        has_script = job.state == "RUNNING" and not job.lost_its_script
        # No checkpoint can be finished by a job that hangs, or that has a dead node.
        can_checkpoint = traits_of(self.asked or Cause.NODE_FAULT).checkpoints
        works = has_script and can_checkpoint and self.blamed.isdisjoint(self.snapshot.silences)
        if job.marks.signal and wait and works and fences and fences[0].job == job.id:
            signalled = fences[0].signalled
            if not signalled and self.now < self.since + wait:
                return Phase.SIGNALLING, self.since + wait
            if self.now < signalled + wait:
                return Phase.CHECKPOINTING, signalled + wait
        return Phase.REQUEUEING, self._requeue_deadline()

    def _requeue_deadline(self) -> float:
        return self.refused.deadline or self.gives_up_at

    def _place(self) -> tuple[tuple[Fence, ...], bool]:
        """Claim nodes from the pool. Return the fences, and whether too few of theirs are free."""
        if self._gets_no_fence():
            return (), False
        fences, short = [], False
        for job in self.jobs:
            origin, old = self._origin(job), self.fences.get(job.id)
            if not origin <= self.snapshot.rack_of.keys():
                continue  # a component that ran outside the racks
            limit = restart_limit(job, self._fence(job, origin), self.snapshot)
            as_restarted = replace(job, time_limit=limit)
            fenced = old.nodes if old else frozenset()
            placed = self._nodes_for(as_restarted, origin, fenced)
            if placed is None and self.is_optional:
                return (), True
            short = short or placed is None
            if placed is None and not self.asked:
                patient = replace(as_restarted, excluded=job.excluded | self.blamed)
                placed = self.pool.place(patient, origin, fenced, self.guests_leave_by)
            nodes = placed or self.pool.survivors(as_restarted, origin)
            self.pool.claim(job.id, nodes)
            if nodes:
                fences.append(self._fence(job, nodes))
        return tuple(fences), short

    def _nodes_for(
        self, job: Job, origin: frozenset[str], fenced: frozenset[str]
    ) -> frozenset[str] | None:
        """Choose the job's nodes. A request evicts no one, and reuses its named node if need be.

        Nor does an evacuation evict, as its job can run on.
        """
        barred = job.excluded
        if self.is_optional:
            barred |= self.snapshot.occupants.keys() - origin
        elif self.asked and not self.config.stalls.evict_borrowers:
            taken = self.snapshot.occupants.items()
            barred |= {n for n, jobs in taken if not is_test(jobs[0], self.config)} - origin
        placed = self.pool.place(replace(job, excluded=barred | self.blamed), origin, fenced)
        if placed is None and self.named:
            return self.pool.place(replace(job, excluded=barred), origin, fenced)
        return placed

    def _fence(self, job: Job, nodes: frozenset[str]) -> Fence:
        overlap = bool(self.reserved.home_of(job) or self.reserved.partly_reserved)
        new = Fence(job.id, job.user, nodes, nodes, since=0, until=0, overlap=overlap)
        old, origin = self.fences.get(job.id, new), self._origin(job)
        return replace(
            with_run_of(job, old) if job.on_nodes else old,
            nodes=nodes,
            origin=origin,
            since=self.since,
            failed=self.blamed,
            asked=self.asked,
            evacuates=self.evacuates,
            opened=self.opened if self.opened < self.since else 0,
            signalled=old.signalled if old.origin == origin else 0,
        )

    def _evictions(self, fences: tuple[Fence, ...]) -> tuple[Eviction, ...]:
        found: dict[str, Eviction] = {}
        for fence in fences:
            job = self.snapshot.jobs[fence.job]
            for borrower in self.pool.borrowers_on(
                fence.nodes - kept_to_the_end(job, fence.origin), job
            ):
                found[borrower.id] = Eviction(borrower, job)
        return tuple(found.values())

    def _may_start(self, fences: tuple[Fence, ...], short: bool) -> bool:
        """Whether Slurm's best choice, with the job let into its fence, is to start it there.

        A job that lacks nodes is let in too, so that it is first in line for any that come free.
        One whose fence overlaps the site's reservations is not, as that would open all of them.
        Nor is one that has asked for its restart, as no user may put a job ahead of the queue.
        """
        if self._old_run_may_work() or (short and self.asked):
            return False
        if any(keep(fence, self.fences.get(fence.job), self.now, self.config) for fence in fences):
            return False  # the fence is written first
        nodes = {node for fence in fences for node in fence.nodes}
        return not (
            any(self.snapshot.nodes[node].passed_over for node in nodes)
            or nodes & (self.reserved.spare_nodes | self.reserved.guarded_nodes)
            or (short and any(fence.overlap for fence in fences))
            or (short and any(map(self.reserved.home_of, self.jobs)))
        )

    def _old_run_may_work(self) -> bool:
        cut_off = (old_run_may_work(fence, self.snapshot) for fence in self.fences.values())
        return self.start_was_lost or any(cut_off)

    def _origin(self, job: Job) -> frozenset[str]:
        """The nodes of the run that this recovery is about."""
        fence = self.fences.get(job.id)
        if job.on_nodes:
            return job.ran_on
        if not fence and _is_revivable(job, self.snapshot, self.config):
            return job.ran_on
        ran_since = fence and job.state in _FAILED and not job.nodes <= fence.origin
        return fence.origin if fence and not ran_since else frozenset()

    def _blamed(self, failed: set[str]) -> frozenset[str]:
        origin = {node for job in self.jobs for node in self._origin(job)}
        origin &= self.snapshot.rack_of.keys()
        # An earlier swap has dealt with these, unless the script has since died on one.
        dead_host = self.lead.batch_host if self.lead.lost_its_script else ""
        origin -= set(self.lead.swaps.left) - {dead_host}
        # Slurm takes a job's batch host away only when that is down, even if it is back by now.
        blamed = origin & (failed | {job.batch_host for job in self.jobs if job.lost_its_script})
        if self.lead.has_standbys:
            blamed |= origin & Swap(self.lead, self.snapshot, self.config, failed).nodes
        if not self.lead.on_nodes or any(job.exited for job in self.jobs):
            blamed |= _retiring(origin, self.snapshot)
        if not self.lead.on_nodes:
            blamed |= {node for node in origin if self.snapshot.nodes[node].failed_to_launch}
        if self.state in ("COMPLETING", *QUEUED):  # a quick repair does not undo the requeue
            blamed = blamed.union(*(fence.failed for fence in self.fences.values()))
            blamed |= origin.intersection(self.lead.marks.swaps.leaving)  # it has requeued itself
        return frozenset(blamed)

    def _gets_no_fence(self) -> bool:
        """Whether it is a borrower, is in a maintenance window, or names the failed node in -w."""
        if any(job.required & self.blamed for job in self.jobs):
            return True
        names = (name for job in self.jobs for name in self.reserved.home_of(job).split(","))
        homes = map(self.reserved.foreign.get, names)
        borrows = is_borrower(self.lead, self.config) and not self.evacuates
        return borrows or any(h and h.maintenance for h in homes)

    def _fenced(self, phase: Phase, deadline: float) -> Incident:
        return self._in(phase, deadline, fences=tuple(self.fences.values()))

    def _fenced_without_room(self, phase: Phase) -> Incident:
        """Keep the fences as the recovery's record, but on no node that another job has won."""
        fences = []
        for fence in self.fences.values():
            left = self.pool.not_won_by_others(fence.nodes, fence.job)
            old_nodes = self.pool.not_won_by_others(fence.origin, fence.job)
            fences.append(replace(fence, nodes=left or old_nodes or fence.nodes))
        return self._in(phase, self.gives_up_at, fences=tuple(fences))

    def _fenced_failed_nodes_only(self) -> Incident:
        """Fence only the failed nodes: if the job ends FAILED, only its fence remembers why.

        A fence must have some node, and no other may have it too. With none that has failed, it
        gets those on which the job is still ending, and so frees its replacements.
        """
        ending, fences = {node for job in self.jobs for node in job.nodes}, []
        for fence in self.fences.values():
            own = self.pool.not_won_by_others(fence.origin, fence.job)
            nodes = own & self.blamed or own & ending or own or fence.nodes
            fences.append(replace(fence, nodes=nodes, failed=self.blamed))
        return self._in(Phase.STOPPING, math.inf, fences=tuple(fences))

    def _closing(self, reason: Reason, skip_delay: bool = False) -> Incident:
        """Return the closing incident. If Slurm refuses its steps, the fence expires by itself."""
        expiry = max((fence.until for fence in self.fences.values()), default=self.now)
        return replace(self._in(Phase.CLOSING, expiry, skip_delay=skip_delay), reason=reason)

    def _in(self, phase: Phase, deadline: float, **fields: Any) -> Incident:
        cause, reason = Cause.JOB_FAILURE, Reason(ReasonCode.JOB_FAILED)
        if self.asked:
            cause, reason = self.asked, reason_for(self.asked, fold(self.named))
        elif self.blamed:
            cause, reason = Cause.NODE_FAULT, Reason(ReasonCode.NODE_FAILED, fold(self.blamed))
        elif self.relaunched:
            reason = Reason(ReasonCode.LAUNCH_FAILED)
        elif self.evacuates or any(fence.evacuates for fence in self.fences.values()):
            cause, reason = Cause.EVACUATION, reason_for(Cause.EVACUATION)
        elif done := [fence.asked for fence in self.fences.values() if fence.asked]:
            cause = done[0]
        elif any(fence.failed for fence in self.fences.values()):
            cause = Cause.NODE_FAULT  # it has left that node behind
        return Incident(
            incident_id(self.lead.id, self.opened),
            cause,
            phase,
            deadline,
            reason,
            self.lead.id,
            tuple(self.jobs),
            self.blamed,
            start_was_lost=self.start_was_lost,
            **fields,
        )
