"""Translates the names that a source has for nodes into Slurm's."""

from __future__ import annotations

import re
from pathlib import Path

from slurm_nvl.files.text import read_text
from slurm_nvl.inventory.entry import Entry
from slurm_nvl.inventory.from_csv import NODE
from slurm_nvl.inventory.table import find_table
from slurm_nvl.model import hostlist
from slurm_nvl.model.errors import FileError, HostlistError
from slurm_nvl.model.settings import TopologySettings

MAX_MENTIONS = 500_000

_INSTANCE = ("instance", "instanceid", "id", "ocid")


class Names:
    def __init__(self, settings: TopologySettings) -> None:
        self._map = _read_map(Path(settings.names)) if settings.names else {}
        self._known = {*self._map, *self._map.values()}
        self._short = settings.short_names
        self._mentions = 0
        self._full_names: dict[str, str] = {}

    def of(self, entry: Entry) -> tuple[str, ...]:
        """Return the entry's nodes, by their names in Slurm."""
        nodes = nodes_of(entry)
        self._mentions += len(nodes)
        if self._mentions > MAX_MENTIONS:
            raise entry.error(f"the sources name over {MAX_MENTIONS:,} nodes: check the ranges")
        if self._map or self._short:
            return tuple(self._map.get(node) or self._shorten(node, entry) for node in nodes)
        return nodes

    def lacking(self, entry: Entry) -> list[str]:
        """Return the entry's nodes that are in neither column of the table of names."""
        return [node for node in nodes_of(entry) if node not in self._known]

    def renames(self, entry: Entry) -> bool:
        return any(node in self._map for node in nodes_of(entry))

    def _shorten(self, node: str, entry: Entry) -> str:
        if not self._short or "." not in node:
            return node
        short = node.partition(".")[0]
        if not short or self._full_names.setdefault(short, node) != node:
            raise entry.error(f"{node} has no short name of its own: map it with --names")
        return short


def nodes_of(entry: Entry) -> tuple[str, ...]:
    """Return the entry's nodes, as the source names them."""
    try:
        nodes = hostlist.expand(entry.nodes)
        # Without commas, "tray 1" is far likelier to be a label than the nodes "tray" and "1".
        if len(nodes) > 1 and re.search(r"[^,\s]\s+[^,\s]", re.sub(r"\[.*?]", "0", entry.nodes)):
            raise HostlistError(f"{entry.nodes[:80]!r} has a space: separate nodes with commas")
    except HostlistError as error:
        raise entry.error(str(error)) from None
    if entry.nodes and not nodes:
        raise entry.error(f"{entry.nodes[:80]!r} names no node: fill it in or remove it")
    return nodes


def _read_map(path: Path) -> dict[str, str]:
    table = find_table(path, read_text(path), _INSTANCE, NODE)
    if table is None:
        raise FileError(path, "no names found: start it with the header 'instance,node'")
    old, new = (table.column(*headings) or 0 for headings in (_INSTANCE, NODE))
    found: dict[str, str] = {}
    owners: dict[str, str] = {}
    for line, cells in table.rows():
        row = Entry("", cells[new], path, line)
        if not cells[old] or nodes_of(row) != (cells[new],):
            raise row.error("this row needs one instance and one node: fill it in or remove it")
        paired = found.setdefault(cells[old], cells[new]) == cells[new]
        if not paired or owners.setdefault(cells[new], cells[old]) != cells[old]:
            raise row.error("an earlier row pairs this instance or node otherwise: remove one")
    return found
