"""What a waiting job could have of the cluster, and when."""

from __future__ import annotations

import math

from slurm_nvl.model.reports import report_in
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot


class EligibleNodes:
    """The nodes that one waiting job could have, rack by rack. No spare is among them."""

    def __init__(self, job: Job, snapshot: Snapshot, config: Config) -> None:
        self.job, self.snapshot, self.config = job, snapshot, config
        self.slice = min(shape.slice for shape in config.shapes_of(job.partitions))
        # Without a segment, Slurm keeps a job in one rack if it is small enough.
        self.segment = job.marks.segment or (job.size if 0 < job.size <= self.slice else 1)
        self.segments = max(1, math.ceil(job.size / self.segment))
        barred = self.reserved(job) | snapshot.reservations.spare_nodes
        picky = job.excluded or job.constraint  # else its partitions alone decide, which is quicker
        self.racks = [
            [
                node.name
                for node in map(snapshot.nodes.__getitem__, rack.nodes)
                if node.name not in barred and node.healthy
                if (job.suits(node) if picky else not node.partitions.isdisjoint(job.partitions))
                if not (node.comment and report_in(node.comment))
            ]
            for rack in snapshot.racks
        ]
        self.free = [
            [n for n in rack if n not in snapshot.occupants and not snapshot.nodes[n].completing]
            for rack in self.racks
        ]
        self.free_nodes = sum(map(len, self.free))
        self.free_segments = sum(len(rack) // self.segment for rack in self.free)
        self.wait = self._wait()

    def reserved(self, job: Job) -> set[str]:
        now = self.snapshot.now
        horizon = self.config.defrag.grace + self.config.recovery.fence_lease + job.time_limit
        return self.snapshot.reservations.site_nodes(now, now + horizon)

    def _wait(self) -> float | None:
        """Until time limits alone make room, or None if even an empty cluster would have none."""
        now, running = self.snapshot.now, self.snapshot.jobs.values()
        ends: dict[str, float] = {}
        for job in sorted((job for job in running if job.on_nodes), key=lambda job: job.due):
            ends |= dict.fromkeys(job.nodes, max(job.due, now))
        times: list[float] = []
        for rack in self.racks:
            times += sorted([ends.get(n, now) for n in rack])[self.segment - 1 :: self.segment]
        return sorted(times)[self.segments - 1] - now if len(times) >= self.segments else None
