"""programs/pausing.py as a job with --nvl-stall=auto, on a site whose times are scaled down."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from harness import pytorch
from harness.cluster import Cluster, wait

HANGS, PAUSES = ("freeze", "deadlock", "spin"), ("save", "evaluate", "compile", "load")
# A pause is 24 steps long, and three times what would be a hang if the job were still.
LEAST_QUIET, PAUSE = 4, 12  # seconds

_SCRIPT = """#!/bin/bash
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + 2 * SLURM_JOB_ID + SLURM_RESTART_COUNT))
srun sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NNODES exec python pausing.py {} {}'
"""


class Outcome(NamedTuple):
    restarts: int
    found_after: float  # seconds from its last step until its next run, or 0
    output: str


def install(cluster: Cluster) -> None:
    cluster.configure(f"stalls: {{least_quiet: {LEAST_QUIET}}}")
    pytorch.install(cluster)


def run(cluster: Cluster, kind: str) -> Outcome:
    script = _SCRIPT.format(kind, PAUSE)
    job = cluster.submit("-N2", "--nvl-stall=auto", script=script, using="nvl-sbatch")

    def has_ended() -> bool:
        time.sleep(1)
        return cluster.job(job).state in ("COMPLETED", "FAILED")

    try:
        wait(f"the end of the job that is to {kind}", has_ended, limit=180)
    except TimeoutError as error:
        raise TimeoutError(f"{error}: {cluster.output(job)}{cluster.why(job)}") from None
    view, output = cluster.job(job), cluster.output(job)
    assert view.state == "COMPLETED", output
    last_step = float(re.findall(r"^step \d+ at (\S+)", output, re.M)[-1])
    found_after = int(cluster.field(job, "StartTime")) - last_step if view.restarts else 0
    return Outcome(view.restarts, found_after, output)
