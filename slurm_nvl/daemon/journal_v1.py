"""Version 1 of the journal had only a sentence for each step. This finds the later columns in it.

The patterns are of the sentences that version 1 wrote, so they stay as they are when ours change.
"""

from __future__ import annotations

import re

_JOB = r"job (?P<job>[0-9_]+)"
_FOR = r"job (?P<serves>[0-9_]+)"
_FAILED = r"(?P<node>\S+) failed"
_ONE_NODE = r"\w+ (?P<node>\S+)"
_PATTERNS = {
    **dict.fromkeys(("Drain", "SetDown", "Resume", "NodeOut", "NodeBack"), _ONE_NODE),
    "ClearReport": r"clear the fault report of (?P<node>\S+),",
    "Repair": r"run the repair command for (?P<node>\S+)",
    "SetSpares": r"hold (?P<node>\S+) as spares",
    "SetFence": rf"fence (?P<node>\S+) for {_JOB}",
    "DropFence": rf"remove the fence of {_JOB}: (?:{_FOR}|{_FAILED} or)?",
    "Requeue": rf"requeue {_JOB}: (?:{_FAILED}$|.*?{_FOR})?",
    "Tell": rf"tell the owner of {_JOB}: (?:{_FAILED})?",
    "Assign": rf"\w+ {_JOB}(?:: .*?{_FOR})?",
    "Release": rf"release {_JOB}",
    "Warn": rf"send \w+ to {_JOB}",
}
_COMPILED = {kind: re.compile(pattern) for kind, pattern in _PATTERNS.items()}


def columns_in(kind: str, what: str) -> dict[str, str]:
    """Return the job, node and serves columns. Each is empty if the sentence names none."""
    found = _COMPILED[kind].match(what) if kind in _COMPILED else None
    return {"job": "", "node": "", "serves": ""} | (found.groupdict("") if found else {})
