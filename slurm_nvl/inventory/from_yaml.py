"""Our own YAML form: ``racks:``, a list of ``name`` and ``nodes``."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.files import yamltree
from slurm_nvl.inventory.entry import Entry


def looks_like(text: str) -> bool:
    return bool(re.search(r"""^[ \t]*(\{\s*)?["']?racks["']?[ \t]*:""", text, re.I | re.M))


def entries(path: Path, text: str) -> Iterator[Entry]:
    top = yamltree.parse(path, text)
    racks = top.fields("the inventory", ["racks"]).get("racks") if top else None
    seen: dict[str, int] = {}
    for rack in racks.items() if racks else []:
        fields = rack.fields("a rack", ["name", "nodes"])
        if "name" not in fields:
            raise rack.error("this rack has no name: add a line such as 'name: r01'")
        name = fields["name"].text("a rack's name")
        if name in seen:
            raise rack.error(f"rack {name!r} is also on line {seen[name]}: merge or rename them")
        seen[name] = rack.line
        lists = fields["nodes"].items() if "nodes" in fields else []
        if not lists:
            raise rack.error(f"rack {name!r} has no nodes: add a line such as 'nodes: n[01-18]'")
        for nodes in lists:
            yield Entry(name, nodes.text("'nodes'"), path, nodes.line)
