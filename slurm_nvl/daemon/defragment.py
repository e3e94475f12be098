"""A defragmentation that an administrator starts. Whichever run has the lock sees it through."""

from __future__ import annotations

import time

from slurm_nvl.daemon.loop import Daemon
from slurm_nvl.daemon.state import read_state
from slurm_nvl.model.errors import NvlError, Outdated
from slurm_nvl.model.settings import Config
from slurm_nvl.policy.defrag.proposal import MoveProposal, propose
from slurm_nvl.policy.incidents import first_steps
from slurm_nvl.slurm.backend import Backend


def carry_out(proposal: MoveProposal, config: Config, slurm: Backend) -> bool:
    """Make the proposed moves, wait for them, and return whether the waiting job has started."""
    if config.daemon.observe_only:
        raise NvlError("daemon.observe_only is set, so no job is moved: set it to false")
    daemon = Daemon(config, slurm)
    job = _begin(proposal, daemon, config, slurm)
    deadline = time.monotonic() + config.defrag.grace + 3 * config.recovery.give_up_after
    while time.monotonic() < deadline:
        if not any(fence.serves == job for fence in slurm.reservations().moves.values()):
            break
        daemon.run_once(quietly=True)
    current = slurm.job(job)
    return current is not None and current.state not in ("PENDING", "CANCELLED")


def _begin(shown: MoveProposal, daemon: Daemon, config: Config, slurm: Backend) -> str:
    """Set the fences, and return the waiting job's id. An array's task first gets its own."""
    for _ in range(2):
        snapshot, history = read_state(config, slurm)
        proposal = propose(snapshot, config, history)
        if not proposal.job or _outline(proposal) != _outline(shown):
            break
        steps = first_steps(proposal, snapshot, config)
        if not daemon.begin(steps):
            raise NvlError("a step failed, so no job is moved; the daemon will clean up")
        if len(steps) > len(proposal.moves):
            return proposal.job.id
    raise Outdated(
        "the cluster has changed since that plan was made, so no job is moved: try again"
    )


def _outline(proposal: MoveProposal) -> tuple[object, ...]:
    return proposal.job and proposal.job.handle, *(move.job.id for move in proposal.moves)
