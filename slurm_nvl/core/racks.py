"""Which nodes share an NVLink domain."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rack:
    name: str
    nodes: tuple[str, ...] = field(hash=False)


@dataclass(frozen=True)
class Inventory:
    """Racks and their nodes, both in natural order. No node is in two racks."""

    racks: tuple[Rack, ...]
