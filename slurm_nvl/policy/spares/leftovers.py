"""Which of a rack's nodes its slice leaves over: those that can be its spares."""

from __future__ import annotations

import math
from collections.abc import Collection

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.reports import is_suspect
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.model.snapshot import Job, Node, Snapshot
from slurm_nvl.policy.eligibility import Eligibility
from slurm_nvl.policy.spares.lending import is_borrower


class Leftovers:
    def __init__(
        self,
        snapshot: Snapshot,
        config: Config,
        failed: set[str],
        fences: Collection[Fence],
        returning: Collection[str],
        on_probation: Collection[str],
    ) -> None:
        """The `returning` nodes are about to be resumed, and count as healthy."""
        self.returning, self.on_probation = returning, on_probation
        self.snapshot, self.config, self.failed = snapshot, config, failed
        self.spares = snapshot.reservations.spare_nodes
        self.fenced = {node for fence in fences for node in fence.nodes}
        exclusive = (f for f in fences if (job := snapshot.jobs.get(f.job)) and job.marks.topo)
        self.fenced_exclusively = {node for fence in exclusive for node in fence.nodes}
        self.partly_reserved = snapshot.reservations.partly_reserved
        self.involved = {node for fence in fences for node in fence.involved}
        self.reserved = snapshot.reservations.site_nodes(snapshot.now, snapshot.now)

    def choose(self, racks: Collection[Rack]) -> dict[Rack, list[str]]:
        """Return each rack's left-over nodes, the best spare first."""
        opened = [*self._opened_for_full_rack_job(), *self._exclusive_racks()] if racks else []
        return {rack: [] if rack in opened else self._left_over_in(rack) for rack in racks}

    def is_doubtful(self, node: str) -> bool:
        comment = self.snapshot.nodes[node].comment
        back = node in self.returning or node in self.on_probation
        return back or bool(comment and is_suspect(comment))

    def _exclusive_racks(self) -> set[Rack]:
        """An --exclusive=topo job's racks, whose free nodes are its spares with no reservation."""
        nodes = {n for n, jobs in self.snapshot.occupants.items() if jobs[0].marks.topo}
        nodes |= self.fenced_exclusively
        return {rack for node in nodes if (rack := self.snapshot.rack_of.get(node))}

    def healthy(self, rack: Rack) -> list[str]:
        return [
            node.name
            for node in map(self.snapshot.nodes.__getitem__, rack.nodes)
            if node.name in self.returning or (self._fit(node) and node.name not in self.failed)
            if self.config.manages(node.partitions) and node.name not in self.snapshot.untested
        ]

    def _fit(self, node: Node) -> bool:
        """Whether the node can be a spare. One just resumed is silent until it next answers."""
        if node.healthy:
            return True
        return node.in_service and node.name in self.spares and self.is_doubtful(node.name)

    def shape_of(self, nodes: list[str]) -> Shape:
        partitions = self.snapshot.partitions_of(nodes)
        return max(self.config.shapes_of(partitions), key=lambda shape: (shape.spares, shape.nodes))

    def _left_over_in(self, rack: Rack) -> list[str]:
        healthy = self.healthy(rack)
        if not healthy:
            return []
        shape = self.shape_of(healthy)
        public = [node for node in healthy if node not in self.reserved]
        # Where the site's reservations leave room for a slice, the spares must leave it too.
        basis = public if len(public) >= shape.slice else healthy
        count = max(0, min(shape.spares, len(basis) - shape.slice))
        candidates = [node for node in reversed(public) if node not in self.fenced]
        if self.is_unsettled(rack):
            count = max(count, min(shape.spares, len(self.spares.intersection(candidates))))
        return sorted(candidates, key=self._cost)[:count]

    def is_unsettled(self, rack: Rack) -> bool:
        """Whether a job in the rack may be about to need a spare, so that none is given up yet."""
        for name in rack.nodes:
            node = self.snapshot.nodes[name]
            ailing = name in self.failed or node.silent or node.retiring
            ending = node.completing and node.in_service
            if name in self.involved or ending or (ailing and name in self.snapshot.occupants):
                return True
        return False

    def _cost(self, node: str) -> tuple[float, ...]:
        """Rank a node as a spare: the soonest free, then doubtful, risky, and present spares."""
        jobs = self.snapshot.occupants.get(node, ())
        busy = not all(is_borrower(job, self.config) for job in jobs)
        trusted = node not in self.returning, not self.is_doubtful(node)
        completing, asleep = self.snapshot.nodes[node].completing, self.snapshot.nodes[node].asleep
        due = max(job.due for job in jobs) if busy else 0
        shared = node in self.partly_reserved
        risk, is_spare = self.snapshot.risks.get(node, 0), node in self.spares
        return busy, due, asleep, shared, *trusted, -risk, not is_spare, bool(jobs), completing

    def _needs_spares(self, job: Job) -> bool:
        if job.marks.standby:
            shapes = self.config.shapes_of(job.partitions)
            return any(self._share_of_a_rack(job) > shape.slice for shape in shapes)
        return job.marks.full_rack and self.config.submit.allow_full_rack

    def _share_of_a_rack(self, job: Job) -> int:
        """Return the nodes it takes of a rack. With standbys, its working ones must fit a slice."""
        segment, standby = job.marks.segment, job.marks.standby
        if not 0 < standby < segment:
            return segment or min(job.size, self.config.rack.nodes) or 1
        fitting = (
            min(shape.nodes // segment, shape.slice // (segment - standby), job.size // segment)
            for shape in self.config.shapes_of(job.partitions)
        )
        return segment * (min(fitting, default=1) or 1)

    def _opened_for_full_rack_job(self) -> list[Rack]:
        """Return the racks that keep no spares for now, so that a job can have all of their nodes.

        Idle racks open for any such job. Busy ones open only for the job at the head of the queue.
        """
        waiting = [job for job in self.snapshot.jobs.values() if job.waits_for_nodes]
        wanting = [
            job
            for job in waiting
            if job.marks.topo or (job.marks.segment and self._needs_spares(job))
            if job.id not in self.snapshot.reservations.moves
        ]
        occupants = self.snapshot.occupants
        for job in sorted(wanting, key=lambda job: job.rank):
            permitted = Eligibility(job, self.snapshot, needed_for=0).permitted
            segment = self._share_of_a_rack(job)
            lacking: dict[Rack, int] = {}
            for rack in self.snapshot.racks:
                usable = [node for node in permitted(self.healthy(rack)) if node not in self.fenced]
                if len(usable) < segment:
                    continue
                if not job.marks.topo:
                    idle = sum(node not in occupants for node in usable)
                    lacking[rack] = max(0, segment - idle)
                elif self.reserved.isdisjoint(rack.nodes):
                    # Slurm keeps it out of any rack that has a job or a reserved node.
                    lacking[rack] = sum(node in occupants for node in rack.nodes)
            count = math.ceil(job.size / segment)
            racks = sorted(lacking, key=lacking.__getitem__)[:count]
            rivals = (other for other in waiting if set(other.partitions) & set(job.partitions))
            first = all(job.rank <= other.rank for other in rivals)
            if len(racks) == count and (first or not any(map(lacking.get, racks))):
                return racks
        return []
