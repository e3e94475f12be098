"""What a recovery does when Slurm keeps refusing its fence or its requeue.

A refused fence is tried for `recovery.fault_grace`, and then the job is requeued without one. A
refused requeue is tried for `recovery.give_up_after`, and then the job is left as it is; if it is
still on a failed node two minutes later, that is a new incident. Only the time from the first
refusal to the last counts, so nothing is given up while it is not being tried.
"""

from __future__ import annotations

from typing import NamedTuple

from slurm_nvl.model.actions import Action, Plan, Requeue, SetFence
from slurm_nvl.model.history import LONGEST_RETRY, REFUSALS_KEPT, History, Refusals, add_refusal
from slurm_nvl.model.incident import Phase
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job


class RefusedSteps(NamedTuple):
    since: int  # 0 if nothing has been refused
    deadline: float  # when the refused step will have been given up, or likewise 0
    fence_given_up: bool
    requeue_given_up: bool


def record(action: Action, history: History, now: int) -> None:
    """Note that Slurm has refused a step, if that is a recovery's fence or requeue."""
    incident = action.incident
    before_the_requeue = (Phase.SIGNALLING, Phase.REQUEUEING, Phase.REQUEUEING_UNFENCED)
    if incident and incident.phase in before_the_requeue and not incident.is_move:
        if isinstance(action, SetFence):
            add_refusal(history.refused_fences, incident.jobs[0], now)
        elif isinstance(action, Requeue) and action.job.id == incident.job_id:
            add_refusal(history.refused_requeues, incident.jobs[0], now)


def of_this_run(job: Job, history: History, config: Config) -> RefusedSteps:
    """Return the refusals since the job last started. Earlier ones were about another fault."""

    def run_of(refusals: Refusals) -> tuple[int, int]:
        first, last = refusals.get(job.id, (0, 0))
        return (first, last) if first >= job.started else (0, 0)

    settings = config.recovery
    fence_first, fence_last = run_of(history.refused_fences)
    requeue_first, requeue_last = run_of(history.refused_requeues)
    fence_given_up = fence_last - fence_first >= settings.fault_grace
    deadline = 0.0
    if requeue_first or fence_given_up:
        deadline = (requeue_first or fence_last) + settings.give_up_after + LONGEST_RETRY
    return RefusedSteps(
        min(filter(None, (fence_first, requeue_first)), default=0),
        deadline,
        fence_given_up,
        requeue_last - requeue_first >= settings.give_up_after,
    )


def add_alerts(history: History, config: Config, now: float, plan: Plan) -> None:
    """Alert on the steps given up. These outlast their incidents, which may end before an alert."""
    for _, last in (*history.refused_fences.values(), *history.refused_requeues.values()):
        plan.run_again_at(last + REFUSALS_KEPT + 1, now)
    for job, (first, last) in history.refused_fences.items():
        if last - first >= config.recovery.fault_grace:
            plan.alerts[f"fence refused {job}"] = (
                f"Slurm refuses the fence of job {job}, so it is requeued without one and may lose "
                f"its racks: 'slurm-nvl events --job {job}' has the error"
            )
    for job, (first, last) in history.refused_requeues.items():
        if last - first >= config.recovery.give_up_after:
            plan.alerts[f"requeue refused {job}"] = (
                f"Slurm refuses to requeue job {job}, which has lost a node: "
                f"'slurm-nvl events --job {job}' has the error"
            )
