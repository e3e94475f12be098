"""A topology as the text of topology.conf or topology.yaml."""

from __future__ import annotations

import json
from pathlib import Path

from slurm_nvl.files import yamltree
from slurm_nvl.inventory import from_slurm
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.racks import Topology

HEADER = "# Written by slurm-nvl from the rack inventory. Change the inventory, not this file."

_PAGE = 4096


def render_conf(topology: Topology) -> str:
    lines = [HEADER]
    for block in topology.blocks:
        lines.append(f"BlockName={block.name}" + f" Nodes={fold(block.nodes)}" * bool(block.nodes))
    lines += [f"BlockSizes={','.join(map(str, topology.sizes))}"] * bool(topology.sizes)
    return "\n".join([*lines, ""])


def render_yaml(topology: Topology, replacing: Path | None = None, old_text: str = "") -> str:
    """The form that Slurm reads from 25.05 on. The old file's other topologies are kept."""
    top = yamltree.parse(replacing, old_text) if replacing else None
    ours = from_slurm.block_topology(top) if top else None
    others = [item for item in top.items() if item != ours] if top else []
    name = ours.fields("a topology").get("topology") if ours else None
    lines = [HEADER, "---", f"- topology: {json.dumps(name.text('its name') if name else 'nvl')}"]
    lines += ["  cluster_default: true", "  block:"]
    if topology.sizes:
        lines += ["    block_sizes:", *(f"      - {size}" for size in topology.sizes)]
    lines.append("    blocks:")
    for block in topology.blocks:
        lines.append(f"      - block: {json.dumps(block.name)}")
        lines += [f"        nodes: {json.dumps(fold(block.nodes))}"] * bool(block.nodes)
    text = "\n".join([*lines, yamltree.as_list(others)])
    # Before 25.11.6 the controller dies on a file whose size is a whole number of pages.
    return text + "\n" if len(text.encode()) % _PAGE == 0 else text
