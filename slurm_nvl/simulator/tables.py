"""What the readers of jobs and faults share: Slurm's tables, and the values in them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from dateutil import parser

from slurm_nvl.files.text import undecorated
from slurm_nvl.inventory.table import Table, find_table
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.spans import read_clock, read_span
from slurm_nvl.simulator.numbers import number

MAX_BYTES = 256 * 2**20
UNSET = ("", "unknown", "none", "n/a", "null", "(null)")

_RULER = re.compile(r"^ *-{2,}(?: +-+)+ *$", re.M)
_MOST_BREAKS = 100  # lines of one row
_NO_LENGTH = (*UNSET, "unlimited", "infinite", "partition_limit", "invalid")
_LATEST = 10**10  # seconds since the epoch, in the year 2286
_EARLIEST = 10**8  # in 1973; smaller numbers count from a log's own start
_DAY_AS_DIGITS = re.compile(r"20[0-9]{2}(0[1-9]|1[0-2])[0-3][0-9]")
_SLURM_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_YEAR_FIRST = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?)[T ]*(.*)")
# Two dates that differ in every part, to show up a part that the text leaves out.
_ONE_DEFAULT, _OTHER_DEFAULT = datetime(2000, 1, 1), datetime(2004, 3, 20)


def table_in(path: Path, text: str, *needed: tuple[str, ...]) -> Table | None:
    """Find a table as a spreadsheet saves it, or in either layout of sacct or sacctmgr."""
    text = undecorated(text)
    if ruler := _RULER.search(text, 0, 20_000):
        spans = [slice(*column.span()) for column in re.finditer("-+", ruler[0])]
        # The ruler becomes an empty row, so that the lines below it keep their numbers.
        lines = ("" if line == ruler[0] else line for line in text.split("\n"))
        text = _as_csv([line[span] for span in spans] for line in lines)
    elif "|" in (first := text.lstrip("\n ").partition("\n")[0]) and '"' not in first:
        text = _as_csv(_parsable(text, first))
    return find_table(path, text, *needed)


def _parsable(text: str, header: str) -> Iterator[list[str]]:
    """Split Slurm's rows at bars. It quotes nothing, so extra bars belong to the free text."""
    names = header.lower().split("|")
    free = [n for n, name in enumerate(names) if name.strip() in ("jobname", "reason", "comment")]
    free = free or [n for n, name in enumerate(names) if name.strip() == "admincomment"]
    ends_free = names[-1].strip() in ("jobname", "reason", "comment", "admincomment")
    for line in _whole_rows(text.split("\n"), header.count("|"), ends_free):
        cells = line.split("|")
        if len(free) == 1 and (extra := len(cells) - len(names)) > 0:
            parts = slice(free[0], free[0] + extra + 1)
            cells[parts] = ["|".join(cells[parts])]
        yield cells


def _whole_rows(lines: list[str], bars: int, ends_free: bool) -> list[str]:
    """Join the lines of each row that has a line break in a field. Empty ones take their place.

    If the last column is free text, a line with no bar is the rest of that.
    """
    for first in [n for n, line in enumerate(lines) if 0 < line.count("|") < bars]:
        found = itertools.accumulate(
            line.count("|") for line in lines[first : first + _MOST_BREAKS]
        )
        for last, count in enumerate(found, first + 1):
            if count == bars and lines[first]:
                lines[first:last] = [" ".join(lines[first:last]), *[""] * (last - first - 1)]
                break
    row = -1
    for index, line in enumerate(lines if ends_free else ()):
        if "|" in line:
            row = index
        elif line.strip() and row > 0:
            lines[row], lines[index] = f"{lines[row]} {line}", ""
    return lines


def _as_csv(rows: Iterator[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


@contextlib.contextmanager
def values_of(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise FileError(path, str(error), line) from None


def moment(text: str) -> float | None:
    """Parse a time into epoch seconds. One with no zone is local, as Slurm prints it."""
    if text.lower() in UNSET:
        return None
    if (seconds := number(text)) is not None:
        if seconds >= _LATEST:
            raise ValueError(f"{text[:40]!r} is too large for seconds: write 2026-03-31T14:00:00")
        if seconds >= _EARLIEST and int(seconds.as_tuple().exponent) > 0:
            raise ValueError(f"a spreadsheet has rounded {text[:40]!r}: save all of its digits")
        return float(seconds)
    try:
        readings = {each.replace(microsecond=0).timestamp() for each in _readings(text.upper())}
    except (ValueError, ArithmeticError, OSError):
        problem = "is not a time: write 2026-03-31T14:00:00, or seconds"
        raise ValueError(f"{text[:40]!r} {problem}") from None
    if len(readings) > 1:
        problem = "is not a time with only one meaning: write the year first, as 2026-03-31 14:00"
        raise ValueError(f"{text[:40]!r} {problem}")
    return readings.pop()


def _readings(text: str) -> list[datetime]:
    """Return what the text can mean. They differ if a part is missing or the order is in doubt."""
    if _SLURM_TIME.fullmatch(text):  # a log has millions, and dateutil is 17 times slower
        return [datetime.fromisoformat(text)]
    if re.search(r"(UTC|GMT|Z) *[+-]", text):
        raise ValueError("dateutil takes UTC+2 to be two hours behind UTC, as POSIX does")
    if found := _YEAR_FIRST.fullmatch(text):
        day, rest = found.groups()
        if not rest[:1].isdigit():  # dateutil takes a zone for a zone only after a time of day
            rest = f"00:00 {rest}"
        return [parser.parse(f"{day} {rest}", yearfirst=True, tzinfos=_zone)]
    return [
        parser.parse(text, default=_ONE_DEFAULT, tzinfos=_zone),
        parser.parse(text, default=_OTHER_DEFAULT, dayfirst=True, yearfirst=True, tzinfos=_zone),
    ]


def _zone(name: str | None, offset: int | None) -> int | None:
    """Return a zone's offset. Refuse an ambiguous name such as CST, which dateutil would ignore."""
    if name and offset is None:
        raise ValueError(f"the offset of {name} is not known")
    return offset


def check_times(path: Path, first: float, last: float) -> None:
    if first >= 40_000 and last <= 60_000:
        problem = "its times look like a spreadsheet's day numbers: write them as 2026-03-31 14:00"
        raise FileError(path, problem)


class Times:
    """Reads one table's times. What its bare numbers stand for shows only in all of them."""

    def __init__(self, table: Table) -> None:
        self._path = table.path
        # A spreadsheet separates cells with semicolons where the comma is the decimal mark.
        self.point_may_group = table.delimiter == ";"
        self._least, self._most = math.inf, -math.inf  # of the bare numbers
        self._all_spell_days = True
        self._has_dates = False

    def moment(self, text: str) -> float | None:
        at = moment(text)
        if at is not None and number(text, self.point_may_group) is None:
            self._has_dates = True
        elif at is not None:
            self._least, self._most = min(self._least, at), max(self._most, at)
            self._all_spell_days &= bool(_DAY_AS_DIGITS.fullmatch(text))
        return at

    def check(self) -> None:
        """Refuse bare numbers that are unlikely to be seconds. Call it after the last row."""
        if self._least >= _EARLIEST:
            return
        check_times(self._path, self._least, self._most)
        fix = "write them as 2026-03-31 14:00"
        if self._all_spell_days:
            raise FileError(self._path, f"its times look like dates with no separators: {fix}")
        if self._has_dates:
            problem = f"among its dates are numbers, such as {self._least:.10g}, that are no dates"
            raise FileError(self._path, f"{problem}: {fix}")


def duration(text: str, unit: float = 1, point_may_group: bool = False) -> float | None:
    """Parse a duration into seconds, or None if it is unset. A bare number is in `unit`."""
    if text.lower() in _NO_LENGTH:
        return None
    if (seconds := read_clock(text)) is not None:
        return seconds
    count = number(text, point_may_group)
    if count is None:
        return read_span(text)
    if count >= _LATEST:
        raise ValueError(f"{text[:40]!r} is too long a time: correct it")
    return unit * float(count)


def check_not_days(text: str) -> None:
    """Refuse a fraction of a day, into which a spreadsheet turns Slurm's 02:00:00."""
    if re.fullmatch(r"0[.,]0*[1-9][0-9]*", text):
        problem = "looks like a spreadsheet's fraction of a day: write it as 02:00:00"
        raise ValueError(f"{text[:40]!r} {problem}, or with a unit")


@dataclass
class Remarks:
    """Counts rows by what is to be said about them, and remembers the first of each kind."""

    counts: Counter[str] = field(default_factory=Counter)
    _firsts: dict[str, int] = field(default_factory=dict)

    def add(self, what: str, line: int) -> None:
        self.counts[what] += 1
        self._firsts.setdefault(what, line)

    def in_words(self) -> list[str]:
        return [
            f"{what}: line {self._firsts[what]}" + (f" and {count - 1:,} more" if count > 1 else "")
            for what, count in self.counts.items()
        ]
