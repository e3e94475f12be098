"""What a waiting job could have of the cluster, and when."""

from __future__ import annotations

import math

from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.eligibility import Eligibility


class EligibleNodes:
    """The nodes that one waiting job could have, rack by rack. No spare is among them."""

    def __init__(self, job: Job, snapshot: Snapshot, config: Config) -> None:
        self.job, self.snapshot, self.config = job, snapshot, config
        self.slice = min(shape.slice for shape in config.shapes_of(job.partitions))
        # Without a segment, Slurm keeps a job in one rack if it is small enough.
        self.segment = job.marks.segment or (job.size if 0 < job.size <= self.slice else 1)
        self.segments = max(1, math.ceil(job.size / self.segment))
        usable, spares = self.eligibility(job).usable, snapshot.reservations.spare_nodes
        self.racks = [
            [node for node in usable(rack.nodes) if node not in spares] for rack in snapshot.racks
        ]
        self.free = [
            [n for n in rack if n not in snapshot.occupants and not snapshot.nodes[n].completing]
            for rack in self.racks
        ]
        self.free_nodes = sum(map(len, self.free))
        self.free_segments = sum(len(rack) // self.segment for rack in self.free)
        self.wait = self._wait()

    def eligibility(self, job: Job) -> Eligibility:
        """Return the rule for a job that starts after a move, and runs to its time limit."""
        move = self.config.defrag.grace + self.config.recovery.fence_lease
        return Eligibility(job, self.snapshot, move + job.time_limit)

    def reserved(self, job: Job) -> set[str]:
        return self.eligibility(job).reserved

    def _wait(self) -> float | None:
        """Return the seconds until time limits make room, or None if they never could."""
        now, running = self.snapshot.now, self.snapshot.jobs.values()
        ends: dict[str, float] = {}
        for job in sorted((job for job in running if job.on_nodes), key=lambda job: job.due):
            ends |= dict.fromkeys(job.nodes, max(job.due, now))
        times: list[float] = []
        for rack in self.racks:
            times += sorted([ends.get(n, now) for n in rack])[self.segment - 1 :: self.segment]
        return sorted(times)[self.segments - 1] - now if len(times) >= self.segments else None
