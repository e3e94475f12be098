"""Actions as Slurm commands. Those that could do harm look again just before they write."""

from __future__ import annotations

import shlex
import time
from dataclasses import replace

from slurm_nvl.core import actions, spares
from slurm_nvl.core.errors import Outdated, SlurmError
from slurm_nvl.core.fence import Fence
from slurm_nvl.core.hostlist import fold
from slurm_nvl.core.lending import BARRED_USER
from slurm_nvl.core.reports import without_report
from slurm_nvl.core.snapshot import SPARES, TRIPPED, Job, Node
from slurm_nvl.daemon import breaker
from slurm_nvl.files.programs import run_in_background
from slurm_nvl.slurm.client import Client

_REPAIR_LIMIT = 600
# FLEX and NO_HOLD_JOBS_AFTER_END make a fence harmless when it expires with its job inside.
_FENCE_FLAGS = "IGNORE_JOBS,FLEX,NO_HOLD_JOBS_AFTER_END"
# OVERLAP lets the site, and our fences, reserve nodes that are spares at the time.
_SPARES_FLAGS = "IGNORE_JOBS,OVERLAP,NO_HOLD_JOBS_AFTER_END"


def execute(action: actions.Action, slurm: Client) -> None:
    match action:
        case actions.Drain(node, reason):
            comment = without_report(_unchanged(node, slurm).comment)
            slurm.control(
                "update", NodeName=node.name, State="DRAIN", Reason=reason, Comment=comment
            )
        case actions.Resume(node):
            if _unchanged(node, slurm).comment != node.comment:
                raise Outdated("its verdict has changed")
            comment = without_report(node.comment)
            slurm.control("update", NodeName=node.name, State="RESUME", Comment=comment)
        case actions.Repair(node, command):
            _unchanged(node, slurm)
            words = [word.replace("{node}", node.name) for word in shlex.split(command)]
            run_in_background({f"the repair of {node.name}": words}, _REPAIR_LIMIT)
        case actions.Trip(why):
            breaker.pause(f"{TRIPPED}: {why}", slurm)
        case actions.SetDown(node):
            if not _unchanged(node, slurm).completing:
                raise Outdated("the node has finished by itself")
            slurm.control("update", NodeName=node.name, State="DOWN", Reason=node.reason)
        case actions.ClearReport(node):
            comment = without_report(_unchanged(node, slurm).comment)
            slurm.control("update", NodeName=node.name, Comment=comment)
        case actions.SetFence(fence, new):
            _set_fence(fence, new, slurm)
        case actions.DropFence(fence, job):
            # If the job has just failed again, its hook counts on this fence.
            if job and (current := slurm.job(job.id)) and current.state != job.state:
                raise Outdated(f"the job is now {current.state}")
            slurm.control("delete", ReservationName=fence.name)
        case actions.SetSpares(nodes, new):
            _set_spares(nodes, new, slurm)
        case actions.Requeue(job):
            # "Incomplete" keeps a job that has just ended, or been cancelled, from running again.
            slurm.control("requeue", *["Incomplete"] * job.on_nodes, job.handle)
        case actions.Release(job):
            if (current := slurm.job(job.id)) and current.reason != job.reason:
                raise Outdated(f"the job's reason is now {current.reason}")
            slurm.control("release", job.handle)
        case actions.Assign(job, reservation, marks, start_at, priority):
            fields = {"ReservationName": reservation} if reservation != job.reservation else {}
            fields |= {"StartTime": f"uts{start_at}"} if start_at else {}
            fields |= {"Priority": str(priority)} if priority else {}
            try:
                slurm.control("update", JobId=job.handle, AdminComment=marks, **fields)
            except SlurmError as error:
                if "no longer pending" not in str(error):
                    raise
                raise Outdated("the job has started") from error
        case actions.Tell(job, message):
            _tell(job, message, slurm)
        case actions.Warn(job, signal, to):
            # The script first: if the tasks die of the signal, it would end without its own.
            for script in {"both": (True, False), "script": (True,), "tasks": (False,)}[to]:
                try:
                    slurm.signal(job.handle, signal, script)
                except SlurmError as error:
                    if "already completing or completed" not in str(error):
                        raise


def _tell(job: Job, message: str, slurm: Client) -> None:
    try:
        slurm.control("update", JobId=job.handle, AdminComment=replace(job.marks, note=message))
    except SlurmError as error:
        if "already finished" not in str(error):  # 24.11 takes no comment on an ended job
            raise
    if job.state == "RUNNING":
        slurm.control("notify", job.id, f"slurm-nvl: {message}")


def _unchanged(node: Node, slurm: Client) -> Node:
    current = slurm.node(node.name)
    if current.reason != node.reason:
        raise Outdated(f"its reason is now {current.reason!r}")
    return current


def _set_fence(fence: Fence, new: bool, slurm: Client) -> None:
    fields = {"ReservationName": fence.name, "Nodes": fold(fence.nodes), "Comment": fence.comment}
    fields["EndTime"] = f"now+{max(1, fence.until - int(time.time()))}"
    if new:
        flags = _FENCE_FLAGS + ",OVERLAP" * fence.overlap
        slurm.control("create", **fields, StartTime="now", Users=fence.user, Flags=flags)
    else:
        slurm.control("update", **fields)


def _set_spares(nodes: frozenset[str], new: bool, slurm: Client) -> None:
    fields = {"ReservationName": SPARES, "Nodes": fold(nodes), "EndTime": f"now+{spares.LEASE}"}
    if not nodes:
        slurm.control("delete", ReservationName=SPARES)
    elif new:
        users = f"-{BARRED_USER}"
        slurm.control("create", **fields, StartTime="now", Users=users, Flags=_SPARES_FLAGS)
    else:
        slurm.control("update", **fields)
