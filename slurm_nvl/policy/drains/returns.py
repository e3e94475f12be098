"""Bringing back the nodes that we drained, and no others."""

from __future__ import annotations

from slurm_nvl.model.actions import Plan, Repair, Resume
from slurm_nvl.model.history import History
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import MISSES_THE_ROLL_CALL, clean_checks, was_only_cut_off
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot


def plan_returns(snapshot: Snapshot, config: Config, history: History, plan: Plan) -> list[Resume]:
    """Add repairs to the plan, and return the resumes, which wait until the nodes are spares."""
    settings, resumes = config.returns, []
    fences = snapshot.reservations.fences.values()
    blamed = {node for fence in fences for node in fence.origin}  # a recovery still needs to know
    for name, since in sorted(history.out.items()):
        node, strikes = snapshot.nodes[name], len(history.drains.get(name, ())) or 1
        in_use = name in snapshot.occupants or node.completing or node.retiring or name in blamed
        if was_only_cut_off(node):
            # Slurm may have lost it for a dead slurmd, so there Slurm must have heard it again.
            answers = node.reliable or node.reason.endswith(MISSES_THE_ROLL_CALL)
            if settings.enabled and answers and not in_use:
                resumes.append(Resume(node, code=ReasonCode.CHECKS_CLEAN))
        elif settings.enabled and strikes > settings.max_returns:
            plan.alerts[f"flapping {name}"] = (
                f"{name} has failed {strikes} times, so it stays out: repair it, and resume it "
                "with scontrol"
            )
        elif in_use:
            continue
        elif settings.repair_command and name not in history.repaired:
            plan.add(Repair(node, settings.repair_command, code=ReasonCode.REPAIR_DUE))
        elif (
            settings.enabled
            and node.reliable
            and clean_checks(node.comment) >= settings.clean_checks
        ):
            due = since + settings.wait * settings.backoff ** (strikes - 1)
            plan.run_again_at(due, snapshot.now)
            if snapshot.now >= due:
                resumes.append(Resume(node, code=ReasonCode.CHECKS_CLEAN))
    for since in history.returned.values():
        plan.run_again_at(since + settings.probation, snapshot.now)
    return resumes
