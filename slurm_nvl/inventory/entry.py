"""What every reader yields."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.core.errors import FileError


@dataclass(frozen=True)
class Entry:
    """A file's claim that a node, or a list of nodes, is in a rack. Not yet validated."""

    rack: str
    nodes: str
    path: Path
    line: int

    def error(self, problem: str) -> FileError:
        return FileError(self.path, problem, self.line)
