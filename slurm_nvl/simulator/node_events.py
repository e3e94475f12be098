"""Which of the events that slurmdbd keeps about a node are no faults."""

from __future__ import annotations

import re

FUTURE = "not installed (State=FUTURE)"
POWERED_DOWN = "powered down while healthy"

# sacctmgr prints sinfo's short states, such as DRNG, FUTR and IDLE~. scontrol prints long ones.
_OUT_OF_SERVICE = re.compile(r"(^|\+)(DOWN|DRAIN|DRNG|FAIL)")
_POWER_SAVING = re.compile(r"[~%!#]$|(^|\+)(POW(ER|ERED|ERING|RING)?_(DOWN|DN|UP)|CLOUD)\b")


def why_no_fault(state: str, reason: str) -> str | None:
    """Return why an event is no fault, or None. DOWN and DRAIN are faults, even if powered down."""
    state = state.upper()
    if state.endswith("+") and state != "ALLOC+" and not _OUT_OF_SERVICE.search(state):
        raise ValueError(f"sacctmgr has cut the state {state[:40]!r} short: run it with -P")
    # 'scontrol update State=FUTURE' takes the node down first, and the event keeps that state.
    if state.startswith(("FUTR", "FUTURE")) or reason == "Set to State=FUTURE":
        return FUTURE
    if _OUT_OF_SERVICE.search(state):
        return None
    if _POWER_SAVING.search(state) or reason.startswith("Powered down"):
        return POWERED_DOWN
    return FUTURE if reason == "Future" else None
