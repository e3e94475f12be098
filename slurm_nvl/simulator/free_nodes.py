"""Free nodes, and which of them Slurm would give a job. A set of racks is a bit mask."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from slurm_nvl.model.racks import Rack

EVERY_RACK = -1
_RUN = re.compile(b"\x01+")


class FreeNodeIndex:
    def __init__(self, racks: Sequence[Rack], rack_size: int, packs_singles: bool) -> None:
        self._packs_singles = packs_singles
        self._size, self.total = rack_size, 0
        self._names = [node for rack in racks for node in rack.nodes]
        self._racks = racks
        self._number = {node: number for number, node in enumerate(self._names)}
        self._flags = bytearray(len(self._names))
        self._counts = [0] * len(racks)
        self._having = [0] * (max(len(rack.nodes) for rack in racks) + 1)  # racks, by free nodes
        self._having[0] = (1 << len(racks)) - 1

    def mark(self, node: str, rack: int, free: bool) -> None:
        """Record whether a node is free."""
        number = self._number[node]
        if free != self._flags[number]:
            change = 1 if free else -1
            self._flags[number] = free
            count, bit = self._counts[rack], 1 << rack
            self._having[count] ^= bit
            self._having[count + change] ^= bit
            self._counts[rack] += change
            self.total += change

    def nodes(self) -> Iterator[str]:
        number = -1
        while (number := self._flags.find(1, number + 1)) >= 0:
            yield self._names[number]

    def racks_having(self, count: int) -> int:
        """Return the mask of the racks that have at least `count` free nodes."""
        return sum(self._having[count:])

    def some_of(self, racks: Iterable[int], count: int) -> list[str]:
        """Return `count` free nodes from each rack."""
        return self._named([(rack, count) for rack in racks])

    def fits(self, size: int, segment: int) -> bool:
        roomy = any(self._having[segment or size :])
        return roomy and self.in_blocks(size, segment) is not None

    def in_blocks(
        self, size: int, segment: int, racks: int = EVERY_RACK, heavy: int = 0
    ) -> list[str] | None:
        """Return the nodes that topology/block would give a job, or None.

        Each segment goes to the rack with the fewest free nodes that holds it, and of several such
        racks to the last. The `heavy` racks come after all others.
        """
        if size > self.total:
            return None
        if size == 1 and not self._packs_singles:
            roomy = racks & ~self._having[0] & ((1 << len(self._racks)) - 1)
            roomy = roomy & ~heavy or roomy
            return self._named([((roomy & -roomy).bit_length() - 1, 1)]) if roomy else None
        if not segment and size > self._size:
            return self._in_fewest(size, racks)
        segment, shares = segment or size, list[tuple[int, int]]()
        counts = range(segment, len(self._having))
        last = self._by_free(counts, racks & heavy) if heavy else ()
        for rack in itertools.chain(self._by_free(counts, racks & ~heavy), last):
            shares.append((rack, taken := min(size, self._counts[rack] // segment * segment)))
            if not (size := size - taken):
                return self._named(shares)
        return None

    def _in_fewest(self, size: int, racks: int) -> list[str] | None:
        """Place a job with no segment: in the roomiest racks, and the tightest for the rest."""
        shares: list[tuple[int, int]] = []
        for _ in range(math.ceil(size / self._size)):
            rack = next(self._by_free(range(size, len(self._having)), racks), None)
            if rack is not None:
                return self._named([*shares, (rack, size)])
            rack = next(self._by_free(range(len(self._having) - 1, 0, -1), racks), None)
            if rack is None:
                break
            shares.append((rack, self._counts[rack]))
            size, racks = size - self._counts[rack], racks & ~(1 << rack)
        return None

    def anywhere(self, size: int) -> list[str] | None:
        """Place a job with no topology: the shortest free run that fits, else the longest ones."""
        if size > self.total:
            return None
        runs = sorted((run.end() - run.start(), run.start()) for run in _RUN.finditer(self._flags))
        chosen: list[str] = []
        while need := size - len(chosen):
            length, start = (
                runs.pop() if runs[-1][0] < need else next(r for r in runs if r[0] >= need)
            )
            chosen += self._names[start : start + min(length, need)]
        return chosen

    def _by_free(self, counts: range, racks: int) -> Iterator[int]:
        for count in counts:
            found = self._having[count] & racks
            while found:
                yield (rack := found.bit_length() - 1)
                found ^= 1 << rack

    def _named(self, shares: list[tuple[int, int]]) -> list[str]:
        flags, number = self._flags, self._number
        return [
            node
            for rack, count in shares
            for node in [name for name in self._racks[rack].nodes if flags[number[name]]][:count]
        ]
