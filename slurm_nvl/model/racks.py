"""Which nodes share an NVLink domain."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

MAX_LEVELS = 16

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Rack:
    name: str
    nodes: tuple[str, ...] = field(hash=False)
    group: str = field(default="", compare=False)  # racks that are near each other share one
    named: bool = field(default=True, compare=False)  # False if we made the name up


@dataclass(frozen=True)
class Inventory:
    """What the sources say. No node is in two racks."""

    racks: tuple[Rack, ...]
    block_sizes: tuple[int, ...] = ()  # if a source states them
    unplaced: Mapping[str, str] = field(default_factory=dict)  # seen in no rack: why
    declared: bool = True  # False if it only has what was seen, so a node left out may be down
    notes: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Topology:
    """Slurm's blocks in their order. A block may be empty."""

    blocks: tuple[Rack, ...] = ()
    sizes: tuple[int, ...] = ()  # none: left to Slurm

    @property
    def homes(self) -> dict[str, str]:
        return homes(self.blocks)


def numbered_racks(count: int, size: int) -> tuple[Rack, ...]:
    """Return racks r01, r02... with nodes r01n01..., for the lab and the simulator."""
    names = [f"r{rack:02}" for rack in range(1, count + 1)]
    return tuple(Rack(r, tuple(f"{r}n{n:02}" for n in range(1, size + 1))) for r in names)


def domain_of(uuid: str, clique: str) -> str | None:
    """Return an NVLink domain's name, or None if there is no fabric, as a zero UUID shows."""
    uuid = uuid.lower()
    if _UUID.fullmatch(uuid) and uuid.strip("0-") and re.fullmatch("[0-9]{1,10}", clique):
        # A clique id repeats across racks, so the name has the UUID too.
        return f"{uuid}.{int(clique)}"
    return None


def homes(racks: Iterable[Rack]) -> dict[str, str]:
    """The name of each node's rack."""
    return {node: rack.name for rack in racks for node in rack.nodes}


def cut_to(racks: Iterable[Rack], nodes: Collection[str]) -> tuple[Rack, ...]:
    """Return the racks with only `nodes`, each in its first rack, and drop the empty racks."""
    seen: set[str] = set()
    result = []
    for rack in racks:
        if members := tuple(node for node in rack.nodes if node in nodes and node not in seen):
            seen.update(members)
            result.append(Rack(rack.name, members))
    return tuple(result)


def match_racks(groups: Mapping[str, Collection[str]], home: Mapping[str, str]) -> dict[str, str]:
    """Pair groups of nodes with racks, one to one, those that share the most nodes first."""
    shared = Counter((key, home[n]) for key, nodes in groups.items() for n in nodes if n in home)
    pairs: dict[str, str] = {}
    taken = set()
    for key, rack in sorted(shared, key=lambda pair: (-shared[pair], pair)):
        if key not in pairs and rack not in taken:
            pairs[key] = rack
            taken.add(rack)
    return pairs


def block_sizes(words: Iterable[str]) -> tuple[int, ...]:
    """Parse block sizes. Raise a ValueError that says what Slurm takes if it would refuse them."""
    listed = [word.strip() for word in ",".join(words).split(",") if word.strip()]
    if all(word.isascii() and word.isdigit() and len(word) < 10 for word in listed):
        sizes = sorted(set(map(int, listed)))
        if not sizes or (sizes[0] and {sizes[0] << n for n in range(MAX_LEVELS)} >= set(sizes)):
            return tuple(sizes)
    raise ValueError(
        f"{','.join(listed)[:80]!r} are not block sizes: give the nodes of a rack, then that "
        "times powers of two, as in 18,36,72"
    )


def racks_of(count: int, nodes: int) -> str:
    return f"{count:,} {'rack' if count == 1 else 'racks'} of {nodes}"
