"""The Epilog's program that fences the nodes of a job which has left RUNNING without us.

It does not judge why the job ended. The daemon does, and lifts the fence if no node is to blame.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from slurm_nvl.config import load_config
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.settings import Config
from slurm_nvl.policy.recovery.at_exit import EndedJob, plan_exit
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.commands import connect
from slurm_nvl.slurm.executor import execute


def fence_job(
    variables: Mapping[str, str], config: Config, slurm: Backend, clock: Clock = time
) -> None:
    """Open an incident for the job that the Epilog's variables describe, and fence its nodes."""
    job = EndedJob(
        variables["SLURM_JOB_ID"],
        variables.get("SLURM_JOB_USER", ""),
        frozenset(expand(variables["SLURM_JOB_NODELIST"])),
        variables.get("SLURM_JOB_RESERVATION", ""),
        int(variables.get("SLURM_JOB_START_TIME", 0)),
        variables.get("SLURM_JOB_EXIT_CODE") != "0",
    )
    reservations, listed = slurm.reservations(), slurm.job(job.id) if job.started else None
    for step in plan_exit(job, reservations, config, int(clock.time()), listed):
        execute(step, slurm)


if __name__ == "__main__":
    site = load_config()
    fence_job(os.environ, site, connect(site))
