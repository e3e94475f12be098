"""Nodes that need a repair which can wait for their jobs.

Such a node is drained at once, with a reason that marks it as retiring. When no job works there
any more, it gets the reason of a failed node, and from then on it is one.
"""

from __future__ import annotations

from slurm_nvl.model.actions import Drain, Plan
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import report_in
from slurm_nvl.model.rules import RETIRING
from slurm_nvl.model.snapshot import REASON_PREFIX, RETIRING_PREFIX, Node, Snapshot


def reported_retirements(nodes: list[Node]) -> dict[Node, str]:
    """The nodes in service that ask to retire, and why."""
    reporting = (node for node in nodes if node.comment and node.in_service)
    return {node: cause for node in reporting if (cause := report_in(node.comment, RETIRING))}


def begin(causes: dict[Node, str], snapshot: Snapshot, plan: Plan) -> set[str]:
    """Plan the drains that mark nodes as retiring, and return those that count as failed already.

    An idle node is marked as retiring too, since Slurm may start a job there before the drain.
    """
    for node, cause in causes.items():
        plan.add(Drain(node, RETIRING_PREFIX + cause, code=ReasonCode.NODE_RETIRING))
    return {node.name for node in causes if not at_work(node, snapshot)}


def is_over(node: Node, snapshot: Snapshot) -> bool:
    return node.retiring and not at_work(node, snapshot)


def finish(node: Node) -> Drain:
    cause = report_in(node.comment) or node.reason.removeprefix(RETIRING_PREFIX)
    return Drain(node, REASON_PREFIX + cause, code=ReasonCode.NODE_RETIRED)


def at_work(node: Node, snapshot: Snapshot) -> bool:
    """Whether it may have a job that has not died. Nodes and jobs are not read at one moment."""
    if jobs := snapshot.occupants.get(node.name):
        return not all(job.exited for job in jobs)
    return node.busy
