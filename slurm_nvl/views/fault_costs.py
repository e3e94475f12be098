"""Which racks have a spare now, and what the failure of a node would cost each running job."""

from __future__ import annotations

import math
from collections import Counter
from enum import Enum
from typing import NamedTuple

from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import SHORT, Job, Snapshot
from slurm_nvl.model.spans import span
from slurm_nvl.policy.restart import restart_obstacle
from slurm_nvl.policy.spares.lending import is_borrower
from slurm_nvl.policy.swaps.lineup import lineup_of


class Cost(Enum):
    """The cheapest first. The values are printed as JSON and in the metrics."""

    SWAP = "swap"
    RESTART = "restart"
    SHORT_WAIT = "short-wait"
    OTHER_RACK = "other-rack"
    QUEUE = "queue"
    NO_RESTART = "no-restart"
    UNKNOWN = "unknown"


class FaultCost(NamedTuple):
    cost: Cost
    words: str  # what happens, to follow "If a node fails,"
    cause: str = ""  # why that is not a restart in place


class FaultCosts:
    """An estimate for one fault, by time limits. A job's own constraints are left out."""

    def __init__(self, snapshot: Snapshot, config: Config) -> None:
        self._snapshot, self._config = snapshot, config
        booked = snapshot.reservations
        fences = (*booked.fences.values(), *booked.moves.values())
        fenced = {node for fence in fences for node in fence.nodes}
        self._taken = fenced | booked.site_nodes(snapshot.now, snapshot.now)
        # By rack: the nodes that are free within minutes, each with its wait in seconds.
        self._spares = {
            rack.name: {node: wait for node in rack.nodes if (wait := self._wait(node)) <= SHORT}
            for rack in snapshot.racks
        }
        self._room = {  # the nodes that a job of another rack could have now
            rack: sum(not (wait or node in booked.spare_nodes) for node, wait in waits.items())
            for rack, waits in self._spares.items()
        }

    def has_a_spare(self, rack: str) -> bool:
        """Whether a node of the rack is idle or lent, or is held and free within minutes."""
        held = self._snapshot.reservations.spare_nodes
        return any(not wait or node in held for node, wait in self._spares[rack].items())

    def of(self, job: Job) -> FaultCost | None:
        """Return the cost of a fault in the job's worst rack, or None if it is in no rack."""
        rack_of = self._snapshot.rack_of
        shares = Counter(rack_of[node].name for node in job.nodes if node in rack_of)
        if not shares:
            return None
        if job.has_standbys:
            lineup = lineup_of(job, self._snapshot)
            used_up = {rack_of[n].name for n in lineup.working if not lineup.standby_for(n)}
            if not used_up:
                return FaultCost(Cost.SWAP, "a standby takes its place")
            cause = f"no standby is left in {', '.join(sorted(used_up))}"
            return self._elsewhere(job, shares, used_up, cause)
        if obstacle := restart_obstacle(job, self._config):
            return FaultCost(Cost.NO_RESTART, "it is not restarted", str(obstacle))
        if is_borrower(job, self._config):
            return FaultCost(Cost.QUEUE, "it queues again")
        if closed := shares.keys() & self._snapshot.reservations.closed.keys():
            return self._elsewhere(job, shares, closed, f"{', '.join(sorted(closed))} is closed")
        waits = {
            rack: min(
                (w for n, w in self._spares[rack].items() if n not in job.nodes), default=math.inf
            )
            for rack in shares
        }
        if bare := {rack for rack, wait in waits.items() if wait > SHORT}:
            if self._snapshot.hidden:  # a busy node there may be lent, or soon free
                return FaultCost(
                    Cost.UNKNOWN, "it restarts, but Slurm hides whether it has a spare"
                )
            cause = f"no spare is left in {', '.join(sorted(bare))}"
            return self._elsewhere(job, shares, bare, cause)
        if wait := max(waits.values()):
            said = f"it restarts in the same racks, once a short job has ended, within {span(wait)}"
            return FaultCost(Cost.SHORT_WAIT, said)
        return FaultCost(Cost.RESTART, "it restarts in the same racks")

    def _elsewhere(self, job: Job, shares: Counter[str], racks: set[str], cause: str) -> FaultCost:
        segment = job.marks.segment or max(shares[rack] for rack in racks)
        if any(room >= segment for rack, room in self._room.items() if rack not in racks):
            return FaultCost(Cost.OTHER_RACK, "it restarts with a segment in another rack", cause)
        return FaultCost(Cost.QUEUE, "it waits for room, first in line", cause)

    def _wait(self, name: str) -> float:
        """Return the seconds until a recovery could have the node."""
        snapshot = self._snapshot
        node, jobs = snapshot.nodes[name], snapshot.occupants.get(name, ())
        if not node.healthy or name in self._taken or (node.busy and not jobs):
            return math.inf
        dues = [job.due for job in jobs if not is_borrower(job, self._config)]
        return max(1, max(dues) - snapshot.now) if dues else 0
