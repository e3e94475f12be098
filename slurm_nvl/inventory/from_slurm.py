"""An existing topology.conf or topology.yaml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.files import slurmconf
from slurm_nvl.files.yamltree import Value
from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.inventory.from_yaml import sizes_in
from slurm_nvl.inventory.names import nodes_of
from slurm_nvl.inventory.placeholders import without_catch_alls
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.racks import block_sizes

_FIRST_LINE = re.compile(r"^[ \t]*([^#\s].*)", re.M)
_CONF = re.compile(r"(Block(Name|Sizes)|SwitchName)\s*=|Include\s+\S+$", re.I)
_NO_BLOCKS = "it has no block topology, so it names no racks: use another source"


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
    """Return the topology that describes the racks, out of a topology.yaml's list."""
    found = [item for item in top.items() if "block" in item.fields("a topology")]
    if len(found) > 1 and not any(map(is_default, found)):
        raise found[1].error("a second block topology: give one of them 'cluster_default: true'")
    return next(filter(is_default, found), found[0] if found else None)


def read_yaml(top: Value) -> Source:
    """Read the one block topology that we keep up to date in an installed file."""
    topology = block_topology(top)
    if topology is None:
        raise top.error(_NO_BLOCKS)
    return _blocks(topology)


def read_every_topology(top: Value) -> Source:
    """Read the default block topology's racks, and then those that the others add."""
    found = [item for item in top.items() if "block" in item.fields("a topology")]
    if not found:
        raise top.error(_NO_BLOCKS)
    first, *others = sorted(found, key=lambda item: not is_default(item))
    source = without_catch_alls(_blocks(first))
    entries = source.entries = list(source.entries)
    homes = {node: entry.rack for entry in entries for node in nodes_of(entry)} if others else {}
    for topology in others:
        label = topology.fields("a topology").get("topology")
        name = label.text("a topology's name") if label else f"line-{topology.line}"
        more = without_catch_alls(_blocks(topology))
        before = len(entries)
        for entry in more.entries:
            if added := _added_by(entry, name, homes, source):
                entries.append(added)
                homes |= dict.fromkeys(nodes_of(added), added.rack)
        source.unplaced |= more.unplaced
        source.block_sizes = source.block_sizes or more.block_sizes
        if len(entries) > before and more.block_sizes not in ((), source.block_sizes):
            source.notes.append(f"the block sizes of topology {name[:80]!r} are not used")
    return source


def _added_by(entry: Entry, topology: str, homes: dict[str, str], source: Source) -> Entry | None:
    """Return what a block of a further topology adds to the racks known so far, if anything."""
    nodes = nodes_of(entry)
    known = {homes[node] for node in nodes if node in homes}
    new = [node for node in nodes if node not in homes]
    block = f"block {entry.rack[:80]!r} of topology {topology[:80]!r}"
    if known and known != {entry.rack}:
        if new or len(known) > 1:
            source.notes.append(f"left out {block}, which overlaps {brief(known)}")
            source.unplaced |= dict.fromkeys(new, "only in a block that overlaps others")
        return None
    if not new:
        return None
    if not known and any(entry.rack == other.rack for other in source.entries):
        # Each topology has its own names, so one name does not make two blocks one rack.
        entry = entry._replace(rack=f"{topology}-{entry.rack}")
        if any(entry.rack == other.rack for other in source.entries):
            raise entry.error(f"{block} has the name of another topology's block: rename it")
        source.notes.append(f"{block} is called {entry.rack}, since its own name is taken")
    return entry


def _blocks(topology: Value) -> Source:
    fields = topology.fields("a topology")["block"].fields("'block'", ["block_sizes", "blocks"])
    entries = []
    for block in fields["blocks"].items() if "blocks" in fields else []:
        given = block.fields("a block", ["block", "nodes"])
        if "block" not in given:
            raise block.error("this block has no name: add a line such as 'block: r01'")
        lists = given["nodes"].items() if "nodes" in given else []
        nodes = ",".join(str(item.plain()) for item in lists)
        entries.append(Entry(given["block"].text("a block's name"), nodes, block.path, block.line))
    sizes = sizes_in(fields.get("block_sizes"))
    return Source(_once_each(entries), ordered=True, block_sizes=sizes)


def _once_each(entries: list[Entry]) -> Iterator[Entry]:
    seen: dict[str, Entry] = {}
    for entry in entries:
        if (first := seen.setdefault(entry.rack, entry)) is not entry:
            raise entry.error(f"block {entry.rack[:80]!r} is also at {first.place}: remove one")
        yield entry
