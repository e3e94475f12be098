"""Which nodes have failed, and taking them out of service."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

from slurm_nvl.model.actions import Action, ClearReport, Drain, Plan, SetDown, Trip
from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import (
    LOST_BY_SLURM,
    MISSES_THE_ROLL_CALL,
    SILENT_SINCE_FAILURE,
    Fault,
    fault_in,
    report_in,
)
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import REASON_PREFIX, Node, Snapshot
from slurm_nvl.model.spans import HOUR
from slurm_nvl.policy.drains import retirements
from slurm_nvl.policy.drains.closures import Closures
from slurm_nvl.policy.drains.guardrails import Guardrails
from slurm_nvl.policy.drains.restartable import would_restart
from slurm_nvl.policy.restart import MISSED_WITHIN, missed_by


def plan_drains(
    snapshot: Snapshot,
    config: Config,
    history: History,
    plan: Plan,
    racks: Collection[Rack] | None = None,
) -> set[str]:
    """Add drains to the plan, or else the breaker's trip.

    Return every node of `racks` (by default, all) that counts as failed, drained just now or not.
    A retiring node counts once no job works there.
    """
    drains = _Drains(snapshot, config, history, plan)
    for rack in snapshot.racks if racks is None else racks:
        drains.plan_rack(rack)
    drains.plan_retirements()
    guardrails, now = drains.guardrails, snapshot.now
    plan.alerts |= {f"rack {rack}": text for rack, text in guardrails.incidents.items()}
    plan.waits = guardrails.settling or drains.awaits_a_silence
    if crowd := [name for name, silence in snapshot.silences.items() if silence.in_a_crowd]:
        plan.alerts["silent"] = (
            f"{brief(crowd)} fell silent together, which points at the network: "
            "they are left to Slurm's own time-out"
        )
    for since in history.complaining.values():
        plan.run_again_at(since + config.guardrails.settle, now)
    for fence in snapshot.reservations.fences.values():
        plan.run_again_at(fence.since + config.recovery.fault_grace, now)
        plan.run_again_at(fence.since + config.recovery.stuck_after, now)
    for name in drains.failed.intersection(drains.recovering_for):
        plan.run_again_at(missed_by(snapshot.nodes[name]), now)
    if breach := guardrails.breach() or drains.closures.breach():
        plan.stop(Trip(breach, code=ReasonCode.CAP_EXCEEDED))
    return drains.failed


class _Drains:
    def __init__(self, snapshot: Snapshot, config: Config, history: History, plan: Plan) -> None:
        self.snapshot, self.config, self.plan = snapshot, config, plan
        self.guardrails = Guardrails(config.guardrails, history, snapshot.now)
        self.returned = history.returned
        self.closures = Closures(snapshot, config.guardrails, plan)
        self.failed: set[str] = set()
        self.awaits_a_silence = False  # to end, or to have lasted long enough
        self.retiring: dict[Node, str] = {}  # new ones that their racks' caps admit
        fences = snapshot.reservations.fences.values()
        # For each node of a run that is being recovered: for how long, in seconds.
        self.recovering_for = {n: snapshot.now - f.since for f in fences for n in f.origin}
        # Of those, the nodes of runs whose end nothing explains so far.
        self.under_suspicion = {n for f in fences if not f.has_a_cause for n in f.origin}

    def plan_rack(self, rack: Rack) -> None:
        nodes = [self.snapshot.nodes[name] for name in rack.nodes]
        nodes = [node for node in nodes if self.config.manages(node.partitions)]
        self.failed |= {
            node.name
            for node in nodes
            if node.failed or (node.reason and retirements.is_over(node, self.snapshot))
        }
        faults = {node: fault for node in nodes if (fault := self._fault(node))}
        through_rack = self.closures.blame(rack, nodes)
        new = {
            node: fault
            for node, fault in faults.items()
            if node not in through_rack and self._needs_admission(node)
        }
        admitted = self.guardrails.admit(rack.name, nodes, new)
        self.failed |= {node.name for node in faults if node in admitted or node not in new}
        asking = retirements.reported_retirements(nodes)
        asking = {node: cause for node, cause in asking.items() if node not in faults}
        failing = sum(map(_may_drain, admitted))
        self.retiring |= self.guardrails.admit_retiring(rack.name, nodes, asking, failing)
        for node in nodes:
            troubled = node.name in self.failed or node.comment or node in faults
            if troubled and node not in through_rack:
                self.plan.add(*self._steps(node, new.get(node), node in admitted))

    def plan_retirements(self) -> None:
        if not self.retiring:
            return
        if cap := self.guardrails.cap_against_retiring(len(self.retiring)):
            names = brief(node.name for node in self.retiring)
            self.plan.alerts["retiring"] = f"not draining {names}, which ask to retire: over {cap}"
            # The hourly cap has room again when a drain leaves its count.
            for times in self.guardrails.history.drains.values():
                self.plan.run_again_at(max(times) + HOUR, self.snapshot.now)
        else:
            self.failed |= retirements.begin(self.retiring, self.snapshot, self.plan)

    def _needs_admission(self, node: Node) -> bool:
        """Whether a node's fault counts against the guardrails.

        It does if we would drain the node. It also does if someone else has drained it and it has
        a job: we would restart that job, which a site's health check gone wrong must not make us
        do all over the cluster.
        """
        if node.retiring:
            return node.name not in self.failed
        return _may_drain(node) or (self._busy(node) and node.name not in self.failed)

    def _steps(self, node: Node, new_fault: Fault | None, admitted: bool) -> list[Action]:
        if new_fault and _may_drain(node):
            if not admitted:
                return []
            return [Drain(node, REASON_PREFIX + new_fault.text, code=ReasonCode.NODE_FAILED)]
        if node.retiring and node.name in self.failed:
            return [retirements.finish(node)]
        if report_in(node.comment) and (node.drained_by_us or not self._busy(node)):
            return [ClearReport(node, code=ReasonCode.ALREADY_OUT)]
        if node.name in self.failed and self._stuck(node):
            return [SetDown(node, code=ReasonCode.NODE_STUCK)]
        return []

    def _busy(self, node: Node) -> bool:
        had_a_job = node.name in self.recovering_for or node.name in self._taken_from_jobs
        return had_a_job or node.name in self.snapshot.occupants

    @cached_property
    def _taken_from_jobs(self) -> set[str]:
        return {node for job in self.snapshot.jobs.values() for node in job.lost_nodes}

    def _stuck(self, node: Node) -> bool:
        """Whether to set a failed node down, so that Slurm no longer waits for it to end its job.

        One that answers has had SIGKILL by `stuck_after`. One that does not may never have heard
        of the requeue, so without proof that its tasks have stopped it is left to Slurm.
        """
        if not node.completing or node.name in self.snapshot.occupants:
            return False
        if silence := self.snapshot.silences.get(node.name):
            return silence.stopped and node.name in self.recovering_for
        waited = self.recovering_for.get(node.name, 0)
        return not node.silent and waited >= self.config.recovery.stuck_after

    def _is_dead(self, node: Node) -> bool:
        """Whether the roll call finds it dead. Slurm is left those with no job we would restart."""
        silence = self.snapshot.silences.get(node.name)
        if not silence or silence.in_a_crowd or not self._busy(node) or "down" in node.states:
            return False
        if not would_restart(node, self.snapshot, self.config):
            return False
        if self.snapshot.now < self.returned.get(node.name, 0) + MISSED_WITHIN:
            self.awaits_a_silence = True  # it has just been resumed, and may answer the next call
            return False
        jobs = self.snapshot.occupants.get(node.name, ())
        # A recovery's old nodes may have gone to other jobs, which have lost nothing.
        fenced = all(job.id in self.snapshot.reservations.fences for job in jobs)
        recovering = fenced and node.name in self.recovering_for
        work_is_lost = recovering or any(job.failing for job in jobs)
        if silence.stopped and (work_is_lost or silence.seconds >= self.config.recovery.silence):
            return True
        self.awaits_a_silence |= silence.stopped or (silence.may_work and silence.seconds > 0)
        return False

    def _has_failed_its_job(self, node: Node) -> bool:
        """Whether to blame a node that Slurm does not hear for the loss of every job it has."""
        silence = self.snapshot.silences.get(node.name)
        if silence and not silence.seconds:  # a rack-mate reaches it, or it is one of a crowd
            return False
        if jobs := self.snapshot.occupants.get(node.name):
            all_lost = all(job.exited for job in jobs)
            return all_lost and would_restart(node, self.snapshot, self.config)
        if not (node.completing and node.name in self.under_suspicion):
            return False
        return self.recovering_for[node.name] >= self.config.recovery.fault_grace

    def _fault(self, node: Node) -> Fault | None:
        if self._is_dead(node):
            return Fault(MISSES_THE_ROLL_CALL)
        if node.silent:
            # One that had no job, or that answers again, is left to the site's ReturnToService.
            if "down" in node.states and node.lost and self._busy(node):
                return Fault(LOST_BY_SLURM)
            if self._has_failed_its_job(node):
                return Fault(SILENT_SINCE_FAILURE)
        if "drain" in node.states and node.reason.startswith(self.config.health.fault_reasons):
            return Fault(node.reason[:100])
        return fault_in(node.comment) if node.comment else None


def _may_drain(node: Node) -> bool:
    """Whether we can drain the node without overwriting a reason that someone else gave."""
    return node.in_service or node.retiring or ("drain" not in node.states and node.lost)
