"""The causes of incidents, and the one table of what follows from each.

A new cause takes a member of `Cause` and its row in `traits_of`. The type checker names a member
that has no row.
"""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import NamedTuple

from slurm_nvl.model.exhaustive import unreachable
from slurm_nvl.model.reasons import Reason, ReasonCode as Code


class Cause(Enum):
    """The values are stored in Slurm and in the journal, so none may ever change."""

    NODE_FAULT = "node-fault"
    JOB_FAILURE = "job-failure"  # the job ended badly, and no node is to blame so far
    FRAGMENTATION = "fragmentation"  # it is moved for a waiting job, or it is that job
    STALL = "stall"  # its watchdog has seen no progress
    OWNER = "owner"  # 'slurm-nvl restart'
    ADMINISTRATOR = "administrator"  # the same, by another user
    EVACUATION = "evacuation"  # 'slurm-nvl rack close --evacuate'


class Traits(NamedTuple):
    code: Code  # picks the sentence that says why the job restarts
    code_with_nodes: Code  # likewise, where the job is to leave some of its nodes
    # The job or its owner may ask for it. The job then gets no more than it had: the time that it
    # has left, and no place ahead of the queue.
    requested: bool = False
    checkpoints: bool = True  # the job still works, so it first gets its signal to checkpoint
    keeps_quota: bool = False  # the quota guard may stop other jobs, so no user can cause it
    reported: bool = True  # 'slurm-nvl report' counts what it costs


@cache
def traits_of(cause: Cause) -> Traits:
    match cause:
        case Cause.NODE_FAULT:
            return Traits(Code.NODE_FAILED, Code.NODE_FAILED, keeps_quota=True)
        case Cause.JOB_FAILURE:
            return Traits(Code.JOB_FAILED, Code.JOB_FAILED, reported=False)
        case Cause.FRAGMENTATION:
            return Traits(Code.MAKING_ROOM, Code.MAKING_ROOM, reported=False)
        case Cause.STALL:
            return Traits(Code.STALLED, Code.STALLED_ON, requested=True, checkpoints=False)
        case Cause.OWNER:
            return Traits(Code.ASKED, Code.ASKED_WITHOUT, requested=True)
        case Cause.ADMINISTRATOR:
            return Traits(Code.ORDERED, Code.ORDERED_WITHOUT, requested=True)
        case Cause.EVACUATION:
            return Traits(Code.EVACUATED, Code.EVACUATED, keeps_quota=True, reported=False)
        case _:
            return unreachable(cause)


def reason_for(cause: Cause, nodes: str = "") -> Reason:
    """Return why a job restarts. `nodes` lists, in Slurm's syntax, the nodes it is to leave."""
    traits = traits_of(cause)
    return Reason(traits.code_with_nodes, nodes) if nodes else Reason(traits.code)


def requested_cause(name: str) -> Cause | None:
    """Return the cause of this name, if it is one that a job may ask for."""
    return next((each for each in Cause if each.value == name and traits_of(each).requested), None)
