"""What a node's Epilog asks Slurm. Each node of a job may ask, so this imports nothing slow."""

from __future__ import annotations

import re

from slurm_nvl.files.spawn import output_of
from slurm_nvl.model.hostlist import expand

_OURS = r"^ReservationName=nvl-(fence-[0-9]+|spares) \S+ \S+ \S+ Nodes=([^\s(]*)"


def is_kept(job_id: str, node: str, limit: float) -> bool:
    """Return whether the job has its fence, or the node is in another's or is a spare.

    It takes one call, of `limit` seconds at most.
    """
    listed = output_of(["scontrol", "--oneliner", "show", "reservation"], limit) or ""
    return any(
        name == f"fence-{job_id}" or node in expand(nodes)
        for name, nodes in re.findall(_OURS, listed, re.M)
    )


def was_preempted(job_id: str, limit: float) -> bool:
    listing = ["--noheader", "--states=all", f"--jobs={job_id}", "--Format=PreemptTime"]
    return bool(re.search("[0-9]", output_of(["squeue", *listing], limit) or ""))


def names_our_task_epilog(slurm_conf: str) -> bool:
    """Return whether that file has our TaskEpilog. Those that it includes are not read."""
    try:
        with open(slurm_conf, "rb") as file:
            return bool(re.search(rb"(?im)^ *TaskEpilog=.*/nvl-task-epilog", file.read()))
    except OSError:
        return False
