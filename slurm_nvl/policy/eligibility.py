"""The one rule for whether a job may use a node.

It says nothing of who else wants the node. Other jobs, fences and spares are each planner's affair.
"""

from __future__ import annotations

from collections.abc import Collection

from slurm_nvl.model.reports import report_in
from slurm_nvl.model.snapshot import Job, Snapshot


class Eligibility:
    """For one job. Each of the three questions includes the one before it."""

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
        held, now = snapshot.reservations, snapshot.now
        self.reserved = held.site_nodes(now, now + needed_for, but=held.home_of(job))

    def permits(self, name: str) -> bool:
        """Do the job's request and the site's reservations allow it, whatever the node's health?"""
        node = self._nodes.get(name)
        return node is not None and name not in self.reserved and self._job.suits(node)

    def may_hold(self, name: str) -> bool:
        """Is the node worth reserving for the job? One that is silent may yet answer."""
        if name in self._failed or not self.permits(name):
            return False
        node = self._nodes[name]
        # A guardrail can keep a node in service that has reported a fault. It gets no new job.
        return node.in_service and not (node.comment and self._reported(name))

    def may_use(self, name: str) -> bool:
        """Could the job start there, once the node is free?"""
        return self.may_hold(name) and self._nodes[name].healthy

    def _reported(self, name: str) -> bool:
        return name not in self._own and bool(report_in(self._nodes[name].comment))
