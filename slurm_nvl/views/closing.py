"""What becomes of the jobs in a closed rack, in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from slurm_nvl.model.causes import Cause
from slurm_nvl.model.closure import Closure
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.reasons import Reason, ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Reservation, Snapshot
from slurm_nvl.model.spans import HOUR, span
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.policy.recovery import evacuations


def with_closure(snapshot: Snapshot, closure: Closure) -> Snapshot:
    """Return the snapshot as it will be once Slurm has the closure."""
    reserved, now = snapshot.reservations, int(snapshot.now)
    window = Reservation(closure.name, closure.nodes, now, 2 * now, maintenance=True)
    closed, foreign = {closure.rack: closure}, {closure.name: window}
    reserved = replace(
        reserved, closed={**reserved.closed, **closed}, foreign={**reserved.foreign, **foreign}
    )
    return replace(snapshot, reservations=reserved)


def fates_of_jobs(closure: Closure, snapshot: Snapshot, config: Config) -> Iterator[str]:
    """Yield a line for each job in the rack, and one for what the moves cost."""
    found = (snapshot.occupants.get(node, ()) for node in closure.nodes)
    jobs = sorted({job.id: job for own in found for job in own}.values(), key=lambda job: job.due)
    incidents = make_plan(snapshot, config, defragment=False).incidents if closure.evacuates else []
    moves = {f.job: f for i in incidents if i.cause is Cause.EVACUATION for f in i.fences}
    for job in jobs:
        count = len(job.nodes & closure.nodes)
        who = f"Job {job.handle} of {job.user}, on {count} of its nodes,"
        if fence := moves.get(job.id):
            saves = "after its signal to checkpoint" if job.marks.signal else "with no signal"
            yield f"{who} moves to {brief(fence.nodes - fence.origin)}, {saves}."
        elif closure.evacuates:
            yield f"{who} runs on {_until(job)}, as {_why_it_stays(job, snapshot, config)}."
        else:
            yield f"{who} runs on {_until(job)}."
    if moves:
        cost = sum(
            _cost(snapshot.jobs[job], fence, snapshot, config) for job, fence in moves.items()
        )
        yield (
            f"The moves cost about {cost / HOUR:,.1f} node-hours: "
            f"{span(config.defrag.restart_time)} for each restart, and the work since the last "
            "checkpoint of a job with no signal."
        )


def _why_it_stays(job: Job, snapshot: Snapshot, config: Config) -> Reason | str:
    if config.daemon.observe_only or snapshot.reservations.pause is not None:
        return "slurm-nvl is paused or only observing"
    return evacuations.obstacle(job, snapshot, config) or Reason(ReasonCode.NO_ROOM)


def _until(job: Job) -> str:
    if math.isinf(job.due):
        return "with no time limit"
    return f"until {datetime.fromtimestamp(job.due):%F %H:%M} at the latest"


def _cost(job: Job, fence: Fence, snapshot: Snapshot, config: Config) -> float:
    """In node-seconds."""
    unsaved = min(snapshot.now - job.started, config.defrag.checkpoint_interval / 2)
    return len(fence.nodes) * (config.defrag.restart_time + (0 if job.marks.signal else unsaved))
