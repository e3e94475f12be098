"""Following young recoveries by themselves, on a cluster where reading everything is slow.

Only their jobs and nodes are read, and the only step that is taken is to start the job.
"""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.daemon.clock import Clock
from slurm_nvl.daemon.steps import Steps
from slurm_nvl.model.actions import Plan, SetFence
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.plan import plan_starts
from slurm_nvl.slurm.backend import Backend

SLOW_READ = 0.25  # seconds that a snapshot must take for the fast path to be used
LONGEST = 4  # seconds for which the rest of the cluster may go unseen

_MOST_FENCES = 3
_INTERVAL = 0.1


def follow_recoveries(
    snapshot: Snapshot, plan: Plan, config: Config, slurm: Backend, steps: Steps, clock: Clock
) -> None:
    """After the plan's steps have been taken. Returns once a whole pass is called for."""
    made = {step.fence.job: step.fence for step in plan.actions if isinstance(step, SetFence)}
    fences = {**snapshot.reservations.fences, **made}.values()
    young = any(fence.cause and snapshot.now - fence.since < LONGEST for fence in fences)
    if not young or len(fences) > _MOST_FENCES:
        return
    expected = {fence.name: fence.nodes for fence in fences}
    deadline = clock.monotonic() + LONGEST
    while clock.monotonic() < deadline:
        fresh = replace(slurm.refreshed(snapshot, fences), silences=snapshot.silences)
        if {each.name: each.nodes for each in fresh.reservations.fences.values()} != expected:
            return
        starts = plan_starts(fresh, config)
        if starts is None or not all(map(steps.take, starts)):
            return
        clock.sleep(_INTERVAL)
