"""Detect each file's form, then merge and validate what the readers found."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from slurm_nvl.core import hostlist
from slurm_nvl.core.errors import FileError, HostlistError
from slurm_nvl.core.racks import Inventory, Rack
from slurm_nvl.files.text import read_text
from slurm_nvl.inventory import from_csv, from_yaml
from slurm_nvl.inventory.entry import Entry

_RACK_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


def read_inventory(paths: Iterable[Path], max_rack_nodes: int | None = None) -> Inventory:
    """The racks that the files describe together. Contradictions are errors."""
    claims: dict[str, Entry] = {}
    racks: dict[str, list[str]] = {}
    spellings: dict[str, Entry] = {}
    for entry in (entry for path in paths for entry in _entries(path)):
        _check_rack_name(entry, spellings.setdefault(entry.rack.lower(), entry))
        members = racks.setdefault(entry.rack, [])
        for node in _nodes(entry):
            first = claims.get(node)
            if first is None:
                claims[node] = entry
                members.append(node)
            elif first.rack != entry.rack:
                raise entry.error(
                    f"node {node} is in rack {entry.rack} here and in rack {first.rack} at "
                    f"{first.path}:{first.line}: remove it from one"
                )
        if max_rack_nodes and len(members) > max_rack_nodes:
            raise entry.error(
                f"rack {entry.rack} has more than {max_rack_nodes} nodes: move some to their own "
                "rack, or raise rack.nodes in the config"
            )
        if len(claims) > hostlist.MAX_NODES:
            raise entry.error(f"more than {hostlist.MAX_NODES:,} nodes: check the ranges")
    return Inventory(
        tuple(
            Rack(name, tuple(sorted(racks[name], key=hostlist.natural)))
            for name in sorted(racks, key=hostlist.natural)
        )
    )


def _entries(path: Path) -> Iterator[Entry]:
    text = read_text(path)
    is_yaml = from_yaml.looks_like(text) or path.suffix.lower() in (".yaml", ".yml", ".json")
    entries = (from_yaml if is_yaml else from_csv).entries(path, text)
    first = next(entries, None)
    if first is None:
        raise FileError(path, "it lists no nodes: add at least one rack")
    yield first
    yield from entries


def _check_rack_name(entry: Entry, first: Entry) -> None:
    if not _RACK_NAME.fullmatch(entry.rack):
        raise entry.error(
            f"{entry.rack[:80]!r} cannot name a Slurm block: use up to 64 letters, digits, "
            "'.', '_' and '-'"
        )
    if first.rack != entry.rack:
        raise entry.error(
            f"rack {entry.rack} is spelled {first.rack} at {first.path}:{first.line}: "
            "use one spelling"
        )


def _nodes(entry: Entry) -> tuple[str, ...]:
    try:
        # Without commas, "tray 1" is far likelier to be a label than the nodes "tray" and "1".
        if re.search(r"[^,\s]\s+[^,\s]", re.sub(r"\[[^\]]*]", "0", entry.nodes[:1000])):
            raise HostlistError(f"{entry.nodes[:80]!r} has a space: separate nodes with commas")
        nodes = hostlist.expand(entry.nodes)
    except HostlistError as error:
        raise entry.error(str(error)) from None
    if not nodes:
        raise entry.error(f"{entry.nodes[:80]!r} names no node: fill it in or remove it")
    return nodes
