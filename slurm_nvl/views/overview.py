"""The cluster in a few figures: what status draws and the metrics export."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from slurm_nvl.model.reports import report_in
from slurm_nvl.model.rules import RETIRING
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import RETIRING_PREFIX, Snapshot
from slurm_nvl.policy.spares.lending import is_borrower
from slurm_nvl.policy.swaps.lineup import lineup_of
from slurm_nvl.views.fault_costs import FaultCost, FaultCosts

USES = ("busy", "free", "spare", "lent", "fenced", "reserved", "drained")


def retiring_nodes(snapshot: Snapshot) -> dict[str, str]:
    """Return why each retiring node retires, whether or not the daemon has drained it yet."""
    found = {}
    for node in snapshot.nodes.values():
        if node.retiring:
            found[node.name] = node.reason.removeprefix(RETIRING_PREFIX)
        elif cause := report_in(node.comment, RETIRING):
            found[node.name] = cause
    return found


def standbys(snapshot: Snapshot) -> dict[str, list[str]]:
    """Return the remaining standbys of each running job that started with any."""
    jobs = (job for job in snapshot.jobs.values() if job.has_standbys)
    return {job.handle: lineup_of(job, snapshot).standbys for job in jobs}


def swapping_jobs(snapshot: Snapshot) -> dict[str, tuple[str, ...]]:
    """Return the nodes that each job in a swap is leaving."""
    jobs = (job for job in snapshot.jobs.values() if job.has_standbys)
    return {job.handle: job.swaps.leaving for job in jobs if job.swaps.leaving}


@dataclass(frozen=True)
class RackUse:
    name: str
    nodes: dict[str, str]  # each one's use
    slice: int

    def count(self, *uses: str) -> int:
        return sum(use in uses for use in self.nodes.values())


@dataclass(frozen=True)
class Overview:
    racks: tuple[RackUse, ...]
    racks_with_a_spare: list[str]
    fault_costs: dict[str, FaultCost]  # by running job

    @property
    def unprotected(self) -> dict[str, str]:
        """The running jobs that would not restart in place, and why. Borrowers expect that."""
        return {job: each.cause for job, each in self.fault_costs.items() if each.cause}

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(use for rack in self.racks for use in rack.nodes.values())
        return {use: found[use] for use in USES}

    @property
    def free_slices(self) -> int:
        return sum(rack.count("free") // rack.slice for rack in self.racks)

    @property
    def fragmentation(self) -> float:
        """The share of the free nodes that lie outside whole free slices."""
        free = sum(rack.count("free") for rack in self.racks)
        return sum(rack.count("free") % rack.slice for rack in self.racks) / free if free else 0.0


def rack_uses(snapshot: Snapshot, config: Config) -> tuple[RackUse, ...]:
    """Return what each node of the managed racks is used for."""
    booked = snapshot.reservations
    fenced = {n for fence in (*booked.fences.values(), *booked.moves.values()) for n in fence.nodes}
    reserved = booked.site_nodes(snapshot.now, snapshot.now)

    def use(name: str) -> str:
        node, jobs = snapshot.nodes[name], snapshot.occupants.get(name)
        if node.retiring and node.busy:
            return "busy"
        if not (node.healthy or (node.in_service and "powering_up" in node.states)):
            return "drained"
        if jobs or node.completing or node.busy:
            lent = jobs and name in booked.spare_nodes and all(is_borrower(j, config) for j in jobs)
            return "lent" if lent else "busy"
        if name in fenced:
            return "fenced"
        if name in booked.spare_nodes:
            return "spare"
        return "reserved" if name in reserved or node.reserved else "free"

    racks = []
    for rack in snapshot.racks:
        if shapes := config.shapes_of(snapshot.partitions_of(rack.nodes)):
            size = min(shape.slice for shape in shapes)
            racks.append(RackUse(rack.name, {node: use(node) for node in rack.nodes}, size))
    return tuple(racks)


def survey(snapshot: Snapshot, config: Config) -> Overview:
    costs, racks = FaultCosts(snapshot, config), rack_uses(snapshot, config)
    by_job = {
        job.handle: cost
        for job in snapshot.jobs.values()
        if job.state == "RUNNING" and config.manages(job.partitions)
        if (cost := costs.of(job))
    }
    return Overview(racks, [rack.name for rack in racks if costs.has_a_spare(rack.name)], by_job)
