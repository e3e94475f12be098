"""Lengths of time, as people write them."""

from __future__ import annotations

import math
import re

MINUTE, HOUR, DAY = 60, 3600, 86_400
YEAR = 365 * DAY
MID_SECOND = 0.5  # Slurm cuts its times down to whole seconds, which loses this on average

# No duration library fits: humanfriendly's year has 364 days, and pytimeparse knows neither years
# nor milliseconds.
_UNITS: dict[str, float] = {
    **dict.fromkeys(("ms", "millisecond"), 0.001),
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), MINUTE),
    **dict.fromkeys(("h", "hr", "hour"), HOUR),
    **dict.fromkeys(("d", "day"), DAY),
    **dict.fromkeys(("w", "week"), 7 * DAY),
    **dict.fromkeys(("y", "year"), YEAR),
}
_WITH_DAYS = re.compile(
    "(?P<d>[0-9]{1,6})-(?P<h>[0-9]{1,6})(?::(?P<m>[0-9]{1,6})(?::(?P<s>[0-9]{1,2}))?)?"
)
_WITHOUT_DAYS = re.compile("(?:(?P<h>[0-9]{1,6}):)?(?P<m>[0-9]{1,6}):(?P<s>[0-9]{1,2})")


def span(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "never"
    for unit, name, least in ((DAY, "days", 2), (HOUR, "h", 1.5), (MINUTE, "min", 2)):
        if seconds >= least * unit:
            return f"{seconds / unit:.{0 if seconds >= 10 * unit else 1}f} {name}"
    return f"{seconds:.0f} s"


def read_span(text: str) -> float:
    """Parse a number and a unit into seconds, or raise a ValueError that says what to write."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *(ms|[a-z]+?)s?", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise ValueError(f"{text[:40]!r} is not a length of time: write 90s, 30m, 20h or 490d")
    return float(found[1]) * _UNITS[found[2]]


def read_clock(text: str) -> int | None:
    """Parse [hours:]minutes:seconds or days-hours[:minutes[:seconds]] into seconds, or None."""
    found = _WITH_DAYS.fullmatch(text) or _WITHOUT_DAYS.fullmatch(text)
    if not found:
        return None
    return sum(int(count or 0) * int(_UNITS[unit]) for unit, count in found.groupdict().items())
