"""A closed rack: a maintenance reservation over all of its nodes, in which no new job starts."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

PREFIX = "nvl-closed-"

_LONGEST_REASON = 200


@dataclass(frozen=True)
class Closure:
    rack: str
    nodes: frozenset[str]
    why: str
    by_daemon: bool = False  # for a fault of the rack. The daemon reopens only these
    evacuates: bool = False  # its jobs are to be moved out

    @property
    def name(self) -> str:
        return PREFIX + self.rack

    @property
    def comment(self) -> str:
        by = "daemon" if self.by_daemon else "hand"
        record = {"by": by, "why": self.why[:_LONGEST_REASON]}
        return urlencode(record | ({"evacuates": "1"} if self.evacuates else {}), errors="replace")


def read_closure(name: str, nodes: frozenset[str], comment: str) -> Closure | None:
    """Return the closure that a reservation records, or None if it is not one of ours."""
    record = dict(parse_qsl(comment))
    if not name.startswith(PREFIX) or "by" not in record:
        return None
    rack = name.removeprefix(PREFIX)
    by_daemon, evacuates = record["by"] == "daemon", "evacuates" in record
    return Closure(rack, nodes, record.get("why", ""), by_daemon, evacuates)
