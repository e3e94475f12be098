"""Reads a list of files into one inventory."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from slurm_nvl.inventory.detect import sources
from slurm_nvl.inventory.merge import Merger
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import Inventory
from slurm_nvl.model.settings import TopologySettings


def read_inventory(
    paths: Iterable[Path],
    max_rack_nodes: int | None = None,
    settings: TopologySettings | None = None,
) -> Inventory:
    """Return the racks that the files describe together. Raise FileError if they have no node."""
    paths, settings = list(paths), settings or TopologySettings()
    merger = Merger(settings, max_rack_nodes)
    for path, source in sources(paths, settings.where):
        if not merger.add(path, source) and not source.unplaced:
            fix = "check --where" if settings.where else "add at least one rack"
            raise FileError(path, f"it lists no nodes: {'; '.join(source.notes) or fix}")
    inventory = merger.inventory()
    if not any(rack.nodes for rack in inventory.racks):
        why = ", ".join(sorted(set(inventory.unplaced.values()))) or "every block is empty"
        place = paths[0] if paths else "the inventory"
        raise FileError(place, f"no node is in a rack ({why}): check the source")
    return inventory
