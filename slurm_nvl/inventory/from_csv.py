"""A table with a node column and a rack column, as spreadsheets save it."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from slurm_nvl.core.errors import FileError
from slurm_nvl.inventory.entry import Entry

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
# Each column's headings, letters only, best first.
_NODE = ("node", "nodes", "nodename", "hostname", "host", "name")
_RACK = ("rack", "rackname", "rackid", "block", "blockname")

_Row = tuple[int, list[str]]


def entries(path: Path, text: str) -> Iterator[Entry]:
    for delimiter in _DELIMITERS:
        rows = _rows(path, text, delimiter)
        for line, cells in itertools.islice(rows, _HEADER_WITHIN):
            headings = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
            node, rack = (_column(path, line, headings, names) for names in (_NODE, _RACK))
            if node is not None and rack is not None:
                return _body(path, rows, cells, node, rack)
    raise FileError(
        path, "no inventory found: start a CSV with the header 'node,rack', or YAML with 'racks:'"
    )


def _rows(path: Path, text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip().strip("\u200b") for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise FileError(path, f"unreadable row ({error}): check quotes", reader.line_num) from None


def _column(path: Path, line: int, headings: list[str], names: tuple[str, ...]) -> int | None:
    for name in names:
        if headings.count(name) > 1:
            raise FileError(path, f"two columns are headed {name!r}: rename one", line)
        if name in headings:
            return headings.index(name)
    return None


def _body(
    path: Path, rows: Iterator[_Row], header: list[str], node: int, rack: int
) -> Iterator[Entry]:
    for line, cells in rows:
        if cells == header or cells[0].startswith("#"):
            continue
        if any(cells[len(header) :]):
            problem = "this row has more cells than the header: quote values that hold a comma"
            raise FileError(path, problem, line)
        cells += [""] * (len(header) - len(cells))
        for what, column in (("node", node), ("rack", rack)):
            if not cells[column]:
                problem = f"this row ({max(cells, key=len)[:40]!r}) has no {what}"
                raise FileError(path, f"{problem}: fill it in or remove the row", line)
        yield Entry(cells[rack], cells[node], path, line)
