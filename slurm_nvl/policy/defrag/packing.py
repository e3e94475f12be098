"""The cheapest jobs to move so that one more fits, in counts of nodes alone.

This is bin packing, which is too slow to solve exactly, so a beam search tries sets of jobs to
move. Each step packs the waiting job and the moved ones, largest segment first. For the first
segment that has no room, which may be a moved job's, it tries the cheapest ways of making some.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_PACKINGS = 800  # about how many sets are tried in all
_WIDEST, _BRANCHES = 8, 24


@dataclass(frozen=True, eq=False)
class Load:
    """A job, as counts of nodes. Racks are numbered from 0."""

    id: str
    segment: int
    segments: int
    cost: float = 0
    frees: Mapping[int, int] = field(default_factory=dict)  # nodes by rack, if it leaves


Barred = Callable[[Load], Collection[int]]
_Moved = frozenset[Load]


class _Packed(NamedTuple):
    racks: dict[Load, list[int]]
    short: int  # nodes that the segments without room lack
    wanted: int  # the size of the first such segment
    free: list[int]  # each rack's free nodes when that segment's turn came
    barred: Collection[int]  # the racks that this segment may not use


def make_room(
    free: Sequence[int],
    waiting: Load,
    movable: Sequence[Load],
    most_moves: int,
    barred: Barred = lambda load: (),
) -> dict[Load, list[int]] | None:
    """The rack of each segment of the waiting job and of those that move, or None."""
    return _Search(free, waiting, movable, most_moves, barred).run()


def _cost(moved: _Moved) -> float:
    return math.fsum(load.cost for load in moved)


class _Search:
    def __init__(
        self,
        free: Sequence[int],
        waiting: Load,
        movable: Sequence[Load],
        most_moves: int,
        barred: Barred,
    ) -> None:
        self.free, self.waiting, self.most_moves, self.barred = free, waiting, most_moves, barred
        self.tenants: dict[int, list[Load]] = {}
        for load in sorted(movable, key=lambda load: load.segment):
            for rack in load.frees:
                self.tenants.setdefault(rack, []).append(load)
        prices = sorted(load.cost / (load.segment * load.segments) for load in movable)
        self.node_price = prices[len(prices) // 2] if prices else 0
        self.known: dict[tuple[int, int, _Moved], list[tuple[float, _Moved]]] = {}

    def run(self) -> dict[Load, list[int]] | None:
        nothing: _Moved = frozenset()
        start = self.pack(nothing)
        if not start.short:
            return start.racks
        steps = self.waiting.segments - len(start.racks[self.waiting]) + 1
        width = max(1, min(_WIDEST, _PACKINGS // (steps * _BRANCHES)))
        branches = max(4, min(_BRANCHES, _PACKINGS // steps))
        best, least = None, math.inf
        beam, seen = [(nothing, start)], set[_Moved]()
        while beam and len(seen) < 2 * max(_PACKINGS, steps * branches):
            ahead = []
            for moved, packed in beam:
                ways = heapq.nsmallest(branches, self.ways(moved, packed), key=lambda way: way[0])
                for trial in (moved | more for _, more in ways):
                    if (cost := _cost(trial)) >= least or trial in seen:
                        continue
                    seen.add(trial)
                    if (result := self.pack(trial)).short:
                        ahead.append((cost + self.node_price * result.short, trial, result))
                    else:
                        best, least = trial, cost
            beam = [state[1:] for state in sorted(ahead, key=lambda state: state[0])[:width]]
        return None if best is None else self.pack(self.pruned(best)).racks

    def pruned(self, moved: _Moved) -> _Moved:
        """Drop the moves that later ones have made unnecessary, the dearest first."""
        for load in sorted(moved, key=lambda load: (-load.cost, load.id)):
            if not self.pack(moved - {load}).short:
                moved -= {load}
        return moved

    def pack(self, moved: _Moved) -> _Packed:
        """Put each segment into the rack with the fewest free nodes that has room for it.

        A segment that fits nowhere uses up the rack with the most, and the nodes that it still
        lacks are added to `short`.
        """
        free = list(self.free)
        for load in moved:
            for rack, count in load.frees.items():
                free[rack] += count
        holes: list[list[int]] = [[] for _ in range(max(free) + 1)]  # racks, by their free nodes
        for rack, count in enumerate(free):
            holes[count].append(rack)
        packed, short = _Packed({}, 0, 0, free, ()), 0
        for load in sorted([self.waiting, *moved], key=lambda load: (-load.segment, load.id)):
            size, barred = load.segment, self.barred(load)
            racks = packed.racks[load] = []
            order = (*range(size, len(holes)), *range(min(size, len(holes)) - 1, 0, -1))
            for _ in range(load.segments):
                found = (r for count in order for r in reversed(holes[count]) if r not in barred)
                rack = next(found, -1)
                taken = min(size, free[rack]) if rack >= 0 else 0
                if taken == size:
                    racks.append(rack)
                elif not short:
                    packed = packed._replace(wanted=size, free=list(free), barred=barred)
                short += size - taken
                if taken:
                    holes[free[rack]].remove(rack)
                    free[rack] -= taken
                    holes[free[rack]].append(rack)
        return packed._replace(short=short)

    def ways(self, moved: _Moved, packed: _Packed) -> Iterator[tuple[float, _Moved]]:
        """Further jobs whose leaving makes room for the segment that has none."""
        gone: dict[int, _Moved] = {}
        for load in moved:
            for rack in load.frees:
                gone[rack] = gone.get(rack, frozenset()) | {load}
        for rack, tenants in self.tenants.items():
            if rack not in packed.barred:
                key = rack, packed.wanted - packed.free[rack], gone.get(rack, frozenset())
                if key not in self.known:
                    staying = [load for load in tenants if load not in moved]
                    self.known[key] = _cheapest(staying, rack, key[1])
                for way in self.known[key]:
                    if len(moved) + len(way[1]) <= self.most_moves:
                        yield way


def _cheapest(tenants: list[Load], rack: int, need: int) -> list[tuple[float, _Moved]]:
    """The cheapest set that frees `need` nodes, for each bound on its largest segment.

    Small segments may cost more to move, but they are more likely to find room.
    """
    if sum(load.frees[rack] for load in tenants) < need:
        return []
    best: dict[int, tuple[float, tuple[Load, ...]]] = {0: (0, ())}
    found: dict[int, tuple[float, tuple[Load, ...]]] = {}
    for load in tenants:  # by rising segment
        count = load.frees[rack]
        for freed, (cost, loads) in list(best.items()):
            total = min(need, freed + count)
            if total not in best or cost + load.cost < best[total][0]:
                best[total] = cost + load.cost, (*loads, load)
        if need in best:
            found[load.segment] = best[need]
    return [(cost, frozenset(loads)) for cost, loads in dict.fromkeys(found.values())]
