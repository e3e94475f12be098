"""The one rule for whether a job may use a node.

It says nothing of who else wants the node. Other jobs, fences and spares are each planner's affair.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from slurm_nvl.model.reports import asks_for_a_drain
from slurm_nvl.model.snapshot import Job, Node, Snapshot


class Eligibility:
    """Three filters of nodes for one job. Each is stricter than the last, and keeps order."""

    def __init__(
        self,
        job: Job,
        snapshot: Snapshot,
        needed_for: float,
        failed: Collection[str] = (),
        own: Collection[str] = (),
    ) -> None:
        """`needed_for` is in seconds from now. `own` are the nodes of the job's last run."""
        self._job, self._nodes, self._failed, self._own = job, snapshot.nodes, failed, own
        self._silent, self._untested = snapshot.silences, snapshot.untested
        reserved, now = snapshot.reservations, snapshot.now
        self.reserved = reserved.site_nodes(now, now + needed_for, but=reserved.home_of(job))

    def permitted(self, names: Iterable[str]) -> list[str]:
        """Return the nodes that the job's request and the site's reservations allow."""
        return [node.name for node in self._permitted(names)]

    def worth_holding(self, names: Iterable[str]) -> list[str]:
        """Return the nodes that are worth reserving for the job. A silent one may yet answer."""
        return [node.name for node in self._not_at_fault(names) if node.in_service]

    def usable(self, names: Iterable[str]) -> list[str]:
        """Return the nodes on which the job could start, once they are free."""
        healthy = (node.name for node in self._not_at_fault(names) if node.healthy)
        return [name for name in healthy if name not in self._silent or name in self._own]

    def _permitted(self, names: Iterable[str]) -> list[Node]:
        suits, reserved = self._job.suits, self.reserved
        nodes = map(self._nodes.get, names)
        return [node for node in nodes if node and node.name not in reserved and suits(node)]

    def _not_at_fault(self, names: Iterable[str]) -> list[Node]:
        """Return the permitted nodes that have no fault, even one a guardrail leaves in service."""
        return [
            node
            for node in self._permitted(names)
            if node.name not in self._failed and node.name not in self._untested
            if not (node.comment and asks_for_a_drain(node.comment)) or node.name in self._own
        ]
