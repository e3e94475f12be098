"""How a node tells the daemon its verdict: a bracketed phrase in its Comment, beside the site's."""

from __future__ import annotations

import re

from slurm_nvl.model.rules import FAILED

CLEAN = "clean"  # with the number of healthy checks in a row, while we have the node drained

_REPORT = re.compile(r" ?\[nvl (failed|suspect|clean): ([^\]]*)]")


def report_in(comment: str, kind: str = FAILED) -> str | None:
    found = comment and _REPORT.search(comment)
    return found[2] if found and found[1] == kind else None


def clean_checks(comment: str) -> int:
    count = report_in(comment, CLEAN) or ""
    return int(count) if re.fullmatch("[0-9]{1,9}", count) else 0


def without_report(comment: str) -> str:
    return _REPORT.sub("", comment)


def with_report(comment: str, fault: str, kind: str = FAILED) -> str:
    plain = re.sub(r"[^\w .,:-]", "", fault, flags=re.ASCII)[:100]
    return f"{without_report(comment)} [nvl {kind}: {plain}]".lstrip()
