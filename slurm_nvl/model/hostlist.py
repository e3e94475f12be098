"""Slurm's node-list syntax, such as ``r01n[01-16],r02n03``."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from slurm_nvl.model.errors import HostlistError

MAX_NODES = 65_536
MAX_NAME = 253

_BOUNDS = r"\d{1,18}(?:-\d{1,18})?"
_ITEM = re.compile(rf"(?:[\w.-]|\[{_BOUNDS}(?:,{_BOUNDS})*\])+", re.ASCII)
_NAME = re.compile(rf"[\w.][\w.-]{{0,{MAX_NAME - 1}}}(?<!\d{{20}})", re.ASCII)
_GROUP = re.compile(r"\[(.*?)]")
_DIGITS = re.compile(r"([0-9]+)")
_SPLIT = re.compile(r"(?:[^,\s\[]|\[[^\]]*\]?)+")
_NUMBERED = re.compile(r"(.*\D|)(\d{1,9})")


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key under which ``n2`` comes before ``n10``."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def expand(text: str) -> tuple[str, ...]:
    """The names in a node list, once each."""
    return (text,) if _NAME.fullmatch(text) else _expand(text)


@lru_cache(maxsize=16_384)
def _expand(text: str) -> tuple[str, ...]:
    """Expand a list. NodeSet sorts ranges, refuses n[01-100], and takes groups and wildcards."""
    items = [re.sub(r"\s", "", item) for item in _SPLIT.findall(text)]
    for item in items:
        if len(item) > 200_000 or item.startswith("-") or not _ITEM.fullmatch(item):
            raise HostlistError(
                f"{item[:80]!r} is not a node name or list: use letters, digits, '.', '_', '-' "
                "and ranges such as r01n[01-18]"
            )
        if len(_GROUP.sub("0", item)) > MAX_NAME:
            raise HostlistError(f"{item[:80]!r} is over {MAX_NAME} characters: shorten the name")
        if re.search(r"\d{20}$", item[-20:]):
            raise HostlistError(f"{item[:80]!r} ends in a number too long for Slurm: shorten it")
    if count_of(",".join(items)) > MAX_NODES:
        raise HostlistError(f"{text[:80]!r} names more than {MAX_NODES:,} nodes: check its ranges")
    names: list[str] = []
    for item in items:
        pieces = enumerate(_GROUP.split(item))
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in pieces]
        names += map("".join, itertools.product(*choices))
    return tuple(dict.fromkeys(names))


def _ranges(group: str) -> Iterator[tuple[range, int]]:
    """Each range between brackets, and the width that its numbers are padded to."""
    for bounds in group.split(","):
        low, _, high = bounds.partition("-")
        if int(high or low) < int(low):
            raise HostlistError(f"[{bounds}] runs backwards: write it low to high, as in n[01-18]")
        yield range(int(low), int(high or low) + 1), len(low)


def _count(group: str) -> int:
    return sum(len(numbers) for numbers, _ in _ranges(group))


def _numbers(group: str) -> list[str]:
    return [f"{number:0{width}}" for numbers, width in _ranges(group) for number in numbers]


def fold(names: Iterable[str]) -> str:
    """A node list for the names. Only a trailing number is folded, which every Slurm reads."""
    from ClusterShell.RangeSet import RangeSet  # which is slow to import, for a hook or an srun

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


def fold_in_order(names: Iterable[str]) -> str:
    """Return a node list that keeps the names' order, such as ``n[17,02-04]``."""

    def stem(name: str) -> tuple[str, int]:
        match = _NUMBERED.fullmatch(name)
        return (match[1], len(match[2])) if match else (name, 0)

    items = []
    for (prefix, width), alike in itertools.groupby(names, stem):
        numbers = [name.removeprefix(prefix) for name in alike]
        if not (width and numbers[1:]):
            items.append(prefix + numbers[0])
            continue
        runs = itertools.groupby(enumerate(numbers), lambda each: int(each[1]) - each[0])
        spans = ([number for _, number in run] for _, run in runs)
        ranges = (f"{span[0]}-{span[-1]}" if span[1:] else span[0] for span in spans)
        items.append(f"{prefix}[{','.join(ranges)}]")
    return ",".join(items)


def count_of(text: str) -> int:
    """Return how many names a list has at most, without making them."""
    return sum(math.prod(map(_count, _GROUP.findall(item))) for item in _SPLIT.findall(text))


def brief(names: Iterable[str]) -> str:
    """A node list short enough for a message."""
    names = set(names)
    listed = fold(names)
    return listed if len(listed) <= 200 else f"{listed[:200]}... ({len(names):,} nodes)"
