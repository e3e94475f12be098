"""Which faults may be acted on.

If draining all new faults would exceed a cap, none of them is drained. That keeps the caps true for
nodes that drain themselves: each reports its fault before it reads the cluster, so of several that
do so at once, the last sees all the others.

Retiring nodes get what the failed ones leave of each cap. They never keep a failed node in service
while their jobs run, and never trip the breaker.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.reports import Fault, accused_at, report_in
from slurm_nvl.model.rules import IMEX_NEEDS_RECOVERY, SUSPECT, may_be_shared
from slurm_nvl.model.settings import GuardrailSettings
from slurm_nvl.model.snapshot import Node


@dataclass
class Guardrails:
    """The caps on drains. Call `admit` and `admit_retiring` for each rack, and then the rest."""

    settings: GuardrailSettings
    history: History
    now: float
    incidents: dict[str, str] = field(default_factory=dict)  # the alert of each rack incident
    settling: bool = False
    _nodes: int = 0
    _out: int = 0
    _new: int = 0
    _retiring: int = 0

    def admit(self, rack: str, nodes: list[Node], new: dict[Node, Fault]) -> set[Node]:
        """Return the nodes of a rack that may be drained for their `new` faults."""
        # A node that is down is out whatever we do, so a network's blip uses up no cap.
        out = sum(node.failed and "down" not in node.states for node in nodes)
        cap = self.settings.drains_per_rack
        self._nodes += len(nodes)
        self._out += out
        # One rack alone must not trip the breaker.
        self._new += min(sum("down" not in node.states for node in new), max(cap - out, 0))
        causes = {node: fault.text for node, fault in new.items()}
        if new and out + len(new) > cap:
            self._rack_incident(
                rack, causes, f"with {out} drained already, that is over the cap of {cap}"
            )
            return set()
        shared = {node: fault.text for node, fault in new.items() if fault.shared}
        reporting = (node for node in nodes if node.comment and not accused_at(node.comment))
        suspects = {n: cause for n in reporting if (cause := report_in(n.comment, SUSPECT))}
        if len(shared) > 1:
            self._rack_incident(rack, shared, "a fault of the fabric is the rack's")
            return new.keys() - shared.keys()
        if imex := {n: cause for n, cause in suspects.items() if cause == IMEX_NEEDS_RECOVERY}:
            self._rack_incident(rack, imex, "the IMEX domain is the rack's")
        elif len(suspects) > cap:
            self._rack_incident(rack, suspects, "so many suspects point at the rack")
        return new.keys() - self._unsettled(shared)

    def _unsettled(self, shared: Iterable[Node]) -> set[Node]:
        """Return those whose fault is still left to settle, to see whether rack-mates follow."""
        since = self.history.complaining
        young = {n for n in shared if self.now - since.get(n.name, 0) < self.settings.settle}
        self.settling = self.settling or bool(young)
        return young

    def admit_retiring(
        self, rack: str, nodes: list[Node], new: dict[Node, str], failing: int
    ) -> dict[Node, str]:
        """Return all `new` retiring nodes, or none if over the cap with `failing` other drains."""
        drained = [node for node in nodes if node.drained_by_us and "down" not in node.states]
        self._retiring += sum(node.retiring for node in drained)
        out, cap = len(drained) + failing, self.settings.drains_per_rack
        shared = {node: cause for node, cause in new.items() if may_be_shared(cause)}
        if len(shared) > 1:
            self._rack_incident(rack, shared, "a fault that they share is not their own")
        held_back = shared.keys() if len(shared) > 1 else self._unsettled(shared)
        new = {node: cause for node, cause in new.items() if node not in held_back}
        if not new or out + len(new) <= cap:
            return new
        if rack not in self.incidents:
            why = (
                f"they ask to retire, and with {out} drained already, that is over the cap of {cap}"
            )
            self._rack_incident(rack, new, why)
        return {}

    def breach(self) -> str | None:
        """Why the breaker must trip, if it must."""
        cap = self._cap_exceeded(self._out, self._new) if self._new else None
        return cap and f"more nodes have failed than {cap} allows"

    def cap_against_retiring(self, count: int) -> str | None:
        """Name the cluster's cap that `count` more retiring nodes would exceed, if any."""
        return self._cap_exceeded(self._out + self._retiring, self._new + count)

    def _cap_exceeded(self, out: int, new: int) -> str | None:
        settings = self.settings
        cap = max(int(self._nodes * settings.percent_drained / 100), 2 * settings.drains_per_rack)
        recent = self.history.drains_within_the_hour(self.now)
        if out + new > cap:
            return f"the cap of {cap} drained in the cluster"
        if recent + new > settings.drains_per_hour:
            return f"the cap of {settings.drains_per_hour} an hour"
        return None

    def _rack_incident(self, rack: str, causes: dict[Node, str], why: str) -> None:
        listed = "; ".join(sorted(set(causes.values()))[:3])
        names = brief(node.name for node in causes)
        self.incidents[rack] = f"incident in rack {rack}: not draining {names} ({listed}): {why}"
