"""Which lines of a job's output are progress, and where the job has got to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Times of day, seconds since the epoch or since a boot, and lengths of time.
_CLOCK = re.compile(
    r"(?<![\d.])(?:\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|(?:1[7-9]|2[01])\d{8}(?:\.\d+)?(?!\d)"
    r"|\d+(?:\.\d+)? ?(?:[mnuµ]?s|(?:milli)?sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?)(?![a-z/]))"
    r"|^\[ *\d+\.\d+]"
)
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.I)
_COMPLAINT = re.compile(r"warn|\[W\d* |retr(?:y|ie[sd])|waiting for", re.I)
_FRACTION = re.compile(r"\d ?/ *\d|\d%")
_MOST_TEXTS, _MOST_SHAPES = 2**15, 1024  # that are remembered
_AT_FIRST = 30  # the last lines of a look. The others are read only if these show nothing


class Sighting(NamedTuple):
    """What one look has found."""

    signs: int = 0  # of progress
    recurs: bool = False  # one is like a line of an earlier look, with other numbers
    proves: bool = False  # that start-up is over: the number that the owner's pattern names grew
    is_named: bool = False  # the owner has said that such a sign is progress


@dataclass(slots=True)
class _Shape:
    """The lines that differ only in their numbers."""

    numbers: list[str]
    last_look: int
    looks: int = 1
    counter: str = ""  # the first whole number that grew from the line before


class OutputLines:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern) if pattern else None
        self._texts: dict[int, int] = {}  # by hash: the look at which it last came
        self._shapes: dict[str, _Shape] = {}
        self._look = self._last_news = 0  # the latest look, and the latest that had a new text
        self._named_number: int | None = None
        self._counts = False  # whether lines that match the pattern have ever differed

    def take(self, lines: Sequence[str]) -> Sighting:
        """Take in the lines of one look, as a terminal would show them."""
        self._look, proves = self._look + 1, False
        if self._pattern:
            matches = list(filter(None, map(self._pattern.search, lines)))
            lines, proves = [match.string for match in matches], self._has_grown(matches[-1:])
        found = [self._judge(line) for line in lines[-_AT_FIRST:]]
        if not any(is_a_sign for is_a_sign, _ in found):
            found += map(self._judge, dict.fromkeys(lines[:-_AT_FIRST]))
        signs = sum(is_a_sign for is_a_sign, _ in found)
        recurs = any(is_a_sign and recurs for is_a_sign, recurs in found)
        signs += max(0, len(lines) - len(found)) if signs else 0
        return Sighting(signs, recurs, proves, bool(self._pattern and signs))

    @property
    def place(self) -> str:
        """Where the job has got to: the counter of its most regular line, if that has one."""
        usual = max(self._shapes.values(), key=lambda shape: shape.looks, default=None)
        return usual.counter if usual else ""

    def _has_grown(self, matches: Sequence[re.Match[str]]) -> bool:
        before = self._named_number
        for match in matches:
            if (digit := re.search(r"\d", match[0])) and (
                number := _NUMBER.match(match.string, match.start() + digit.start())
            ):
                self._named_number = int(number[0][:18]) if number[0].isdigit() else None
        return before is not None and (self._named_number or 0) > before

    def _judge(self, line: str) -> tuple[bool, bool]:
        """Return whether the line is progress, and whether an earlier look had its shape."""
        if not self._pattern and _COMPLAINT.search(line):
            return False, False
        text = _CLOCK.sub("", line)
        numbers, key = _NUMBER.findall(text), "".join(_NUMBER.sub("#", text).split())
        shape = self._shapes.get(key)
        differs = shape is not None and numbers != shape.numbers
        self._counts |= differs
        if not (
            self._is_news(text)
            or (differs and _FRACTION.search(text))  # a progress bar, which may start anew
            or (self._pattern and not self._counts)  # such as "batch done"
            or not any(map(str.isalnum, line))  # a row of dots, or a spinner
        ):
            return False, False
        if shape is None:
            self._remember(key, _Shape(numbers, self._look))
            return True, False
        pairs = zip(shape.numbers, numbers, strict=False)
        grown = (new for old, new in pairs if new.isdigit() and (len(new), new) > (len(old), old))
        shape.counter, shape.numbers = next(grown, shape.counter), numbers
        shape.looks += shape.last_look != self._look
        shape.last_look = self._look
        return True, shape.looks > 1

    def _is_news(self, text: str) -> bool:
        """Whether the text is new, or some other has been since it last came.

        So each evaluation's lines count, though they are like the last one's.
        """
        before = self._texts.pop(key := hash(text), None)
        self._texts[key] = self._look
        self._last_news = self._look if before is None else self._last_news
        if len(self._texts) > _MOST_TEXTS:
            self._texts = dict(list(self._texts.items())[_MOST_TEXTS // 2 :])
        return before is None or before < self._last_news

    def _remember(self, key: str, shape: _Shape) -> None:
        if len(self._shapes) >= _MOST_SHAPES:
            by_looks = sorted(self._shapes.items(), key=lambda item: item[1].looks)
            self._shapes = dict(by_looks[_MOST_SHAPES // 2 :])
        self._shapes[key] = shape
