"""Racks in which jobs hang more often than chance would have it, as for a faulty switch tray."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from slurm_nvl.model.spans import DAY

PERIOD = 7 * DAY

_FEWEST_HANGS = 3
_BY_CHANCE = 0.05  # at most, that some rack of a sound cluster is named


class Hang(NamedTuple):
    at: float
    user: str
    racks: frozenset[str]  # the job's
    named: str  # the rack of the node that was named, if one was


def hanging_racks(hangs: Iterable[Hang], rack_count: int) -> dict[str, int]:
    """Return each such rack, with the number of hangs that point at it.

    A broken program hangs again wherever it is. So a user's later hangs count only where the
    evidence has chosen among the job's racks.
    """
    firsts: dict[str, Hang] = {}
    later = [hang for hang in sorted(hangs) if firsts.setdefault(hang.user, hang) is not hang]
    choices = [hang for hang in later if hang.named and len(hang.racks) > 1]
    pointed = [{hang.named} if hang.named else hang.racks for hang in firsts.values()]
    found = {}
    for rack in {rack for hang in (*firsts.values(), *choices) for rack in hang.racks}:
        count = sum(rack in racks for racks in pointed) + sum(h.named == rack for h in choices)
        chances = [len(racks) / rack_count for racks in pointed]
        chances += [1 / len(hang.racks) for hang in choices if rack in hang.racks]
        if count >= _FEWEST_HANGS and rack_count * _at_least(count, chances) <= _BY_CHANCE:
            found[rack] = count
    return found


def _at_least(count: int, chances: Iterable[float]) -> float:
    """Return the probability that so many of these independent events happen."""
    fewer = [1.0] + [0.0] * (count - 1)  # that of each smaller number
    for chance in chances:
        pairs = zip(fewer, [0.0, *fewer], strict=False)
        fewer = [same * (1 - chance) + one_less * chance for same, one_less in pairs]
    return 1 - sum(fewer)
