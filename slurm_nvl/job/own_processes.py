"""The processes of a job's own work on this node, as /proc shows them to the job's owner."""

from __future__ import annotations

import contextlib
import os

from slurm_nvl.files import processes
from slurm_nvl.model.protocol import EVIDENCE_STEP, KEEP_STEP

Processes = dict[int, dict[str, str]]  # each with its variables


def of_the_job(job: str, node: str) -> Processes:
    """Return those with the job's variables, and their children, which may have dropped them."""
    found: Processes = {}
    others, user = [], os.getuid()
    for pid in processes.all_ids():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == user:
                variables = processes.environment_of(pid)
                if "SLURM_JOB_ID" not in variables:
                    others.append(pid)
                elif (variables["SLURM_JOB_ID"], variables.get("SLURMD_NODENAME")) == (job, node):
                    found[pid] = variables
    parents = {pid: int(stat[1]) for pid in others if (stat := processes.stat_of(pid))}
    while children := [pid for pid, parent in parents.items() if parent in found]:
        found |= {pid: found[parents.pop(pid)] for pid in children}
    ours = (EVIDENCE_STEP, KEEP_STEP)
    return {pid: each for pid, each in found.items() if each.get("SLURM_JOB_NAME") not in ours}
