"""Telling compute trays from a rack's other equipment. In NetBox, each site names its own roles."""

from __future__ import annotations

import re
from collections import Counter

_NOT_A_TRAY = re.compile(
    r"switch|(?<![a-z])(pdu|cdu|ups|tor|leaf|spine|power|patch|router|firewall|console"
    r"|storage|login|management|cpu)(?![a-z])"
)
# These can also describe a tray, as in "Liquid Cooling Compute".
_RARELY_A_TRAY = re.compile(
    r"(?<![a-z])(kvm|cooling|chiller|manifold|rdhx|panel|shelf|sensor|cable|bmc|oob|mgmt)s?(?![a-z])"
)
_SURELY_A_TRAY = re.compile("gpu|compute|tray")
_FIX = "--where Role=... picks roles yourself"
_MOST_LISTED = 20


class Roles:
    """Decides row by row which devices are compute trays, and then says what it decided."""

    def __init__(self) -> None:
        self._taken, self._left, self._unfit = Counter[str](), Counter[str](), list[str]()

    def takes(self, role: str, name: str, in_rack: bool) -> bool:
        if _is_other_equipment(role.lower()):
            self._left[role[:40]] += 1
            return False
        could_be_node = name and in_rack and not re.search(r"[^,\s]\s+[^,\s]", name)
        if role and not could_be_node and not _SURELY_A_TRAY.search(role.lower()):
            self._unfit.append(f"{name[:40]!r} ({role[:40]})")
            return False
        self._taken[role[:40]] += 1
        return True

    def in_words(self) -> list[str]:
        notes = []
        if self._left:
            notes.append(f"left out by their role: {_counted(self._left)}; {_FIX}")
        if self._unfit:
            notes.append(f"left out, having no host name or no rack: {_listed(self._unfit)}")
        if len(self._taken) > 1 and not all(
            map(_SURELY_A_TRAY.search, map(str.lower, self._taken))
        ):
            notes.append(f"taken for nodes, by their role: {_counted(self._taken)}; {_FIX}")
        return notes


def _is_other_equipment(role: str) -> bool:
    if _NOT_A_TRAY.search(role):
        return "switch" in role or "gpu" not in role
    return bool(_RARELY_A_TRAY.search(role)) and not re.search("gpu|compute", role)


def _counted(roles: Counter[str]) -> str:
    return _listed([f"{count} {role!r}" for role, count in roles.most_common()])


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
