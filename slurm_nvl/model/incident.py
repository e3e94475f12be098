"""An incident: one thing that befalls a job, and how far we have got with it.

Incidents are not stored. Each pass derives them from the job and its fence as Slurm shows them
(policy/incidents.py), so any run of the daemon can finish what another, or a hook, began.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from slurm_nvl.model.causes import Cause, traits_of
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.swaps import Swaps

RESTARTED, SWAPPED = "restarted", "swapped"  # outcomes, which the journal stores


class Phase(Enum):
    """Where an incident stands. See docs/internals/incidents.md, and policy/phases.py."""

    AWAITING_VERDICT = "awaiting-verdict"
    REQUEUEING = "requeueing"
    REQUEUEING_UNFENCED = "requeueing-unfenced"
    PREPARING = "preparing"
    SIGNALLING = "signalling"
    CHECKPOINTING = "checkpointing"
    LEAVING = "leaving"
    STOPPING = "stopping"
    AWAITING_NODES = "awaiting-nodes"
    STARTING = "starting"
    LAUNCHING = "launching"
    CLOSING = "closing"
    SWAP_WAITING = "swap-waiting"
    SWAP_SIGNALLING = "swap-signalling"
    SWAP_CHECKPOINTING = "swap-checkpointing"
    SWAPPING = "swapping"
    SWAP_CLOSING = "swap-closing"


class Eviction(NamedTuple):
    borrower: Job
    needed_by: Job


@dataclass(frozen=True)
class Incident:
    id: str  # see `incident_id`
    cause: Cause
    phase: Phase
    # When the phase is given up, in seconds since the epoch. It is infinite only while Slurm is
    # ending or launching the job, which Slurm's own time-outs bound.
    deadline: float
    reason: Reason  # why it is in this phase
    job_id: str
    # The job, or all the components of a heterogeneous one. Empty if Slurm has not listed it.
    jobs: tuple[Job, ...] = ()
    failed: frozenset[str] = frozenset()  # the nodes to blame
    fences: tuple[Fence, ...] = ()  # as they should stand, which may not be how Slurm has them
    evictions: tuple[Eviction, ...] = ()
    short: bool = False  # its fences have fewer free nodes than the job needs
    start_was_lost: bool = False  # a crashed controller has forgotten the job's last run
    serves: str = ""  # in a move, the id of the job that room is made for
    skip_delay: bool = False  # when it closes, lift what is left of Slurm's delay after a requeue
    swaps: Swaps = field(default_factory=Swaps)  # in a swap, the job's record as it should stand

    @property
    def is_move(self) -> bool:
        return self.cause is Cause.FRAGMENTATION

    @property
    def is_requested(self) -> bool:
        return traits_of(self.cause).requested

    @property
    def outcome(self) -> str:
        """How it ends: RESTARTED, SWAPPED, or the code of why it closes. Empty until it does."""
        if self.phase is Phase.SWAP_CLOSING:
            return SWAPPED
        if self.phase is not Phase.CLOSING:
            return ""
        return RESTARTED if self.reason.code is ReasonCode.RUNNING else self.reason.code.value

    @property
    def handle(self) -> str:
        """The job's name in commands."""
        return self.jobs[0].handle if self.jobs else self.job_id


def incident_id(job_id: str, opened: int) -> str:
    """Return an id such as 1234-1798274588. A move's jobs share that of the job it serves."""
    return f"{job_id}-{opened}"
