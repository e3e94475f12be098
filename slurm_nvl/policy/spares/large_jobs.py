"""Large jobs: those of a slice or more, which a fault keeps waiting longest for new nodes."""

from __future__ import annotations

from collections.abc import Collection

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot


def is_large(job: Job, config: Config) -> bool:
    return any(job.size >= shape.slice for shape in config.shapes_of(job.partitions))


def large_jobs_in(
    rack: Rack, snapshot: Snapshot, config: Config, fences: Collection[Fence]
) -> list[Job]:
    """Return the large jobs that run in the rack, or are about to start there behind a fence."""
    jobs = {job.id: job for node in rack.nodes for job in snapshot.occupants.get(node, ())}
    for fence in fences:
        if fence.job in snapshot.jobs and not fence.nodes.isdisjoint(rack.nodes):
            jobs[fence.job] = snapshot.jobs[fence.job]
    return [job for job in jobs.values() if is_large(job, config)]


def an_unsegmented_job_waits(snapshot: Snapshot, config: Config) -> bool:
    """Whether a job of more than a slice waits that has no segments, and may need whole racks."""
    waiting = (job for job in snapshot.jobs.values() if job.waits_for_nodes)
    return any(
        job.size > shape.slice
        for job in waiting
        if not job.marks.segment
        for shape in config.shapes_of(job.partitions) or {config.rack}
    )
