"""An existing topology.conf or topology.yaml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.files import slurmconf
from slurm_nvl.files.yamltree import Value
from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.inventory.from_yaml import sizes_in
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import block_sizes

_FIRST_LINE = re.compile(r"^[ \t]*([^#\s].*)", re.M)
_CONF = re.compile(r"(Block(Name|Sizes)|SwitchName)\s*=|Include\s+\S+$", re.I)


def looks_like_conf(text: str) -> bool:
    first = _FIRST_LINE.search(text)
    return bool(first and _CONF.match(first[1]))


def read_conf(path: Path, text: str) -> Source:
    entries: list[Entry] = []
    sizes: tuple[int, ...] = ()
    for file, number, values, rest in slurmconf.lines(path, text):
        if "switchname" in values:
            problem = "a tree of switches does not say which nodes share NVLink: use another source"
            raise FileError(file, problem, number)
        if rest or set(values) not in ({"blockname", "nodes"}, {"blockname"}, {"blocksizes"}):
            problem = "this line is not 'BlockName=NAME Nodes=LIST' or 'BlockSizes=LIST': fix it"
            raise FileError(file, problem, number)
        if "blockname" in values:
            entries.append(Entry(values["blockname"], values.get("nodes", ""), file, number))
        else:
            try:
                sizes = block_sizes([values["blocksizes"]])
            except ValueError as error:
                raise FileError(file, str(error), number) from None
    return Source(_once_each(entries), ordered=True, block_sizes=sizes)


def is_default(topology: Value) -> bool:
    value = topology.fields("a topology").get("cluster_default")
    return value is not None and str(value.plain()).lower() in ("true", "yes", "y", "t", "on")


def block_topology(top: Value) -> Value | None:
    """The one that describes the racks, out of a topology.yaml's list."""
    found = [item for item in top.items() if "block" in item.fields("a topology")]
    if len(found) > 1 and not any(map(is_default, found)):
        raise found[1].error("a second block topology: give one of them 'cluster_default: true'")
    return next(filter(is_default, found), found[0] if found else None)


def read_yaml(top: Value) -> Source:
    topology = block_topology(top)
    if topology is None:
        raise top.error("it has no block topology, so it names no racks: use another source")
    fields = topology.fields("a topology")["block"].fields("'block'", ["block_sizes", "blocks"])
    entries = []
    for block in fields["blocks"].items() if "blocks" in fields else []:
        given = block.fields("a block", ["block", "nodes"])
        if "block" not in given:
            raise block.error("this block has no name: add a line such as 'block: r01'")
        lists = given["nodes"].items() if "nodes" in given else []
        nodes = ",".join(str(item.plain()) for item in lists)
        entries.append(Entry(given["block"].text("a block's name"), nodes, top.path, block.line))
    sizes = sizes_in(fields.get("block_sizes"))
    return Source(_once_each(entries), ordered=True, block_sizes=sizes)


def _once_each(entries: list[Entry]) -> Iterator[Entry]:
    seen: dict[str, Entry] = {}
    for entry in entries:
        if (first := seen.setdefault(entry.rack, entry)) is not entry:
            raise entry.error(f"block {entry.rack[:80]!r} is also at {first.place}: remove one")
        yield entry
