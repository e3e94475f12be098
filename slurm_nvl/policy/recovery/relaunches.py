"""Undoing what Slurm does when a launch fails that a requeue of ours has brought about.

No node need be at fault. In Slurm 24.11, a slurmd that is reconfigured while a run ends refuses the
job's next run once, as "already running". Slurm then holds the job and drains the node.
"""

from __future__ import annotations

from slurm_nvl.model.actions import Plan, Resume
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import without_report
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.policy.spares.lending import is_borrower

_REQUEUE = 5  # seconds from a node's refusal to Slurm's requeue of the job, at most


def needs_a_relaunch(job: Job, snapshot: Snapshot, config: Config) -> bool:
    """Whether Slurm holds the job after a failed launch, and we are to lift that hold."""
    if job.priority or not job.held_for_its_launch or job.id in snapshot.reservations.moves:
        return False
    return _may_have_been_requeued_by_us(job, config) and not restart_obstacle(job, config)


def plan_resumes(snapshot: Snapshot, config: Config, plan: Plan) -> None:
    """Resume each node that took a job's new run for its old one. Slurm has since ended both."""
    reserved, names = snapshot.reservations, set[str]()
    for fence in (*reserved.fences.values(), *reserved.moves.values()):
        job = snapshot.jobs.get(fence.job)
        if job and _may_have_been_requeued_by_us(job, config):
            names |= fence.involved
    # A borrower has no fence, and Slurm no longer shows where its launch failed: only when.
    for job in snapshot.jobs.values():
        if needs_a_relaunch(job, snapshot, config):
            nodes = snapshot.nodes.values()
            names |= {each.name for each in nodes if 0 <= job.submitted - each.since <= _REQUEUE}
    for node in filter(None, map(snapshot.nodes.get, sorted(names))):
        if node.refused_a_second_run and node.comment == without_report(node.comment):
            plan.add(Resume(node, code=ReasonCode.LAUNCH_FAILED))


def _may_have_been_requeued_by_us(job: Job, config: Config) -> bool:
    marks = job.marks
    return bool(marks.restarts or marks.unproven or marks.moves) or is_borrower(job, config)
