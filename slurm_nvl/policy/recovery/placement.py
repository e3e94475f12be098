"""Choosing the nodes on which a job restarts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from slurm_nvl.model.racks import Rack
from slurm_nvl.model.reports import is_suspect
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.eligibility import Eligibility
from slurm_nvl.policy.spares.lending import is_borrower


def kept_to_the_end(job: Job, origin: frozenset[str]) -> frozenset[str]:
    """Return `origin` less the nodes that swaps have left, which may be another job's by now."""
    return origin.difference(job.marks.swaps.left) if job.marks.standby else origin


class Pool:
    """The nodes that recoveries can draw on, and which job has claimed each."""

    def __init__(self, snapshot: Snapshot, config: Config, failed: set[str]) -> None:
        self._snapshot, self._config, self._failed = snapshot, config, failed
        self._spares = snapshot.reservations.spare_nodes
        self._partly_reserved = snapshot.reservations.partly_reserved
        self._moving = {n for fence in snapshot.reservations.moves.values() for n in fence.nodes}
        # The hook of a job that has just failed is about to fence these.
        self._claims = {
            node: job.id
            for job in snapshot.jobs.values()
            if job.state == "COMPLETING" and job.troubled and not is_borrower(job, config)
            for node in job.nodes
        }
        for fence in snapshot.reservations.fences.values():
            job = snapshot.jobs.get(fence.job)
            # Until a job is let into its fence, a more deserving one may take its replacements.
            settled = job and (job.reservation == fence.name or job.on_nodes)
            self.claim(fence.job, fence.nodes if settled else fence.nodes & fence.origin)

    def claim(self, job: str, nodes: Iterable[str]) -> None:
        self._claims.update(dict.fromkeys(nodes, job))

    def not_won_by_others(self, nodes: Iterable[str], job: str) -> frozenset[str]:
        return frozenset(node for node in nodes if not self._is_anothers(node, job))

    def _is_anothers(self, node: str, job: str) -> bool:
        return self._claims.get(node, job) != job

    def borrowers_on(self, nodes: Iterable[str], job: Job) -> list[Job]:
        """The borrowers that stand in the job's way on these nodes."""
        found = {other.id: other for node in nodes for other in self._others(node, job)}
        return [other for other in found.values() if is_borrower(other, self._config)]

    def survivors(self, job: Job, origin: frozenset[str]) -> frozenset[str]:
        """Return the job's own nodes that are still worth reserving."""
        origin = kept_to_the_end(job, origin)
        nodes = self._eligibility(job, origin).worth_holding(origin)
        return frozenset(node for node in nodes if self._unclaimed(node, job, origin))

    def place(
        self, job: Job, origin: frozenset[str], fenced: frozenset[str], free_by: float = 0
    ) -> frozenset[str] | None:
        """Choose a full set of nodes: in the same racks if possible, else moving whole segments.

        With `free_by`, nodes count whose jobs reach their time limits by then.
        """
        racks = Counter(self._snapshot.rack_of[node] for node in sorted(origin))
        origin = kept_to_the_end(job, origin)
        usable, chosen = self._eligibility(job, origin).usable, set[str]()
        homeless: list[int] = []  # the size of each segment that its own rack has no room for

        def offer(rack: Rack) -> list[str]:
            nodes = [
                node
                for node in usable(rack.nodes)
                if node not in chosen and self._unclaimed(node, job, origin, free_by)
            ]
            return sorted(nodes, key=lambda node: self._cost(node, job, origin, fenced))

        for rack, count in racks.items():
            segment = job.marks.segment
            size = segment if segment and count % segment == 0 else count
            nodes = offer(rack)
            kept = min(count, len(nodes) - len(nodes) % size)
            chosen.update(nodes[:kept])
            homeless += [size] * ((count - kept) // size)
        for size in sorted(homeless, reverse=True):
            # Another rack's spares are there for its own jobs.
            takes_spares = job.marks.full_rack or job.marks.standby
            spared = frozenset() if takes_spares else self._spares - fenced
            rooms = [[n for n in offer(rack) if n not in spared] for rack in self._snapshot.racks]
            rooms = [room for room in rooms if len(room) >= size]
            if not rooms:
                return None
            best = min(rooms, key=lambda room: self._room_cost(room, size, job, fenced))
            chosen.update(best[:size])
        if job.marks.topo:  # any other job in one of its racks would keep it from starting
            for rack in {self._snapshot.rack_of[node] for node in chosen}:
                chosen.update(offer(rack))
        return frozenset(chosen)

    def _others(self, node: str, job: Job) -> list[Job]:
        return [other for other in self._snapshot.occupants.get(node, ()) if other.id != job.id]

    def _eligibility(self, job: Job, origin: frozenset[str]) -> Eligibility:
        needed_for = max(job.time_limit, self._config.recovery.fence_lease)
        return Eligibility(job, self._snapshot, needed_for, self._failed, own=origin)

    def _unclaimed(self, name: str, job: Job, origin: frozenset[str], free_by: float = 0) -> bool:
        """Whether no other recovery has the node, and each job there shared it, or will leave."""
        if self._is_anothers(name, job.id):
            return False
        shared = name in origin and (job.on_nodes or "mixed" in self._snapshot.nodes[name].states)
        return shared or self._free_at(name, job) <= free_by

    def _free_at(self, node: str, job: Job) -> float:
        """Return when the other jobs that cannot be evicted leave the node, or 0 if it has none."""
        others = self._others(node, job)
        return max((each.due for each in others if not is_borrower(each, self._config)), default=0)

    def _cost(
        self, node: str, job: Job, origin: frozenset[str], fenced: frozenset[str]
    ) -> tuple[float, ...]:
        """Rank a node: survivors, then the soonest free, earlier choices, least risk, spares."""
        return (
            node not in origin,
            self._snapshot.nodes[node].asleep,
            node in self._partly_reserved,
            node not in origin and self._free_at(node, job),
            bool(self._others(node, job)),
            self._snapshot.nodes[node].completing and node not in origin,
            node not in fenced,
            node not in origin and is_suspect(self._snapshot.nodes[node].comment),
            node not in origin and self._snapshot.risks.get(node, 0),
            node not in self._spares,
            node in self._moving,
        )

    def _room_cost(
        self, room: list[str], size: int, job: Job, fenced: frozenset[str]
    ) -> tuple[int, ...]:
        """Rank a rack: the earlier choice, one no move needs, fewest evictions, tightest fit."""
        nodes = room[:size]
        moving, evictions = not self._moving.isdisjoint(nodes), len(self.borrowers_on(nodes, job))
        return fenced.isdisjoint(nodes), moving, evictions, len(room)
