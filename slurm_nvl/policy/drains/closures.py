"""Closing a rack whose fault is its own, such as a failed switch tray, and opening it again."""

from __future__ import annotations

from slurm_nvl.model.actions import CloseRack, OpenRack, Plan
from slurm_nvl.model.closure import Closure
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import Fault, fault_in
from slurm_nvl.model.settings import GuardrailSettings
from slurm_nvl.model.snapshot import Node, Snapshot


def reported_faults(nodes: list[Node]) -> dict[Node, Fault]:
    """Return the fault of each node that reports one and is still in service."""
    reporting = (node for node in nodes if node.comment and node.in_service)
    return {node: fault for node in reporting if (fault := fault_in(node.comment))}


class Closures:
    """Plans racks' closures. Call `blame` for each rack, then `breach` for the whole cluster."""

    def __init__(self, snapshot: Snapshot, settings: GuardrailSettings, plan: Plan) -> None:
        self._closed, self._settings, self._plan = snapshot.reservations.closed, settings, plan
        self._closing = 0

    def blame(self, rack: Rack, nodes: list[Node]) -> set[Node]:
        """Plan the rack's closing or opening, and return the nodes that its fault has failed.

        Those are not drained, and count against no cap on drains.
        """
        closure, faults = self._closed.get(rack.name), reported_faults(nodes)
        if not (closure or faults):
            return set()
        failed = len(faults) + sum(node.failed and "down" not in node.states for node in nodes)
        over_cap = bool(faults) and failed > self._settings.drains_per_rack
        shared = sum(fault.shared for fault in faults.values()) > 1
        if closure is None:
            if not (over_cap and failed > len(nodes) / 2 and self._settings.closed_racks):
                return set()
            closure = self._close(rack, failed, faults)
        if closure.by_daemon and not faults:
            self._plan.add(OpenRack(closure, code=ReasonCode.CHECKS_CLEAN))
        elif closure.by_daemon or over_cap or shared:
            self._plan.alerts[f"closed {rack.name}"] = (
                f"rack {rack.name} is closed ({closure.why}); jobs on its failed nodes are moved"
            )
        # Once few enough are left, they are drained as in any rack, and then the rack opens.
        return set(faults) if over_cap or shared else set()

    def breach(self) -> str | None:
        """Why the breaker must trip, if it must."""
        cap = self._settings.closed_racks
        closed = sum(closure.by_daemon for closure in self._closed.values())
        if self._closing and closed + self._closing > cap:
            return f"more racks have failed than the cap of {cap} closed allows"
        return None

    def _close(self, rack: Rack, failed: int, faults: dict[Node, Fault]) -> Closure:
        causes = "; ".join(sorted({fault.text for fault in faults.values()})[:3])
        why = f"{failed} of its nodes failed: {causes}"
        closure = Closure(rack.name, frozenset(rack.nodes), why, by_daemon=True)
        self._plan.add(CloseRack(closure, code=ReasonCode.RACK_FAILED))
        self._closing += 1
        return closure
