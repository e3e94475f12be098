"""scripts/health-tables: writes the tables of docs/reference/health-rules.md from the rules."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from slurm_nvl.model.rules import PROBE_RULES, RECOVERY_ACTIONS
from slurm_nvl.model.xids import GROUPS

PAGE = Path(__file__).parents[2] / "docs/reference/health-rules.md"

_TABLE = re.compile(r"(<!-- scripts/health-tables writes: (\w+) -->\n)(?:\|.*\n)*")


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in (headings, *rows))
    return f"{head}{'|---' * len(headings)}|\n{''.join(body)}"


def tables() -> dict[str, str]:
    xids = (
        (
            group.numbers.replace(" ", ", "),
            f"`xid-N-{group.kind}`" if group.kind else "`xid-N`",
            group.outcome,
            group.action,
        )
        for group in GROUPS
    )
    actions = (
        (each.meaning, each.outcome, f"`{each.in_log}`, `{each.in_xml}`, `{each.in_dcgm}`")
        for each in RECOVERY_ACTIONS
    )
    others = ((f"`{rule.pattern}`", rule.outcome, rule.meaning) for rule in PROBE_RULES)
    return {
        "xids": _table(("Xid", "Signal", "Outcome", "NVIDIA's action"), xids),
        "actions": _table(("Recovery action", "Outcome", "Signals"), actions),
        "others": _table(("Signal", "Outcome", "Meaning"), others),
    }


def brought_up_to_date(page: str) -> str:
    return _TABLE.sub(lambda found: found[1] + tables()[found[2]], page)


if __name__ == "__main__":
    PAGE.write_text(brought_up_to_date(PAGE.read_text()))
