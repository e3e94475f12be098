"""Do a job's groups of ranks each sit in one rack?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    """A group that straddles racks."""

    first_rank: int
    last_rank: int
    racks: tuple[str, ...]


def gpu_ranks(tasks: Sequence[str], gpus_per_node: int) -> list[str]:
    """The node of each GPU rank, from that of each task.

    A task that has several GPUs, as a torchrun has, numbers its own workers consecutively.
    """
    sharing = Counter(tasks)
    return [node for node in tasks for _ in range(max(1, gpus_per_node // sharing[node]))]


def cuts(ranks: Sequence[str], rack_of: Mapping[str, str], group: int) -> list[Cut]:
    """Return the groups that straddle racks. A group is a run of `group` consecutive ranks."""
    found = []
    for first in range(0, len(ranks), group):
        members = ranks[first : first + group]
        racks = tuple(dict.fromkeys(rack_of[node] for node in members))
        if len(racks) > 1:
            found.append(Cut(first, first + len(members) - 1, racks))
    return found
