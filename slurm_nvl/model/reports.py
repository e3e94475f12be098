"""The kinds and texts of a NodeReport (protocol.py), and reading one in a node's Comment.

In a failed node's report, the text starts with the tag `rules.SHARED_TAG` if the whole rack may
have the fault. A retiring node's report is a suspect's whose text starts with "retiring: ", so that
earlier releases take it for one, and replace or remove it as they would any other.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from slurm_nvl.model.protocol import NODE_REPORT, NodeReport
from slurm_nvl.model.rules import FAILED, IMEX_NEEDS_RECOVERY, RETIRING, SUSPECT, may_be_shared
from slurm_nvl.model.snapshot import REASON_PREFIX, Node

CLEAN = "clean"  # with the number of healthy checks in a row, while we have the node drained
SLOW_PROBES = "its probes are slow"  # the text of a suspect whose check is still under way
ONLY_CUT_OFF = "it was only cut off"  # in place of that number, from a node that ran all along

# The causes for which we drain a node that does not answer. They are stored in its reason.
MISSES_THE_ROLL_CALL, LOST_BY_SLURM, SILENT_SINCE_FAILURE = _SILENCES = (
    "not responding to the roll call",
    "lost by Slurm, not responding",
    "not responding since its job failed",
)

_RETIRING_TAG = "retiring: "
_REPORT = re.compile(NODE_REPORT)


class Fault(NamedTuple):
    """What is wrong with a node."""

    text: str
    shared: bool = False  # it blames the node only if no other in the rack has such a fault


def report_in(comment: str, kind: str = FAILED) -> str | None:
    found = comment and _REPORT.search(comment)
    if not found:
        return None
    report = NodeReport(*found.groups())
    if report.kind == SUSPECT and report.text.startswith(_RETIRING_TAG):
        report = NodeReport(RETIRING, report.text.removeprefix(_RETIRING_TAG))
    return report.text if report.kind == kind else None


def is_on_record(node: Node) -> bool:
    """Return whether Slurm shows our drain of the node, or any report on it."""
    return node.drained_by_us or bool(node.comment and _REPORT.search(node.comment))


def drain_asked_for(comment: str) -> str:
    """Return the cause for which the node reports that it has failed or is to retire, or ""."""
    return report_in(comment) or report_in(comment, RETIRING) or ""


def asks_for_a_drain(comment: str) -> bool:
    return bool(drain_asked_for(comment))


def is_suspect(comment: str) -> bool:
    """Whether the node is suspect on its own account, and not for its rack's IMEX domain."""
    return report_in(comment, SUSPECT) not in (None, "", IMEX_NEEDS_RECOVERY)


def accusation(job: str, at: int) -> str:
    """Return the report's text for a node that a job has named and no probe has faulted."""
    return f"named by job {job} at {at}"


def accused_at(comment: str) -> int:
    """Return the time in the node's report if that is an `accusation`, and else 0."""
    found = re.fullmatch(r"named by job \w+ at ([0-9]{1,12})", report_in(comment, SUSPECT) or "")
    return int(found[1]) if found else 0


def found_suspect(comment: str) -> bool:
    """Whether its own checks find the node suspect. No user's word may affect others' jobs."""
    return is_suspect(comment) and not accused_at(comment)


def fault_in(comment: str) -> Fault | None:
    text = report_in(comment)
    return Fault(text, may_be_shared(text)) if text else None


def clean_checks(comment: str) -> int:
    count = report_in(comment, CLEAN) or ""
    return int(count) if re.fullmatch("[0-9]{1,9}", count) else 0


def out_for_silence(node: Node) -> bool:
    """Whether we have drained it because it did not answer."""
    return node.drained_by_us and node.reason.removeprefix(REASON_PREFIX) in _SILENCES


def was_only_cut_off(node: Node) -> bool:
    """Whether it is out for its silence, and has since reported that it never stopped running."""
    return report_in(node.comment, CLEAN) == ONLY_CUT_OFF and out_for_silence(node)


def without_report(comment: str) -> str:
    return _REPORT.sub("", comment)


def with_report(comment: str, fault: str, kind: str = FAILED) -> str:
    if kind == RETIRING:
        fault, kind = _RETIRING_TAG + fault, SUSPECT
    plain = re.sub(r"[^\w .,:-]", "", fault, flags=re.ASCII)[:100]
    return f"{without_report(comment)} {NodeReport(kind, plain)}".lstrip()


def with_report_of(source: str, comment: str) -> str:
    """Return `comment`, with the report that is in `source` in place of its own."""
    report = "".join(found[0].strip() for found in _REPORT.finditer(source))
    return f"{without_report(comment)} {report}".strip()
