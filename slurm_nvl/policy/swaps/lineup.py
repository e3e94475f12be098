"""Which node of a job has which rank. The daemon and the job work this out alike."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from slurm_nvl.model.marks import Marks
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.model.swaps import Swaps


class Lineup:
    """A job's ranks. A rack's lemons, or else its last nodes, stand by for its segments there."""

    def __init__(
        self,
        racks: Iterable[Rack],
        origin: Collection[str],
        marks: Marks,
        shunned: Collection[str] = (),
    ) -> None:
        self.working: list[str] = []  # by rank
        self.rack_of: dict[int, str] = {}  # by rank
        self.unreplaced: list[str] = []  # those of them that have left, and had no standby
        self._standbys: dict[str, list[str]] = {}  # by node: those of its rack, in one shared list
        for rack in racks:
            nodes = [node for node in rack.nodes if node in origin]
            count = math.ceil(len(nodes) / marks.segment) * (marks.segment - marks.standby)
            nodes.sort(key=shunned.__contains__)
            for node in nodes[:count]:
                self.rack_of[len(self.working)] = rack.name
                self.working.append(node)
            self._standbys |= dict.fromkeys(nodes, nodes[count:])
        # It goes on listing a node that has left, under the rank that it had.
        self.rank_of = {node: rank for rank, node in enumerate(self.working)}

    @property
    def standbys(self) -> list[str]:
        return [node for node, waiting in self._standbys.items() if node in waiting]

    def standby_for(self, node: str) -> str | None:
        return next(iter(self._standbys.get(node, ())), None)

    def drop(self, nodes: Iterable[str]) -> None:
        """Replace these nodes by standbys, in the order they left. A repeat changes nothing."""
        for node in nodes:
            waiting = self._standbys.get(node, [])
            if node in waiting:
                waiting.remove(node)
            elif node in self.working and waiting:
                rank = self.rank_of[waiting[0]] = self.rank_of[node]
                self.working[rank] = waiting.pop(0)
            elif node in self.working and node not in self.unreplaced:
                self.unreplaced.append(node)


def record_of(job: Job) -> Swaps:
    """Return the run's record, or a new one, in which its steps show any node already lost."""
    if job.swaps.began:
        return job.swaps
    return Swaps(job.started, job.ran_on.union(*(step.nodes for step in job.steps)))


def lineup_of(job: Job, snapshot: Snapshot, leaving: Iterable[str] = ()) -> Lineup:
    record = record_of(job)
    lineup = Lineup(snapshot.racks, record.origin, job.marks, job.shunned)
    lineup.drop((*record.left, *record.leaving, *leaving))
    return lineup


def joining(job: Job, snapshot: Snapshot, record: Swaps) -> set[str]:
    """Return the standbys that get a rank in the swap that this record has open."""
    lineup = Lineup(snapshot.racks, record.origin, job.marks, job.shunned)
    lineup.drop(record.left)
    before = set(lineup.working)
    lineup.drop(record.leaving)
    return set(lineup.working) - before
