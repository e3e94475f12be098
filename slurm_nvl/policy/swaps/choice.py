"""Which of a job's ranks a step of nvl-srun takes, beside the job's other steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence


def choose_ranks(
    count: int, allowed: Sequence[int], taken: Collection[int], rack_of: Mapping[int, str]
) -> list[int]:
    """Return `count` of the allowed ranks: free ones if there are enough, in one rack if they fit.

    A larger step takes the racks that no other step is in first, so that its segments are whole.
    """
    free = [rank for rank in allowed if rank not in taken]
    pool = free if len(free) >= count else list(allowed)
    by_rack: dict[str, list[int]] = {}
    for rank in pool:
        by_rack.setdefault(rack_of[rank], []).append(rank)
    for ranks in by_rack.values():
        if len(ranks) >= count:
            return ranks[:count]
    shared = {rack_of[rank] for rank in taken} if pool is free else set()
    return sorted(pool, key=lambda rank: rack_of[rank] in shared)[:count]
