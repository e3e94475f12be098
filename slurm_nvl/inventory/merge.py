"""Several sources' claims as one inventory. Contradictions are errors that name both places."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.inventory.names import Names
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.hostlist import brief, natural
from slurm_nvl.model.racks import Inventory, Rack, match_racks
from slurm_nvl.model.settings import TopologySettings

_RACK_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


def name_for(domain: str) -> str:
    """Return a rack's name from its domain alone, so that other racks can come and go."""
    return f"nvl-{hashlib.sha256(domain.encode(errors='replace')).hexdigest()[:10]}"


class Merger:
    def __init__(self, settings: TopologySettings, max_rack_nodes: int | None = None) -> None:
        self._settings, self._most, self._names = settings, max_rack_nodes, Names(settings)
        self._racks: dict[str, list[str]] = {}
        self._claims: dict[str, Entry] = {}  # by node
        self._firsts: dict[str, Entry] = {}  # by rack, in lower case
        self._order: dict[str, int] = {}
        self._groups: dict[str, Entry] = {}
        self._two_groups: FileError | None = None  # matters only if there are larger blocks
        self._seen: dict[str, dict[str, Entry]] = {}  # by witness and node
        self._unplaced: dict[str, str] = {}
        self._sizes: dict[tuple[int, ...], Path] = {}
        self._notes: list[str] = []

    def add(self, path: Path, source: Source) -> int:
        """Take in a source, and return its number of entries."""
        count = 0
        entries = self._with_names(source) if self._settings.names else source.entries
        for count, entry in enumerate(entries, 1):  # noqa: B007
            if source.witness:
                self._note_domain(entry, self._seen.setdefault(source.witness, {}))
            else:
                self._claim(entry, self._names.of(entry))
            if source.ordered:
                self._order.setdefault(entry.rack, len(self._order))
        for nodes, why in source.unplaced.items():
            self._unplaced |= dict.fromkeys(self._names.of(Entry("", nodes, path)), why)
        if source.block_sizes:
            self._sizes.setdefault(source.block_sizes, path)
        if source.instance_ids and not self._settings.names:
            source.notes.append("it has instance ids, not node names: --names maps them")
        self._notes += [f"{path}: {note}" for note in source.notes]
        return count

    def _with_names(self, source: Source) -> Iterator[Entry]:
        """Yield the entries, less the instance ids that the table of names lacks.

        Such an id is no node. Any other name that it lacks may be one.
        """
        lacking: list[str] = []
        renamed = False
        for entry in source.entries:
            missing = self._names.lacking(entry)
            if missing and source.instance_ids:
                source.unplaced[entry.nodes] = f"not in {self._settings.names}"
                continue
            lacking += missing
            renamed = renamed or self._names.renames(entry)
            yield entry
        if lacking and renamed:
            source.notes.append(f"{brief(lacking)}: not in {self._settings.names}, so not renamed")

    def inventory(self) -> Inventory:
        named = set(self._racks)
        for witness in sorted(self._seen):
            self._place(witness)
        sizes = self._settings.block_sizes or self._stated_sizes()
        if self._two_groups and len(sizes) > 1:
            raise self._two_groups
        racks = [
            Rack(name, tuple(sorted(nodes, key=natural)), self._group(name), name in named)
            for name, nodes in self._racks.items()
        ]
        racks.sort(key=lambda rack: natural(rack.name if rack.named else rack.nodes[0]))
        racks.sort(key=lambda rack: (self._order.get(rack.name, len(self._order)), not rack.named))
        unplaced = {node: why for node, why in self._unplaced.items() if node not in self._claims}
        return Inventory(tuple(racks), sizes, unplaced, bool(named), tuple(self._notes))

    def _group(self, rack: str) -> str:
        return self._groups[rack].group if rack in self._groups and not self._two_groups else ""

    def _stated_sizes(self) -> tuple[int, ...]:
        if len(self._sizes) > 1:
            first, second, *_ = self._sizes.values()
            problem = f"its block sizes are not those of {first}: choose with --block-sizes"
            raise FileError(second, problem)
        return next(iter(self._sizes), ())

    def _claim(self, entry: Entry, nodes: tuple[str, ...]) -> None:
        if entry.rack not in self._racks:
            self._new_rack(entry)
        members = self._racks[entry.rack]
        for node in nodes:
            first = self._claims.get(node)
            if first is None:
                self._claims[node] = entry
                members.append(node)
            elif first.rack != entry.rack:
                raise entry.error(
                    f"node {node} is in rack {entry.rack} here and in rack {first.rack} at "
                    f"{first.place}: remove it from one"
                )
        if self._most and len(members) > self._most:
            raise entry.error(
                f"rack {entry.rack} has more than {self._most} nodes: move some to their own "
                "rack, pick a table's rows with --where, or raise rack.nodes in the config"
            )
        first = self._groups.setdefault(entry.rack, entry) if entry.group else entry
        if first.group != entry.group:
            problem = f"rack {entry.rack} is in another group at {first.place}: correct one"
            self._two_groups = self._two_groups or entry.error(problem)

    def _new_rack(self, entry: Entry) -> None:
        if not _RACK_NAME.fullmatch(entry.rack):
            raise entry.error(
                f"{entry.rack[:80]!r} cannot name a Slurm block: use up to 64 letters, digits, "
                "'.', '_' and '-'"
            )
        if (first := self._firsts.setdefault(entry.rack.lower(), entry)) is not entry:
            problem = f"rack {entry.rack} is spelled {first.rack} at {first.place}"
            raise entry.error(f"{problem}: use one spelling")
        self._racks[entry.rack] = []

    def _note_domain(self, entry: Entry, seen: dict[str, Entry]) -> None:
        for node in self._names.of(entry):
            if (first := seen.setdefault(node, entry)).rack != entry.rack:
                raise entry.error(
                    f"node {node} is in another NVLink domain at {first.place}: "
                    "remove the older of the two"
                )

    def _place(self, witness: str) -> None:
        """Put each domain's nodes in the rack that has most of them, or else in a new rack."""
        seen = self._seen[witness]
        domains: dict[str, list[str]] = {}
        for node, entry in seen.items():
            domains.setdefault(entry.rack, []).append(node)
        paired = match_racks(domains, {node: entry.rack for node, entry in self._claims.items()})
        for node, entry in seen.items():
            rack, first = paired.get(entry.rack), self._claims.get(node)
            if first and first.rack != rack:
                others = f"the nodes of rack {rack}" if rack else "no other rack's nodes"
                raise entry.error(
                    f"node {node} is in rack {first.rack} at {first.place}, but {witness} has it "
                    f"with {others}: check its cabling, correct that file, or give cabinets that "
                    "share NVLink one nvlink_domain"
                )
            self._claim(entry._replace(rack=rack or name_for(entry.rack)), (node,))
