"""What the readers of jobs and faults share: Slurm's tables, and the values in them."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from slurm_nvl.inventory.table import Table, find_table
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.spans import read_clock, read_span

MAX_BYTES = 256 * 2**20
UNSET = ("", "unknown", "none", "n/a", "null", "(null)")

_RULER = re.compile(r"^ *-{2,}(?: +-+)+ *$", re.M)
_NUMBER = re.compile(r"[0-9]{1,12}(?:[.,][0-9]+)?")
_STAMP = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ]+(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?)?"
    r" *(Z|UTC|[+-]\d\d:?\d\d)?"
)


def table_in(path: Path, text: str, *needed: tuple[str, ...]) -> Table | None:
    """A spreadsheet's table, or sacct's or sacctmgr's in either of their layouts."""
    text = re.sub("^```.*", "", text, flags=re.M)
    if ruler := _RULER.search(text, 0, 20_000):
        spans = [slice(*column.span()) for column in re.finditer("-+", ruler[0])]
        rows = ([line[span] for span in spans] * (line != ruler[0]) for line in text.split("\n"))
        text = _as_csv(rows)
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
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if found := _STAMP.fullmatch(text.upper()):
            year, *rest = (int(part or 0) for part in found.groups()[:6])
            zone = re.sub(r"(\d\d):?(\d\d)", r"\1:\2", re.sub("Z|UTC", "+0000", found[7] or ""))
            stamp = "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(year, *rest)
            return datetime.fromisoformat(stamp + zone).timestamp()
    raise ValueError(f"{text[:40]!r} is not a time: write 2026-03-31T14:00:00, or seconds")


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
