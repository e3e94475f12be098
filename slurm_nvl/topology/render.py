"""An inventory as Slurm's topology.conf or topology.yaml."""

from __future__ import annotations

import json

from slurm_nvl.core.hostlist import fold
from slurm_nvl.core.racks import Inventory
from slurm_nvl.core.settings import Config, Shape

_HEADER = "# Written by slurm-nvl from the rack inventory. Change the inventory, not this file."
_PAGE = 4096


def shapes(config: Config) -> list[Shape]:
    """The rack shapes that the site has."""
    return list(config.partitions.values()) or [config.rack]


def largest_rack(config: Config) -> int:
    return max(shape.nodes for shape in shapes(config))


def block_size(inventory: Inventory, config: Config) -> int:
    """The smallest configured rack size that holds every rack, so short racks change nothing."""
    fullest = max(len(rack.nodes) for rack in inventory.racks)
    return min((shape.nodes for shape in shapes(config) if shape.nodes >= fullest), default=fullest)


def render_conf(inventory: Inventory, size: int) -> str:
    blocks = [f"BlockName={rack.name} Nodes={fold(rack.nodes)}" for rack in inventory.racks]
    return "\n".join([_HEADER, *blocks, f"BlockSizes={size}", ""])


def render_yaml(inventory: Inventory, size: int) -> str:
    """The form that Slurm reads from 25.05 on, in preference to topology.conf."""
    lines = [_HEADER, "---", "- topology: nvl", "  cluster_default: true", "  block:"]
    lines += ["    block_sizes:", f"      - {size}", "    blocks:"]
    for rack in inventory.racks:
        lines.append(f"      - block: {json.dumps(rack.name)}")
        lines.append(f"        nodes: {json.dumps(fold(rack.nodes))}")
    text = "\n".join([*lines, ""])
    # Before 25.11.6 the controller dies on a file whose size is a whole number of pages.
    return text + "\n" if len(text.encode()) % _PAGE == 0 else text
