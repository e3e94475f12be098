"""The NVIDIA driver's Xid events, as signals."""

from __future__ import annotations

import re

from slurm_nvl.model.rules import Signal

_LINK_EVENTS = range(144, 151)
_ECHO_SUBCODES = {38, 40}  # of Xid 149: the far end of the link went away
_RECOVERY_ACTION = 154

# The kernel starts some lines with a process's name, which a user chooses. Requiring the whole PCI
# address makes this pattern too long for such a name to imitate.
_EVENT = re.compile(
    r"NVRM: Xid \((?:PCI: ?)?[0-9a-fA-F]+:[0-9a-fA-F:.]{4,}[^)\[]*\): *(\d{1,4})\b(.*)"
)
_PROCESS = re.compile(r"\[\d+]")
# Matched as a whole, because the process name before it can hold any word.
_LINK = re.compile(r"\b(Fatal|Nonfatal)\s+XC\d+\s+i\d+\s+Link\s+-?\d+\s*\(\s*(0x[0-9a-fA-F]+)")
_ACTION = re.compile(r"\bto 0x[0-9a-fA-F]+ \((GPU Reset|Node Reboot|None)", re.I)


def about_a_process(text: str) -> bool:
    """Whether it is like "a.out[42]: segfault at 0 in FILE", where a user has chosen both names."""
    return bool(_PROCESS.search(text))


def signal_in(line: str) -> Signal | None:
    """The event in a kernel log line, if it has one."""
    line = " ".join(line.split())
    event = _EVENT.search(line)
    if about_a_process(line[: event.start()] if event else line):
        return None
    if not event:
        return (
            Signal("unreadable-xid", "an Xid in an unknown form") if "NVRM: Xid" in line else None
        )
    number, text, kind = int(event[1]), event[2], ""
    if number in _LINK_EVENTS and (link := _LINK.search(text)):
        echo = number == 149 and (int(link[2], 16) >> 20 & 0x3F) in _ECHO_SUBCODES
        kind = "-peer" if echo else f"-{link[1].lower()}"
    elif number == _RECOVERY_ACTION and (action := _ACTION.search(text)):
        kind = "-none" if action[1].lower() == "none" else "-reset"
    return Signal(f"xid-{number}{kind}", f"Xid {number}")
