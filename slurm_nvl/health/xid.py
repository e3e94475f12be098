"""Which of the NVIDIA driver's Xid events blame the node that logs them.

The others are an application's fault, or the echo of a fault elsewhere in the rack.
"""

from __future__ import annotations

import re

_ALWAYS_FATAL = {48, 64, 79, 95, 119, 120, 140, 143}
_LINK_EVENTS = range(144, 151)
_ECHO_SUBCODES = {38, 40}  # of Xid 149: the far end of the link went away
_RECOVERY_ACTION = 154

_EVENT = re.compile(r"NVRM: Xid \([^)]*\): *(\d{1,4})\b(.*)")
# Matched as a whole, because the process name before it can hold any word.
_LINK = re.compile(r"\b(Fatal|Nonfatal)\s+XC\d+\s+i\d+\s+Link\s+-?\d+\s*\(\s*(0x[0-9a-fA-F]+)")
_ASKS_FOR_RESET = re.compile(r"\bto 0x[0-9a-fA-F]+ \((GPU Reset|Node Reboot)", re.I)


def fault_in(line: str) -> str | None:
    """A short name for the fatal fault in a kernel log line, if it has one."""
    event = _EVENT.search(" ".join(line.split()))
    if not event:
        return None
    number, text = int(event[1]), event[2]
    if number in _LINK_EVENTS and (link := _LINK.search(text)):
        echo = number == 149 and (int(link[2], 16) >> 20 & 0x3F) in _ECHO_SUBCODES
        fatal = link[1] == "Fatal" and not echo
    elif number == _RECOVERY_ACTION:
        fatal = bool(_ASKS_FOR_RESET.search(text))
    else:
        fatal = number in _ALWAYS_FATAL
    return f"Xid {number}" if fatal else None
