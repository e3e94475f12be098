"""The syntax that slurm.conf and topology.conf share."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError

_MOST_FILES = 1000
_PAIR = re.compile(r'\s*(\w+)\s*[-+*/]?=\s*(?:"([^"]*)"|(\S*))')


class Line(NamedTuple):
    path: Path
    number: int
    values: dict[str, str]  # keys in lower case, in their order
    rest: str  # what is not KEY=VALUE, or gives a key again


def lines(path: Path, text: str) -> Iterator[Line]:
    """Yield the lines without comments, with continuations joined and includes expanded."""
    return _lines(path, text, [path], {})


def included(path: Path, text: str) -> list[Path]:
    """The files that it includes, directly or through others."""
    opened = [path]
    list(_lines(path, text, opened, {}))
    return opened[1:]


def _lines(path: Path, text: str, opened: list[Path], seen: dict[str, str]) -> Iterator[Line]:
    joined = ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        joined += re.split(r"(?<!\\)#", line, maxsplit=1)[0].rstrip()
        if joined.endswith("\\"):
            joined = joined[:-1]
            continue
        whole, joined = joined.strip(), ""
        if included := re.fullmatch(r"include\s+(\S+)", whole, re.I):
            name = included[1].replace("%c", seen.get("clustername", "").lower())
            for found in sorted(glob.glob(name, root_dir=opened[0].parent)) or [name]:
                file = opened[0].parent / found
                if opened.count(file) > 8 or len(opened) > _MOST_FILES:
                    raise FileError(path, "files include each other: remove this line", number)
                opened.append(file)
                yield from _lines(file, read_text(file), opened, seen)
        elif whole:
            values: dict[str, str] = {}
            at = 0
            while (pair := _PAIR.match(whole, at)) and pair[1].lower() not in values:
                values[pair[1].lower()] = pair[2] or pair[3] or ""
                at = pair.end()
            seen |= values
            yield Line(path, number, values, whole[at:].strip())
