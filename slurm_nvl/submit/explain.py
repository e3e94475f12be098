"""What the wrapper prints of its own: help, explanations, and ways out of a refusal."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence

from slurm_nvl.model.hints import HINTS
from slurm_nvl.submit.request import Part, Submission

_CAVEAT = "only its size was checked, not its CPUs, limits or other options: --test-only asks Slurm"


def help_for(tool: str) -> str:
    rows = [(hint.usage, hint.help) for hint in HINTS.values()]
    rows.append(("--nvl-explain[=json]", "show what would be submitted, and submit nothing"))
    return (
        f"Usage: nvl-{tool} [--nvl-OPTION...] {tool}'s own arguments\n\n"
        + "".join(f"  {usage:24} {text}\n" for usage, text in rows)
        + "\nThey also work on '#NVL' lines of a script, and as NVL_TP, NVL_FULL_RACK and so on.\n"
    )


def shown(words: Sequence[str]) -> str:
    return os.fsencode(shlex.join(words)).decode(errors="replace")


def explanation(tool: str, submission: Submission, form: str, warnings: Sequence[str] = ()) -> str:
    command, parts = [tool, *submission.words()], [_facts(part) for part in submission.parts]
    if form == "json":
        notices = [*submission.notices, *warnings]
        whole = {"notices": notices, "components": parts, "command": command}
        return json.dumps(parts[0] | whole | {"caveat": _CAVEAT})
    lines = [
        f"nodes:   {part['nodes'] or 'unknown'}\n"
        f"segment: {part['segment'] or 'none'} ({part['reason']})"
        + f"\nholds:   {part['allocated_nodes']} nodes"
        * (part["allocated_nodes"] != part["nodes"])
        for part in parts
    ]
    return "\n".join([*lines, f"caveat:  {_CAVEAT}", f"command: {shown(command)}"])


def _facts(part: Part) -> dict[str, object]:
    sizes, segment, reason, *_ = part.decision
    nodes = sizes[0] if sizes else None
    allocated = (part.standbys and part.standbys.allocated) or nodes
    return {"nodes": nodes, "segment": segment, "reason": reason, "allocated_nodes": allocated}
