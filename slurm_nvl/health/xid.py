"""The NVIDIA driver's Xid events and its other messages, as signals."""

from __future__ import annotations

import re
from collections.abc import Collection

from slurm_nvl.health.recovery_action import action_named
from slurm_nvl.model.rules import DRAIN_P2P, NO_ACTION, RECOVER_IMEX, Signal

_LINK_EVENTS = range(144, 151)
_ECHO_SUBCODES = {38, 40}  # of Xid 149: the far end of the link went away
_RECOVERY_ACTION = 154
_OLDER_LINK_EVENT = 74  # before NVLink 5
# Of Xid 74, by register from 0: the bits that the catalogue lets us ignore, and those of an echo.
_HARMLESS_BITS = {(0, 0), (0, 23), (0, 30), (4, 20), (4, 23), (4, 26), (4, 29)}
_SECONDARY_BITS = {(0, 1), (0, 20), (3, 16), (3, 17)}

# The kernel starts some lines with a process's name, which a user chooses. Requiring the whole PCI
# address makes this pattern too long for such a name to imitate.
_EVENT = re.compile(
    r"NVRM: Xid \((?:PCI: ?)?[0-9a-fA-F]+:[0-9a-fA-F:.]{4,}[^)\[]*\): *(\d{1,4})\b(.*)"
)
_PROCESS = re.compile(r"\[\d+]")
# These are matched as a whole, because the process name before them can contain any word.
_LINK = re.compile(r"\b(Fatal|Nonfatal)\s+XC\d+\s+i\d+\s+Link\s+-?\d+\s*\(\s*(0x[0-9a-fA-F]+)")
_OLDER_LINK = re.compile(
    r"NVLink: (?:failed to train link|fatal error detected on link \d+ ?(\([^)]*\))?)", re.I
)
_ACTION = re.compile(r"changed from 0x[0-9a-f]+ \([^)]*\) to (0x[0-9a-f]+) \(([^)]*)", re.I)

_OF_A_GPU = r"NVRM: (?:GPU(?: at)? ?[0-9a-fA-F:.]+:? )*"
_MESSAGES = {
    rf"{_OF_A_GPU}(?:GPU )?has fallen off the bus|NVRM: fallen off the bus and is not": Signal(
        "gpu-lost", "a GPU has fallen off the bus"
    ),
    rf"{_OF_A_GPU}RmInitAdapter failed|NVRM: The NVIDIA probe routine failed": Signal(
        "gpu-not-started", "the driver could not start a GPU"
    ),
    rf"{_OF_A_GPU}knvlink\w+: Getting peer\S* postRxDetLinkMask failed": Signal(
        "nvlink-discovery", "the driver cannot discover a GPU's NVLinks"
    ),
    rf"{_OF_A_GPU}GPU does not have the necessary power cables": Signal(
        "gpu-unpowered", "a GPU lacks a power cable"
    ),
}


def about_a_process(text: str) -> bool:
    """Whether it is like "a.out[42]: segfault at 0 in FILE", where a user has chosen both names."""
    return bool(_PROCESS.search(text))


def signal_in(line: str) -> Signal | None:
    """The event in a kernel log line, if it has one."""
    line = " ".join(line.split())
    event = _EVENT.search(line)
    if about_a_process(line[: event.start()] if event else line):
        return None
    if event:
        number = int(event[1])
        return Signal(_name_of(number, event[2]), f"Xid {number}")
    if "NVRM: Xid" in line:
        return Signal("unreadable-xid", "an Xid in an unknown form")
    return next((signal for words, signal in _MESSAGES.items() if re.search(words, line)), None)


def withdrawn_by(names: Collection[str]) -> tuple[str, ...]:
    """The earlier signals that these end: the driver takes back two of its recovery actions."""
    return (DRAIN_P2P.in_log, RECOVER_IMEX.in_log) if NO_ACTION.in_log in names else ()


def _name_of(number: int, text: str) -> str:
    if number in _LINK_EVENTS and (link := _LINK.search(text)):
        echo = number == 149 and (int(link[2], 16) >> 20 & 0x3F) in _ECHO_SUBCODES
        return f"xid-{number}-{'peer' if echo else link[1].lower()}"
    if number == _OLDER_LINK_EVENT and (link := _OLDER_LINK.search(text)):
        return f"xid-{number}-{_by_registers(link[1] or '')}"
    asked = _ACTION.search(text) if number == _RECOVERY_ACTION else None
    if asked and (action := action_named(asked[2], int(asked[1], 16))):
        return action.in_log
    return f"xid-{number}"


def _by_registers(text: str) -> str:
    values = enumerate(int(word, 16) for word in re.findall("0x[0-9a-fA-F]+", text))
    bits = {(register, bit) for register, value in values for bit in range(32) if value >> bit & 1}
    if not bits or bits - _HARMLESS_BITS - _SECONDARY_BITS:
        return "fatal"
    return "harmless" if bits <= _HARMLESS_BITS else "secondary"
