"""Numbers in a table's cells, as spreadsheets of any country write them."""

from __future__ import annotations

import re
from decimal import Decimal

_PLAIN = re.compile(r"[0-9]{1,15}(?:[.,][0-9]+)?(?:[eE][-+]?[0-9]{1,2})?")
_GROUPED = re.compile(
    r"[1-9][0-9]{0,2}(?P<separator>[.,'\s])[0-9]{3}(?:(?P=separator)[0-9]{3}){0,3}"
    r"(?:(?!(?P=separator))[.,][0-9]+)?"
)


def number(text: str, point_may_group: bool = False) -> Decimal | None:
    """Parse a number. Return None if the text is none, and raise ValueError if it is ambiguous.

    `3,600` always is. So is `3.600` with `point_may_group`, where a point may separate thousands.
    """
    grouped, plain = _GROUPED.fullmatch(text), _PLAIN.fullmatch(text)
    if grouped and plain and (point_may_group or "," in text):
        whole, _, rest = text.partition(grouped["separator"])
        small = f"{whole}.{rest}".rstrip("0").rstrip(".") if rest[-1] == "0" else f"{whole}.{rest}0"
        raise ValueError(f"{text!r} is ambiguous: write {whole}{rest} or {small}")
    if plain:
        return Decimal(text.replace(",", "."))
    if grouped:
        return Decimal(text.replace(grouped["separator"], "").replace(",", "."))
    return None
