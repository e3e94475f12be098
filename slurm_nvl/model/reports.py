"""How a node tells the daemon its verdict: a bracketed phrase in its Comment, beside the site's.

    [nvl KIND: TEXT]

In a failed node's report, TEXT starts with the tag `rules.SHARED_TAG` if the whole rack may have
the fault.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_nvl.model.rules import FAILED, may_be_shared

CLEAN = "clean"  # with the number of healthy checks in a row, while we have the node drained
SLOW_PROBES = "its probes are slow"  # the text of a suspect whose check is still under way

_REPORT = re.compile(r" ?\[nvl (failed|suspect|clean): ([^\]]*)]")


class Fault(NamedTuple):
    """What is wrong with a node."""

    text: str
    shared: bool = False  # it blames the node only if no other in the rack has such a fault


def report_in(comment: str, kind: str = FAILED) -> str | None:
    found = comment and _REPORT.search(comment)
    return found[2] if found and found[1] == kind else None


def fault_in(comment: str) -> Fault | None:
    text = report_in(comment)
    return Fault(text, may_be_shared(text)) if text else None


def clean_checks(comment: str) -> int:
    count = report_in(comment, CLEAN) or ""
    return int(count) if re.fullmatch("[0-9]{1,9}", count) else 0


def without_report(comment: str) -> str:
    return _REPORT.sub("", comment)


def with_report(comment: str, fault: str, kind: str = FAILED) -> str:
    plain = re.sub(r"[^\w .,:-]", "", fault, flags=re.ASCII)[:100]
    return f"{without_report(comment)} [nvl {kind}: {plain}]".lstrip()
