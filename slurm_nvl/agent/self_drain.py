"""A node that drains itself, by the daemon's planner and so under the same guardrails."""

from __future__ import annotations

import time

from slurm_nvl.model.actions import Drain
from slurm_nvl.model.errors import Outdated
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.executor import execute


def drain_self(node: str, config: Config, slurm: Backend) -> str:
    """Drain a node that has reported its fault, if the guardrails allow. Return what happened."""
    if config.daemon.observe_only:
        return "not draining: daemon.observe_only is set"
    history = History()
    while True:
        snapshot = slurm.snapshot()
        history.observe(snapshot, config.returns)
        plan = make_plan(snapshot, config, history)
        if not (plan.waits and node in history.complaining):
            break
        time.sleep(1)
    for action in plan.actions:
        if isinstance(action, Drain) and action.node.name == node:
            try:
                execute(action, slurm)
            except Outdated as change:
                return f"not draining: {change}"
            return f"drained {node} ({action.reason})"
    rack = snapshot.rack_of.get(node)
    if not snapshot.nodes[node].in_service:
        why = "it is already out of service"
    elif plan.stopped:
        why = snapshot.reservations.pause or ", ".join(map(str, plan.actions))
    elif rack and f"closed {rack.name}" in plan.alerts:
        why = "its whole rack has failed, which the daemon deals with"
    elif rack and f"rack {rack.name}" in plan.alerts:
        why = plan.alerts[f"rack {rack.name}"]
    else:
        why = plan.alerts.get("retiring", "it is in no managed rack")
    return f"not draining: {why}"
