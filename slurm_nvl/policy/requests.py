"""What jobs and their owners ask for (a JobRequest): which restarts are granted, and the rest."""

from __future__ import annotations

from collections.abc import Collection

from slurm_nvl.model.actions import Accuse, Action, Plan, RestoreComment, Tell
from slurm_nvl.model.causes import reason_for
from slurm_nvl.model.protocol import JobRequest, Notice
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.reports import accusation, without_report
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.policy.swaps.lineup import lineup_of

LASTS = 300  # seconds after which a request that nothing has come of is dropped

_TOLD = {
    Notice.QUIET: ReasonCode.QUIET,
    Notice.STORAGE: ReasonCode.STORAGE_WAIT,
    Notice.FUTILE: ReasonCode.RESTARTS_FUTILE,
    Notice.BLIND: ReasonCode.NOT_WATCHED,
}


def granted(job: Job, snapshot: Snapshot, config: Config) -> JobRequest | None:
    """Return the job's request if it is granted now, less a node that the job cannot leave."""
    request = job.request
    if not (request and request.cause and _stands(job, snapshot, config)):
        return None
    if request.node not in snapshot.rack_of or request.node not in job.nodes - job.required:
        request = request._replace(node="")
    if can_swap(job, request.node, snapshot):
        return request
    waits = snapshot.now < next_restart(job, config)
    return None if waits or restart_obstacle(job, config) else request


def can_swap(job: Job, node: str, snapshot: Snapshot) -> bool:
    if not (node and job.has_standbys):
        return False
    return node in job.swaps.leaving or not lineup_of(job, snapshot, [node]).unreplaced


def next_restart(job: Job, config: Config) -> float:
    """Return the earliest time at which a request may have the job requeued."""
    return job.marks.admitted + config.stalls.restart_gap if job.marks.restarts else 0


def _stands(job: Job, snapshot: Snapshot, config: Config) -> bool:
    request = job.request
    if not (request and job.state == "RUNNING" and config.manages(job.partitions)):
        return False
    begun = job.id in snapshot.reservations.fences or request.node in job.swaps.leaving
    fresh = abs(snapshot.now - request.at) < LASTS + config.stalls.restart_gap
    return (fresh or begun) and not job.preempted and request.node not in job.swaps.left


def plan_requests(busy: Collection[str], snapshot: Snapshot, config: Config, plan: Plan) -> None:
    """Plan all that requests need but restarts and swaps. `busy` has the jobs in incidents."""
    for job in snapshot.jobs.values():
        if job.own_comment is None or job.ended or job.failing:
            continue
        if request := granted(job, snapshot, config):
            node = snapshot.nodes.get(request.node)
            if node and node.in_service and node.comment == without_report(node.comment):
                text = accusation(job.handle, int(snapshot.now))
                # Before the requeue, after which the request is gone.
                plan.sequences.insert(0, (Accuse(node, text, code=ReasonCode.NODE_NAMED),))
        elif job.id not in busy:
            plan.add(*_answer(job, snapshot, config, plan))


def _answer(job: Job, snapshot: Snapshot, config: Config, plan: Plan) -> list[Action]:
    """Return the steps that end a request which is not granted, or clear an earlier run's tag."""
    request, done = job.request, RestoreComment(job, code=ReasonCode.REQUEST_OVER)
    if not (request and _stands(job, snapshot, config)) or request.kind is Notice.RESTORED:
        return [done]
    if isinstance(request.kind, Notice):
        reason = Reason(_TOLD[request.kind])
        return [Tell(job, str(reason), code=reason.code), done]
    if obstacle := restart_obstacle(job, config):
        said = f"{reason_for(request.kind)}; slurm-nvl does not restart this job, as {obstacle}"
        return [Tell(job, said, code=ReasonCode.REQUEST_OVER), done]
    plan.run_again_at(next_restart(job, config), snapshot.now)
    return []
