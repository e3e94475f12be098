"""Tables as spreadsheets save them: any delimiter, a title above the header, empty rows."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.model.errors import FileError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.I)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|NUM|NULL|DIV/0|SPILL)!|#{3,}$)")

Row = tuple[int, list[str]]


def letters(text: str) -> str:
    """Return a heading or key without its case, spaces and punctuation."""
    return re.sub("[^a-z0-9]", "", text.lower())


@dataclass(frozen=True)
class Table:
    path: Path
    line: int
    header: list[str]
    _rest: Iterator[Row]
    delimiter: str = ","
    notes: list[str] = field(default_factory=list)  # whole once the rows have been read
    _repeats: set[tuple[int, int]] = field(default_factory=set)  # columns with one heading

    def column(self, *names: str) -> int | None:
        """Return the column of the first heading that the table has. Duplicates must agree."""
        headings = list(map(letters, self.header))
        for name in names:
            if found := [at for at, heading in enumerate(headings) if heading == name]:
                self._repeats.update((found[0], other) for other in found[1:])
                return found[0]
        return None

    def rows(self) -> Iterator[Row]:
        """Yield the rows, padded to the header's width plus one, so that index -1 is empty."""
        width = len(self.header)
        for line, cells in self._rest:
            if _SPREADSHEET_ERROR.fullmatch(cells[0]) and any(cells[1:]):
                problem = f"{cells[0][:40]!r} is a spreadsheet's error: put the value in its place"
                raise FileError(self.path, problem, line)
            if cells == self.header or cells[0].startswith("#"):
                continue
            if _TOTAL.fullmatch(cells[0]):
                self.notes.append(f"left out line {line}, which is a total")
                continue
            if any(cells[width:]):
                problem = "this row has more cells than the header: quote values that hold a comma"
                raise FileError(self.path, problem, line)
            cells += [""] * max(1, width + 1 - len(cells))
            for one, other in self._repeats:
                if cells[one] != cells[other]:
                    problem = f"two columns are headed {self.header[one]!r}, and differ here"
                    raise FileError(self.path, f"{problem}: rename or remove one", line)
            yield line, cells


def find_table(path: Path, text: str, *needed: tuple[str, ...]) -> Table | None:
    """Return the table whose header has one heading out of each tuple, or None."""
    # The right delimiter is the one that gives the headings we need. csv.Sniffer goes by counts
    # instead, and is misled by a title above the header or by a line of spaces.
    for delimiter in _DELIMITERS:
        rows = _rows(path, text, delimiter)
        for line, cells in itertools.islice(rows, _HEADER_WITHIN):
            if not any(set(map(letters, cells)).isdisjoint(names) for names in needed):
                return Table(path, line, cells, rows, delimiter)
    return None


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text.replace("\u200b", ""))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise FileError(path, f"unreadable row ({error}): check quotes", reader.line_num) from None
