"""Racks as rows of letters. The letters carry the meaning, and colour only helps."""

from __future__ import annotations

from collections.abc import Iterable

import click

from slurm_nvl.files.logs import printable

_LETTERS = {  # by a node's use: its letter and colour
    "busy": ("#", "green"),
    "free": (".", None),
    "spare": ("s", "cyan"),
    "lent": ("L", "blue"),
    "fenced": ("F", "yellow"),
    "reserved": ("R", "magenta"),
    "drained": ("X", "red"),
    "moves": ("m", "yellow"),
    "waiting job": ("W", "magenta"),
}


def letters(uses: Iterable[str]) -> str:
    return "".join(click.style(_LETTERS[use][0], fg=_LETTERS[use][1]) for use in uses)


def legend(uses: Iterable[str]) -> str:
    return "  ".join(f"{letters([use])} {use}" for use in uses)


def pad(text: str, width: int) -> str:
    return text + " " * (width - len(click.unstyle(text)))


def show(line: str = "") -> None:
    """Print a line with control codes made harmless, as it may contain other people's text."""
    click.echo(printable(line))


def table(rows: list[list[str]]) -> list[str]:
    """Lay rows out as lines, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return ["  ".join(cells).rstrip() for cells in lines]
