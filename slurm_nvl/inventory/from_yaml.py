"""Our own YAML or JSON: ``racks:``, a list of ``name`` and ``nodes``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from slurm_nvl.files.yamltree import Quoted, Value, dump
from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.racks import Rack, block_sizes


def read(top: Value) -> Source:
    fields = top.fields("the inventory", ["racks", "block_sizes"])
    racks = fields["racks"].items() if "racks" in fields else []
    return Source(_entries(racks), block_sizes=sizes_in(fields.get("block_sizes")))


def sizes_in(value: Value | None) -> tuple[int, ...]:
    if value is None:
        return ()
    try:
        return block_sizes(item.text("a block size") for item in value.items())
    except ValueError as error:
        raise value.error(str(error)) from None


def _entries(racks: list[Value]) -> Iterator[Entry]:
    seen: dict[str, int] = {}
    for rack in racks:
        fields = rack.fields("a rack", ["name", "nodes", "group", "nvlink_domain"])
        lists = fields.pop("nodes").items() if "nodes" in fields else []
        texts = {key: value.text(f"a rack's {key}") for key, value in fields.items()}
        name = texts.get("name")
        if not name:
            raise rack.error("this rack has no name: add a line such as 'name: r01'")
        if name in seen:
            raise rack.error(f"rack {name!r} is also on line {seen[name]}: merge or rename them")
        seen[name] = rack.line
        if not lists:
            raise rack.error(f"rack {name!r} has no nodes: add a line such as 'nodes: n[01-18]'")
        block, group = texts.get("nvlink_domain", name), texts.get("group", "")
        for nodes in lists:
            yield Entry(block, nodes.text("'nodes'"), nodes.path, nodes.line, group)


def render(racks: Iterable[Rack]) -> str:
    return dump({"racks": [_fields(rack) for rack in racks if rack.nodes]})


def _fields(rack: Rack) -> dict[str, Quoted]:
    fields = {"name": Quoted(rack.name), "nodes": Quoted(fold(rack.nodes))}
    if rack.group:
        fields["group"] = Quoted(rack.group)
    return fields
