"""Deriving every incident from a snapshot, and adding their next steps to a plan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from slurm_nvl.model.actions import Action, Assign, ClearReport, Drain, Plan, SetDown
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.history import History
from slurm_nvl.model.incident import Incident, Phase
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.defrag.moves import find_moves, open_move
from slurm_nvl.policy.defrag.proposal import MoveProposal
from slurm_nvl.policy.phases import steps_for
from slurm_nvl.policy.quota import plan_guard
from slurm_nvl.policy.recovery.recoveries import find_recoveries
from slurm_nvl.policy.restart import nudge_time, renewal_time
from slurm_nvl.policy.swaps.swap import find_swaps


def find_incidents(
    snapshot: Snapshot, config: Config, failed: set[str], history: History
) -> list[Incident]:
    """The swaps, the recoveries and the moves. `failed` are the nodes that count as failed."""
    recoveries = find_recoveries(snapshot, config, failed, history)
    swaps = find_swaps(snapshot, config, failed, {each.job_id for each in recoveries})
    return swaps + recoveries + find_moves(snapshot, config, failed, fences_of(recoveries))


def fences_of(incidents: Iterable[Incident]) -> list[Fence]:
    """Return the fences that will stand once the incidents' steps have been taken."""
    return [fence for incident in incidents for fence in incident.fences]


def plan_incidents(
    incidents: list[Incident], snapshot: Snapshot, config: Config, history: History, plan: Plan
) -> None:
    if not (incidents or snapshot.reservations.guard):
        return
    plan.incidents += incidents
    plan.sequences = [tuple(_blaming(step, incidents) for step in each) for each in plan.sequences]
    moves: list[tuple[Action, ...]] = []
    for incident in incidents:
        steps = steps_for(incident, snapshot, config)
        if not incident.is_move:
            plan.add(*steps)
        elif steps:
            moves.append(tuple(steps))
        if incident.short:
            note = f"job {incident.handle} waits for room: {incident.reason}, with no spare"
            plan.notes.append(note)
        for time in _next_times(incident, snapshot, config):
            plan.run_again_at(time, snapshot.now)
    # Fences cannot overlap, so moves give way before a recovery takes their nodes.
    plan.sequences[:0] = moves
    if guard_steps := plan_guard(incidents, snapshot, config, history, plan):
        plan.sequences.insert(0, tuple(guard_steps))


def first_steps(proposal: MoveProposal, snapshot: Snapshot, config: Config) -> list[Action]:
    """The one sequence that begins a move."""
    job = proposal.job
    if job and job.array_task.startswith(f"{job.id}_") and not job.marks.admitted:
        # An update gives a waiting task a record and an id of its own, which its fence needs.
        marks = replace(job.marks, admitted=int(snapshot.now))
        return [Assign(job, "", marks, code=ReasonCode.ROOM_WANTED)]
    incidents = open_move(proposal, snapshot)
    return [step for incident in incidents for step in steps_for(incident, snapshot, config)]


def _blaming(step: Action, incidents: list[Incident]) -> Action:
    """Return the step, tied to the first incident that its failed node has caused, if any."""
    if isinstance(step, (Drain, SetDown, ClearReport)):
        for incident in incidents:
            if step.node.name in incident.failed:
                return replace(step, incident=incident)
    return step


def _next_times(incident: Incident, snapshot: Snapshot, config: Config) -> Iterator[float]:
    """The moments at which the clock alone can change what the incident needs."""
    if math.isfinite(incident.deadline):
        # Some phases end at their deadline, some just after it, and some at the next whole second.
        yield incident.deadline
        yield math.nextafter(incident.deadline, math.inf)
        yield math.floor(incident.deadline) + 1
    for fence in incident.fences:
        yield math.ceil(renewal_time(fence, config))
        if incident.phase is Phase.STARTING and not incident.short:
            yield nudge_time(snapshot.jobs[fence.job], int(snapshot.now))
