"""One pass of the daemon, as a pure function."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from slurm_nvl.model.actions import Plan
from slurm_nvl.model.history import History
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.defrag.proposal import propose
from slurm_nvl.policy.drains import proofs
from slurm_nvl.policy.drains.planner import plan_drains
from slurm_nvl.policy.drains.returns import plan_returns
from slurm_nvl.policy.incidents import fences_of, find_incidents, first_steps, plan_incidents
from slurm_nvl.policy.loops import plan_progress
from slurm_nvl.policy.recovery import refusals, relaunches
from slurm_nvl.policy.recovery.first_in_line import plan_ends_of_waits
from slurm_nvl.policy.requests import plan_requests
from slurm_nvl.policy.spares.large_jobs import an_unsegmented_job_waits
from slurm_nvl.policy.spares.planner import plan_spares
from slurm_nvl.policy.spares.steering import own_weights, plan_steering
from slurm_nvl.policy.swaps.phases import endings_of_lost_scripts, plan_records


def make_plan(
    snapshot: Snapshot,
    config: Config,
    history: History | None = None,
    defragment: bool = True,
    *,
    racks: Collection[Rack] | None = None,
) -> Plan:
    """Return what to do next, most urgent first. A spare is fenced before it stops being one.

    `history` has observed this snapshot. Without one, only what Slurm shows of the past counts.
    Without `defragment`, moves that have begun go on, and no new ones are looked for.
    With `racks`, only those are searched for failed nodes and given new spares. That is for the
    simulator, which knows where something has changed; the guardrails need to see every rack.
    """
    if history is None:
        history = History()
        history.observe(snapshot, config.returns)
    plan = Plan()
    if not snapshot.racks:
        plan.notes.append(
            "Slurm has no blocks, so there is nothing to protect: run 'slurm-nvl init', and add "
            "the lines that it prints to slurm.conf"
        )
        plan.stop()  # it may be a read that failed, so spares and fences stay as they are
        return plan
    if untested := proofs.untested(snapshot, config, history):
        snapshot = replace(snapshot, untested=untested)
    failed = plan_drains(snapshot, config, history, plan, racks)
    for name, since in history.out.items():
        node = snapshot.nodes[name]
        if not node.retiring:
            plan.news[f"drain {name} {since}"] = f"{name} is drained ({node.reason})"
        elif name not in failed:
            said = f"{name} takes no new job, and its jobs may finish ({node.reason})"
            plan.news[f"retiring {name} {since}"] = said
    for name, fault in history.failed_while_out.items():
        plan.news[f"fault {name} {fault}"] = (
            f"{name} reported a fault ({fault}) while it was out of service for another reason "
            f"({snapshot.nodes[name].reason}): repair it before you resume it"
        )
    refusals.add_alerts(history, config, snapshot.now, plan)
    _heed_pause(snapshot, config, plan)
    if plan.stopped:
        return plan
    incidents = find_incidents(snapshot, config, failed, history)
    plan_incidents(incidents, snapshot, config, history, plan)
    relaunches.plan_resumes(snapshot, config, plan)
    plan_requests({incident.job_id for incident in incidents}, snapshot, config, plan)
    resumes = plan_returns(snapshot, config, history, plan)
    fences = fences_of(incidents)
    plan_spares(
        snapshot, config, history, plan, failed=failed, fences=fences, resumes=resumes, racks=racks
    )
    if racks is None:
        plan_steering(snapshot, config, fences, plan)
    plan_ends_of_waits(snapshot, plan)
    plan_records(incidents, snapshot, config, plan)
    plan_progress(snapshot, plan)
    if defragment and config.defrag.enabled and not plan.sequences:
        proposal = propose(snapshot, config, history, config.defrag.min_wait)
        plan.add(*first_steps(proposal, snapshot, config))
        if proposal.passed_over:
            plan.run_again_at(snapshot.now + config.defrag.interval, snapshot.now)
    return plan


def _heed_pause(snapshot: Snapshot, config: Config, plan: Plan) -> None:
    reservations = snapshot.reservations
    if reservations.pause is not None:
        said = f"no step is taken until 'slurm-nvl resume': {reservations.pause}"
        if reservations.tripped:
            plan.alerts["breaker"] = said
        else:
            plan.notes.append(said)
        plan.stop()
        for ending in endings_of_lost_scripts(snapshot):
            plan.add(ending)
        if an_unsegmented_job_waits(snapshot, config):  # which our weights may be keeping out
            plan.add(*own_weights(snapshot.nodes.values()))
