"""How a node tells the daemon of a fault: a bracketed phrase in its Comment, beside the site's."""

from __future__ import annotations

import re

_REPORT = re.compile(r" ?\[nvl failed: ([^\]]*)]")


def report_in(comment: str) -> str | None:
    found = _REPORT.search(comment)
    return found[1] if found else None


def without_report(comment: str) -> str:
    return _REPORT.sub("", comment)


def with_report(comment: str, fault: str) -> str:
    plain = re.sub(r"[^\w .,:-]", "", fault, flags=re.ASCII)[:100]
    return f"{without_report(comment)} [nvl failed: {plain}]".lstrip()
