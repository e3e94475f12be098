"""The words that sources write where they have no value, or no rack."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from slurm_nvl.inventory.entry import Entry, Source

_BLANK = re.compile(r"[<(]?(null|none|nil|nan|n/a|unknown|tbd)[>)]?|[-?\N{EM DASH}]+", re.I)
# Soperator puts the nodes that it cannot place under 'unknown', or under 'FABRIC.unknown'.
_CATCH_ALL = re.compile(
    r"(.*[._-])?unknown|un(assigned|placed|racked)|others?|misc"
    r"|catch[ _-]?all|no[ _-]?(rack|block|topology)",
    re.I,
)


def is_blank(text: str) -> bool:
    return bool(_BLANK.fullmatch(text))


def is_catch_all(rack: str) -> bool:
    return is_blank(rack) or bool(_CATCH_ALL.fullmatch(rack))


def without_catch_alls(source: Source) -> Source:
    """Move the nodes of blocks such as 'unknown' to `unplaced`, since they share no NVLink."""

    def racks(entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if not (entry.nodes and is_catch_all(entry.rack)):
                yield entry
            else:
                source.unplaced[entry.nodes] = f"listed under {entry.rack[:80]!r}, which is no rack"

    source.entries = racks(source.entries)
    return source
