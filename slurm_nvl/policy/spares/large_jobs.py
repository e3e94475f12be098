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
