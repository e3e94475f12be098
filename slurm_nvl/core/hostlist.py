"""Slurm's node-list syntax, such as ``r01n[01-16],r02n03``."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import lru_cache

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
from ClusterShell.RangeSet import RangeSet

from slurm_nvl.core.errors import HostlistError

MAX_NODES = 65_536

_BOUNDS = r"\d{1,18}(?:-\d{1,18})?"
_ITEM = re.compile(rf"(?:[\w.-]|\[{_BOUNDS}(?:,{_BOUNDS})*\])+", re.ASCII)
_SPLIT = re.compile(r"(?:[^,\s\[]|\[[^\]]*\]?)+")
_NUMBERED = re.compile(r"(.*?)(\d{1,18})")


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key under which ``n2`` comes before ``n10``."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


@lru_cache(maxsize=16_384)
def expand(text: str) -> tuple[str, ...]:
    """The names in a node list, once each."""
    items = [re.sub(r"\s", "", item) for item in _SPLIT.findall(text)]
    for item in items:
        # NodeSet would also take groups, wildcards and set operators, which Slurm does not.
        if len(item) > 200_000 or item.startswith("-") or not _ITEM.fullmatch(item):
            raise HostlistError(
                f"{item[:80]!r} is not a node name or list: use letters, digits, '.', '_', '-' "
                "and ranges such as r01n[01-18]"
            )
    if sum(map(_size, items)) > MAX_NODES:
        raise HostlistError(f"{text[:80]!r} names more than {MAX_NODES:,} nodes: check its ranges")
    names: list[str] = []
    for item in items:
        try:
            names += NodeSet(item, resolver=RESOLVER_NOGROUP) if "[" in item else [item]
        except NodeSetException as error:
            raise HostlistError(
                f"{item[:80]!r} has a bad range ({error}): write it low to high, as in n[01-18]"
            ) from None
    return tuple(dict.fromkeys(names))


def _size(item: str) -> int:
    def span(bounds: str) -> int:
        low, _, high = bounds.partition("-")
        return abs(int(high or low) - int(low)) + 1

    return math.prod(sum(map(span, group.split(","))) for group in re.findall(r"\[(.*?)]", item))


def fold(names: Iterable[str]) -> str:
    """A node list for the names. Only a trailing number is folded, which every Slurm reads."""
    numbers: dict[str, list[str]] = {}
    items = []
    for name in sorted(set(names), key=natural):
        if match := _NUMBERED.fullmatch(name):
            numbers.setdefault(match[1], []).append(match[2])
        else:
            items.append(name)
    for prefix, found in numbers.items():
        ranges = RangeSet()
        ranges.update(found)
        items.append(f"{prefix}[{ranges}]" if len(found) > 1 else prefix + found[0])
    return ",".join(sorted(items, key=natural))
