"""A job's wait, segment and restarts, in plain words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from slurm_nvl.model.causes import reason_for
from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import REASON_PREFIX, SPARES, Job, Snapshot
from slurm_nvl.model.spans import span
from slurm_nvl.policy.defrag.eligible_nodes import EligibleNodes
from slurm_nvl.policy.defrag.proposal import agrees_to_move, propose
from slurm_nvl.policy.recovery.first_in_line import FIRST
from slurm_nvl.policy.spares.lending import is_borrower
from slurm_nvl.policy.swaps.lineup import Lineup, lineup_of
from slurm_nvl.policy.swaps.phases import RUNS_ON
from slurm_nvl.views.fault_costs import FaultCosts
from slurm_nvl.views.overview import retiring_nodes

_ON_SPARES = "a job gets only with --nvl-borrow or --nvl-full-rack"
_REASONS = {
    "Dependency": "It waits for another job to end",
    "JobHeldUser": "Its owner has put it on hold, which 'scontrol release' ends",
    "JobHeldAdmin": "An administrator has put it on hold",
    "BeginTime": "Its start time has not come; after a requeue, Slurm waits two minutes",
    "JobArrayTaskLimit": "Its array has as many tasks running as it allows",
    "Licenses": "It waits for a licence",
    "Partition": "Its partition is down, or does not allow its size or time limit",
    **dict.fromkeys(("QOS", "Assoc", "Max"), "A limit of its account or QOS holds it back"),
}


def explain(job: Job, snapshot: Snapshot, config: Config, history: History) -> list[str]:
    said = [f"Job {job.handle} is {job.state}{_place(job, snapshot)}."]
    if not config.manages(job.partitions):
        return [*said, "slurm-nvl does not manage its partition."]
    said.append(_segment(job, config))
    if job.on_nodes:
        said += [
            f"Its node {node} is retiring ({cause}), which leaves the job to finish."
            for node, cause in retiring_nodes(snapshot).items()
            if node in job.nodes
        ]
        said += _standbys(job, snapshot)
    elif job.queued:
        said += _wait(job, snapshot, config, history)
    elif job.state == "DEADLINE":
        said.append("Slurm ended it, because it could no longer finish before its deadline.")
    return [*said, *_restarts(job, snapshot, config)]


def _place(job: Job, snapshot: Snapshot) -> str:
    """Return the words that say where a job is, or was, such as " on 8 nodes in rack r02"."""
    racks = Counter(rack.name for n in sorted(job.nodes) if (rack := snapshot.rack_of.get(n)))
    if not racks:
        return ""
    nodes = f" on {racks.total()} node{'s' if racks.total() > 1 else ''}"
    if len(racks) == 1:
        return f"{nodes} in rack {next(iter(racks))}"
    return f"{nodes}: " + ", ".join(f"{count} in rack {rack}" for rack, count in racks.items())


def _segment(job: Job, config: Config) -> str:
    marks, shape = job.marks, min(config.shapes_of(job.partitions), key=lambda shape: shape.slice)
    if not marks.segment:
        if job.size <= shape.slice:
            return "It has no segments, and needs none: Slurm keeps a job of its size in one rack."
        cause = "it was submitted with --nvl-off" if marks.off else "none was set at submission"
        return (
            f"It has no segments ({cause}), so its groups may straddle racks. "
            "'nvl-sbatch --nvl-explain' with its options says more."
        )
    if marks.standby:
        return (
            f"Each of its segments has {marks.segment - marks.standby} working nodes and "
            f"{marks.standby} standby, inside one rack."
        )
    count = max(1, job.size // marks.segment)
    if count > 1:
        said = f"It is cut into {count} segments of {marks.segment} nodes, each inside one rack"
    else:
        said = f"It is cut into 1 segment of {marks.segment} nodes, inside one rack"
    if marks.group:
        said += f", so that its groups of {marks.group} GPUs stay on NVLink"
    if marks.full_rack:
        return f"{said}. It takes the spares too, and goes without their protection."
    return f"{said}. A rack gives a job at most {shape.slice}, and leaves {shape.spares} over."


def _standbys(job: Job, snapshot: Snapshot) -> Iterator[str]:
    if not job.has_standbys:
        return
    yield from _past_swaps(job, snapshot)
    if job.swaps.leaving:
        yield f"It is leaving {brief(job.swaps.leaving)}."
    lineup = lineup_of(job, snapshot)
    if lineup.standbys:
        only = "" if job.reruns_its_script else ", but only under nvl-srun"
        yield f"{brief(lineup.standbys)} can take a failed node's place{only}."
    bare = {snapshot.rack_of[n].name for n in lineup.working if not lineup.standby_for(n)}
    if bare:
        yield f"No standby is left in {', '.join(sorted(bare))}: a fault there requeues the job."


def _past_swaps(job: Job, snapshot: Snapshot) -> Iterator[str]:
    lineup = Lineup(snapshot.racks, job.swaps.origin, job.marks, job.shunned)
    for name in job.swaps.left:
        node, said = snapshot.nodes.get(name), f"{name} has left it"
        if node and node.failed:
            fault, age = node.reason.removeprefix(REASON_PREFIX), max(snapshot.now - node.since, 1)
            said = f"{name} failed ({fault}) {span(age)} ago"
        standby = lineup.standby_for(name) if name in lineup.working else None
        yield f"{said}, and standby {standby} replaced it." if standby else f"Standby {said}."
        lineup.drop([name])


def _wait(job: Job, snapshot: Snapshot, config: Config, history: History) -> Iterator[str]:
    booked = snapshot.reservations
    fence = booked.fences.get(job.id) or booked.moves.get(job.id)
    if fence and fence.serves:
        doing = "Jobs are being moved for it" if fence.serves == job.id else "It is being moved"
        yield f"{doing}, and it will start on {brief(fence.nodes)}."
    elif fence:
        cause = f"{brief(fence.failed)} failed" if fence.failed else "It ended with an error"
        if fence.evacuates and not fence.failed:
            cause = "Its rack is being emptied"
        elif fence.asked:
            cause = f"It is requeued because {reason_for(fence.asked, brief(fence.failed))}"
        yield f"{cause}, and {brief(fence.nodes)} are kept for its restart."
    if job.priority == FIRST:
        yield "A fault has left it with no room, so it is first in line."
    if job.at_requeue_limit:
        yield "Slurm holds it after too many failed launches, until an administrator releases it."
    elif job.waits_on_limit or not (fence or job.waits_for_nodes):
        known = (words for start, words in _REASONS.items() if job.reason.startswith(start))
        yield f"{next(known, 'It does not wait for nodes')} (Slurm says: {job.reason})."
    elif fence:
        return
    elif snapshot.partitions_of(booked.guarded_nodes & snapshot.nodes.keys()) & set(job.partitions):
        yield "No job starts for the moment, so that one that is restarting keeps its quota."
    elif job.reservation:
        offered = job.reservation == SPARES
        yield "It may start on idle spares." if offered else "It waits for its reservation's nodes."
    elif snapshot.hidden:
        unseen = " and ".join(snapshot.hidden)
        yield "It waits for nodes."
        yield from _kept_from_it(job, snapshot)
        yield f"Slurm hides {unseen} from users, so no more can be said."
    else:
        yield from _wait_for_nodes(job, snapshot, config, history)


def _wait_for_nodes(
    job: Job, snapshot: Snapshot, config: Config, history: History
) -> Iterator[str]:
    eligible = EligibleNodes(job, snapshot, config)
    rivals = (other for other in snapshot.jobs.values() if other.waits_for_nodes)
    ahead = sum(
        o.rank < job.rank and not set(o.partitions).isdisjoint(job.partitions) for o in rivals
    )
    if ahead:
        yield f"{ahead:,} waiting job{'s are' if ahead > 1 else ' is'} ahead of it."
    yield from _kept_from_it(job, snapshot)
    if eligible.wait is None:
        yield "Too few of the nodes that it may use are in service, and neither spare nor reserved."
    elif eligible.free_segments >= eligible.segments:
        yield "Enough nodes are free, so it starts when Slurm's scheduler gives it its turn."
    elif eligible.free_nodes < job.size:
        yield f"It needs {job.size} nodes, and {eligible.free_nodes} are free, not counting spares."
    else:
        yield (
            f"{eligible.free_nodes} nodes are free, but scattered: they make "
            f"{eligible.free_segments} of the {eligible.segments} sets of {eligible.segment} in "
            "one rack that it needs."
        )
        proposal = propose(snapshot, config, history)
        if proposal.job and proposal.job.handle == job.handle:
            who = "the daemon will" if config.defrag.enabled else "an administrator can"
            yield f"Moving {len(proposal.moves)} of the running jobs would make room, as {who} do."
        elif why := proposal.passed_over.get(job.id) or proposal.obstacle:
            yield f"No job is moved for it: {why}."
    if eligible.wait and math.isfinite(eligible.wait):
        yield f"Time limits make room within {span(eligible.wait)}."


def _kept_from_it(job: Job, snapshot: Snapshot) -> Iterator[str]:
    """Name closed racks and idle spares. Where reservations are hidden, the nodes' states tell."""
    booked, idle = snapshot.reservations, []
    for rack in snapshot.racks:
        nodes = [node for name in rack.nodes if job.suits(node := snapshot.nodes[name])]
        if nodes and (closure := booked.closed.get(rack.name)):
            yield f"Rack {rack.name} is closed ({closure.why})."
        elif nodes and all("maintenance" in node.states for node in nodes):
            yield f"Rack {rack.name} is closed, or reserved for maintenance."
        else:
            idle += [node for node in nodes if node.in_service and not node.busy]
    if spares := [node.name for node in idle if node.name in booked.spare_nodes]:
        yield f"{brief(spares)} are idle, but held as spares, which {_ON_SPARES}."
    elif snapshot.hidden and idle:
        names = brief(node.name for node in idle)
        yield f"{names} are idle, but some may be held as spares, which {_ON_SPARES}."


def _restarts(job: Job, snapshot: Snapshot, config: Config) -> Iterator[str]:
    marks = job.marks
    if marks.restarts:
        times = "once" if marks.restarts == 1 else f"{marks.restarts} times"
        yield f"slurm-nvl has requeued it {times}."
    if job.request and job.request.cause:
        yield f"It is yet to be restarted: {reason_for(job.request.cause, job.request.node)}."
    if marks.note and not (job.has_standbys and marks.note.startswith(RUNS_ON)):  # said above
        yield f"slurm-nvl's latest message: {marks.note}."
    if job.state not in ("RUNNING", "PENDING"):
        return
    if is_borrower(job, config):
        yield "It is a borrower: it is requeued whenever a recovery needs its nodes."
    elif agrees_to_move(job, config):
        yield "It may be signalled and moved, to free a rack."
    if job.state == "PENDING" or is_borrower(job, config):
        return
    if config.daemon.observe_only or snapshot.reservations.pause is not None:
        yield "slurm-nvl is paused or only observing, so the job loses its racks if a node fails."
    elif fault := FaultCosts(snapshot, config).of(job):
        if fault.cause:
            yield f"If a node fails it does not restart in place, as {fault.cause}: {fault.words}."
        elif not job.has_standbys:
            yield f"If a node fails, {fault.words}."
