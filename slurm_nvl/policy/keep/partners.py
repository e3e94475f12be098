"""Which node has the copy of each rank's files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

_MOST_WARDS = 2  # ranks whose copies one node has


def partners_of(racks: Sequence[str]) -> list[int]:
    """Given each rank's rack, return each rank's partner: one in another rack, if there is room.

    Each node is the partner of one rank, unless a rack has over half of them.
    """
    by_rack: dict[str, list[int]] = defaultdict(list)
    for rank, rack in enumerate(racks):
        by_rack[rack].append(rank)
    largest, *rest = sorted(by_rack.values(), key=len, reverse=True)
    others = [rank for rack in rest for rank in rack]
    if len(largest) <= len(others):
        partners = _shifted(largest + others, len(largest))
    else:
        partners = _shifted(largest, 1) | dict(zip(others, largest, strict=False))
        partners |= dict(zip(largest, others * _MOST_WARDS, strict=False))
    return [partners[rank] for rank in range(len(racks))]


def _shifted(ranks: list[int], by: int) -> dict[int, int]:
    return dict(zip(ranks, ranks[by:] + ranks[:by], strict=True))
