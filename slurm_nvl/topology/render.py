"""A topology as the text of topology.conf or topology.yaml."""

from __future__ import annotations

from pathlib import Path

from slurm_nvl.files import yamltree
from slurm_nvl.files.yamltree import Quoted, Value
from slurm_nvl.inventory import from_slurm
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.racks import Rack, Topology

HEADER = "# Written by slurm-nvl from the rack inventory. Change the inventory, not this file."

_PAGE = 4096


def render_conf(topology: Topology) -> str:
    lines = [HEADER]
    for block in topology.blocks:
        if block.nodes:
            lines.append(f"BlockName={block.name} Nodes={fold(block.nodes)}")
        else:
            lines.append(f"BlockName={block.name}")
    if topology.sizes:
        lines.append(f"BlockSizes={','.join(map(str, topology.sizes))}")
    return "\n".join([*lines, ""])


def render_yaml(topology: Topology, replacing: Path | None = None, old_text: str = "") -> str:
    """Return the text of topology.yaml, which Slurm reads from 25.05 on.

    The old file's other topologies are kept, and the default stays the one that it was.
    """
    top = yamltree.parse(replacing, old_text) if replacing else None
    ours = from_slurm.block_topology(top) if top else None
    others = [item for item in top.items() if item != ours] if top else []
    name = ours.fields("a topology").get("topology") if ours else None
    is_default = not (top and ours) or ours == _default_of(top.items())
    layout: dict[str, object] = {}
    if topology.sizes:
        layout["block_sizes"] = list(topology.sizes)
    layout["blocks"] = [_block_fields(block) for block in topology.blocks]
    entry = {
        "topology": Quoted(name.text("its name") if name else "nvl"),
        "cluster_default": is_default,
        "block": layout,
    }
    mine, theirs = yamltree.dump([entry]), yamltree.as_list(others)
    text = f"{HEADER}\n---\n{mine + theirs if is_default else theirs + mine}"
    # Before 25.11.6 the controller dies on a file whose size is a whole number of pages.
    return text + "\n" if len(text.encode()) % _PAGE == 0 else text


def _default_of(topologies: list[Value]) -> Value:
    """Return the default topology. With none marked, Slurm takes the first."""
    return next(filter(from_slurm.is_default, topologies), topologies[0])


def _block_fields(block: Rack) -> dict[str, Quoted]:
    fields = {"block": Quoted(block.name)}
    if block.nodes:
        fields["nodes"] = Quoted(fold(block.nodes))
    return fields
