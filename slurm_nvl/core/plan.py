"""One pass of the daemon, as a pure function."""

from __future__ import annotations

from slurm_nvl.core.actions import Plan
from slurm_nvl.core.drains import plan_drains
from slurm_nvl.core.lending import plan_lending
from slurm_nvl.core.recovery import plan_recoveries
from slurm_nvl.core.settings import Config
from slurm_nvl.core.snapshot import Snapshot
from slurm_nvl.core.spares import choose_spares, plan_spares


def make_plan(snapshot: Snapshot, config: Config) -> Plan:
    """What to do next, most urgent first. A spare is fenced before it stops being a spare."""
    plan = Plan()
    if not snapshot.racks:
        plan.notes.append(
            "Slurm has no blocks, so there is nothing to protect: run 'slurm-nvl init', and add "
            "the lines that it prints to slurm.conf"
        )
    failed = plan_drains(snapshot, config, plan)
    fences = plan_recoveries(snapshot, config, failed, plan)
    spares = choose_spares(snapshot, config, failed, fences)
    plan_lending(snapshot, config, spares, plan)
    plan_spares(snapshot, spares, plan)
    return plan
