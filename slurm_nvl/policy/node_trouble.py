"""What a job whose work has died makes of its nodes, as Slurm shows them."""

from __future__ import annotations

from dataclasses import replace

from slurm_nvl.model.reports import SLOW_PROBES, asks_for_a_drain, report_in
from slurm_nvl.model.rules import RETIRING, SUSPECT
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Node


def in_trouble(node: Node, config: Config) -> bool:
    """Return whether the daemon has, or may soon have, cause to restart a job on this node."""
    return (
        node.failed
        or node.silent
        or node.retiring
        or asks_for_a_drain(node.comment)
        or report_in(node.comment, SUSPECT) == SLOW_PROBES
        or (not node.in_service and node.reason.startswith(config.health.fault_reasons))
    )


def is_blamed_only_for_a_death(node: Node) -> bool:
    """Return whether the daemon would leave a job on this node alone while that seems to work."""
    return node.silent or node.retiring or bool(report_in(node.comment, RETIRING))


def as_answering(node: Node) -> Node:
    """Return a node whose slurmd has just answered the job, without Slurm's flag that it does not.

    That flag outlasts a cut until the controller's next ping, which can be 100 s away.
    """
    return replace(node, states=node.states - {"not_responding"})
