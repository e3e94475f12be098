"""What ``dcgmi health -c`` prints, as a signal for each incident.

Its table has a row for each entity and, below that, for each of the entity's systems. The rows
under a system list that system's incidents, joined by commas and then wrapped.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_nvl.health.recovery_action import action_named
from slurm_nvl.model.rules import HEALTHY, Signal

_OVERALL = re.compile(r"Overall\s+Health\W+(Healthy|Warning|Failure)")
_OFF = re.compile("watches not enabled|unable to (establish a )?connect", re.I)
_ILL = ("Warning", "Failure")
# Advice within an incident has commas too, but before small letters. dcgmi drops a comma or a full
# stop at which it wraps a line, so an incident's first words also mark its start.
_NEXT_INCIDENT = re.compile(
    r", (?=[A-Z0-9])|(?<!:) (?=Detected |Found \d|IMEX \w+ status|A (?:pending|corrupt) |Cannot "
    r"|GPU had |GPU \d+(?:'s|:| (?:ha[sd]|requires|fault|operating|exceeded)\b))"
)
_XID = re.compile(r"\bXID (\d{1,4})\b")
_ACTION = re.compile(r"Recovery action:? (\d{1,4}) \((\w+)")
_KNOWN = {
    "dcgm-gpu-lost": "fallen off the bus",
    "dcgm-memory-uncorrectable": "volatile double-bit",
    "dcgm-memory-remap-failed": "row remapping failed",
    "dcgm-memory-unrepairable": "faulty memory elements",
    "dcgm-power": "due to power violation",
    "dcgm-imex": r"^IMEX \w+ status",
    "dcgm-link-recovered": "link recovery successful",
}


def read_dcgm(text: str) -> Iterator[Signal]:
    overall = _OVERALL.search(text)
    if not overall:
        if _OFF.search(text):
            yield Signal("dcgm-off", "DCGM is not running, or has no health watches")
        else:
            yield Signal("unreadable-dcgm", "dcgmi gives no overall health")
        return
    systems = _systems(text)
    if overall[1] in _ILL and all(word != overall[1] for word, _ in systems):
        systems.append((overall[1], ""))  # nothing that is listed accounts for it
    for word, incidents in systems:
        for incident in _NEXT_INCIDENT.split(incidents):
            said = f"DCGM: {incident[:100]}" if incident else f"DCGM reports a {word.lower()}"
            yield Signal(_name_of(incident) or f"dcgm-{word.lower()}", said)


def _systems(text: str) -> list[tuple[str, str]]:
    """For each system that is ill: DCGM's word for it, and its incidents."""
    found: list[tuple[str, list[str]]] = []
    lines: list[str] = []
    for row in re.finditer(r"\|([^|\n]*)\|([^\n]*)\|", text):
        label, value = (" ".join(cell.split()) for cell in row.groups())
        if not label:
            lines.append(value)
            continue
        lines = []
        if value in _ILL and re.fullmatch(r"-> (?!GPU)\D+", label):  # an entity has a number
            found.append((value, lines))
    return [(word, " ".join(filter(None, lines))) for word, lines in found]


def _name_of(incident: str) -> str | None:
    """Name an incident's signal, or return None, which leaves the node suspect."""
    if asked := _ACTION.search(incident):
        action = action_named(asked[2], int(asked[1]))
        return action.in_dcgm if action else None
    xid = _XID.search(incident)
    if xid and Signal(f"xid-{xid[1]}", "").outcome({}) == HEALTHY:
        return "dcgm-harmless-xid"
    name = next((name for name, words in _KNOWN.items() if re.search(words, incident)), None)
    # A grave Xid gets None too, as only the kernel log knows whether it was repaired.
    return None if xid and name != "dcgm-gpu-lost" else name
