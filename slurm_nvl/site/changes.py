"""Changes to a site's files, which can be shown before they are made."""

from __future__ import annotations

import difflib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.files.text import file_errors, refuse_special, write_bytes
from slurm_nvl.topology.store import content


@dataclass(frozen=True)
class Change:
    summary: str
    make: Callable[[], list[str]]  # returns what to tell the administrator
    diff: tuple[str, ...] = ()


def writing(path: Path, data: bytes, mode: int = 0o644) -> list[Change]:
    """Return the change that gives a file this content, or [] if it has it already."""

    def make() -> list[str]:
        with file_errors(path.parent, "make"):
            path.parent.mkdir(exist_ok=True)
        write_bytes(path, data, mode)
        return [f"wrote {path}"]

    refuse_special(path)
    if not path.exists():
        return [Change(f"add {path}", make)]
    if (old := content(path)) == data:
        return []
    sides = [side.decode(errors="replace").splitlines() for side in (old, data)]
    lines = list(difflib.unified_diff(sides[0], sides[1], n=0, lineterm=""))[2:]
    shown = tuple(line for line in lines if line[0] != "@") if path.suffix == ".conf" else ()
    return [Change(f"change {path}", make, shown)]


def copying(path: Path, to: Path, why: str) -> Change:
    def make() -> list[str]:
        with file_errors(to, "write"):
            shutil.copy2(path, to)
        return [f"kept the old {path.name} as {to}", why]

    return Change(f"keep {path} as {to.name}; {why}", make)


def restoring(copy: Path, path: Path) -> Change:
    def make() -> list[str]:
        with file_errors(copy, "rename"):
            copy.replace(path)
        return [f"put the old {path} back"]

    return Change(f"put {copy.name} back as {path}", make)


def removing(path: Path) -> Change:
    """Return the change that removes a file, or a folder if it is empty by then."""

    def make() -> list[str]:
        if path.is_dir() and any(path.iterdir()):
            return [f"kept {path}, which holds files of the site's"]
        with file_errors(path, "remove"):
            path.rmdir() if path.is_dir() else path.unlink()
        return [f"removed {path}"]

    return Change(f"remove {path}", make)
