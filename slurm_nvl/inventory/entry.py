"""What every reader gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.model.errors import FileError


class Entry(NamedTuple):
    """A file's claim that a node, or a list of nodes, is in a rack. Not yet validated."""

    rack: str  # its name; or, from a source that names no racks, an identifier of its domain
    nodes: str  # empty for an empty block
    path: Path
    line: int | None = None
    group: str = ""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)

    def error(self, problem: str) -> FileError:
        return FileError(self.path, problem, self.line)


@dataclass
class Source:
    """What one file says. The other fields are whole only once the lazy entries have been read."""

    entries: Iterable[Entry] = ()
    witness: str = ""  # who identifies the domains, if the racks are not named
    ordered: bool = False  # the order of its racks means something
    instance_ids: bool = False  # it knows nodes by these, not by name
    block_sizes: tuple[int, ...] = ()
    unplaced: dict[str, str] = field(default_factory=dict)  # node: why it is in no rack
    notes: list[str] = field(default_factory=list)
