"""What the readers of jobs and faults share: Slurm's tables, and the values in them."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from dateutil import parser

from slurm_nvl.inventory.table import Table, find_table
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.spans import read_clock, read_span

MAX_BYTES = 256 * 2**20
UNSET = ("", "unknown", "none", "n/a", "null", "(null)")

_RULER = re.compile(r"^ *-{2,}(?: +-+)+ *$", re.M)
_NUMBER = re.compile(r"[0-9]{1,12}(?:[.,][0-9]+)?")
_SLURM_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_YEAR_FIRST = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?)[T ]*(.*)")
# Two dates that differ in every part, to show up a part that the text leaves out.
_ONE_DEFAULT, _OTHER_DEFAULT = datetime(2000, 1, 1), datetime(2004, 3, 20)


def table_in(path: Path, text: str, *needed: tuple[str, ...]) -> Table | None:
    """A spreadsheet's table, or sacct's or sacctmgr's in either of their layouts."""
    text = re.sub("^```.*", "", text, flags=re.M)
    if ruler := _RULER.search(text, 0, 20_000):
        spans = [slice(*column.span()) for column in re.finditer("-+", ruler[0])]
        # The ruler becomes an empty row, so that the lines below it keep their numbers.
        lines = ("" if line == ruler[0] else line for line in text.split("\n"))
        text = _as_csv([line[span] for span in spans] for line in lines)
    elif "|" in (first := text.lstrip("\n ").partition("\n")[0]) and '"' not in first:
        text = _as_csv(_parsable(text, first))
    return find_table(path, text, *needed)


def _parsable(text: str, header: str) -> Iterator[list[str]]:
    """Slurm quotes nothing, so any extra bars belong to the column that holds free text."""
    names = header.lower().split("|")
    free = [n for n, name in enumerate(names) if name.strip() in ("jobname", "reason", "comment")]
    for line in text.split("\n"):
        cells = line.split("|")
        if len(free) == 1 and (extra := len(cells) - len(names)) > 0:
            cells[free[0] : free[0] + extra + 1] = [""]
        yield cells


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
    """Seconds since the epoch. A time with no zone is this machine's, as Slurm prints it."""
    if text.lower() in UNSET:
        return None
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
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
    """What the text can mean. They differ if a part is missing or the parts' order is in doubt."""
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
    """Refuses a name such as CST, which stands for several zones and which dateutil ignores."""
    if name and offset is None:
        raise ValueError(f"the offset of {name} is not known")
    return offset


def check_times(path: Path, first: float, last: float) -> None:
    if first >= 40_000 and last <= 60_000:
        problem = "its times look like a spreadsheet's day numbers: write them as 2026-03-31 14:00"
        raise FileError(path, problem)


def duration(text: str, unit: float = 1) -> float | None:
    """Seconds. A bare number is in that unit."""
    if text.lower() in (*UNSET, "unlimited", "partition_limit", "invalid"):
        return None
    if (seconds := read_clock(text)) is not None:
        return seconds
    return unit * float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else read_span(text)
