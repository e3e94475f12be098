"""How many of a log's faults would have hit a job, by how each rack's spares are chosen.

Every rack has one job on a slice of its healthy nodes, and the rest are its spares. A fault under
the job puts a spare in that node's place. A repaired node comes back as a spare.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from slurm_nvl.model.settings import LemonSettings, Shape
from slurm_nvl.model.spans import DAY
from slurm_nvl.policy.lemons import FAULT, Sign, score_nodes
from slurm_nvl.simulator.faults import FaultLog, Outage

Risk = Callable[[str, float], float]  # of a node at a moment


def lemon_risk(log: FaultLog, settings: LemonSettings) -> Risk:
    """Return the daemon's own score as a Risk. It looks at nothing later than the given moment."""
    signs: dict[str, list[Sign]] = defaultdict(list)
    for node, start, end in log.outages:
        signs[node].append(Sign(node, FAULT, start, until=end))

    def risk(node: str, now: float) -> float:
        past = [sign for sign in signs.get(node, ()) if sign.until <= now and sign.at < now]
        return sum(each.score for each in score_nodes(past, now, settings, fleet=1)) if past else 0

    return risk


def layout(log: FaultLog, fleet: int, shape: Shape, seed: int) -> list[list[str]]:
    """Deal the fleet into whole racks at random, making up names for nodes that never failed."""
    nodes = [*log.nodes, *(f"sound-{number}" for number in range(fleet - len(log.nodes)))]
    random.Random(f"layout {seed}").shuffle(nodes)
    return [nodes[at : at + shape.nodes] for at in range(0, fleet - shape.nodes + 1, shape.nodes)]


def faults_under_jobs(
    log: FaultLog,
    racks: Sequence[Sequence[str]],
    shape: Shape,
    period: tuple[float, float],
    risk: Risk,
    job_length: float = 0,
    count_relapses: bool = True,
) -> int:
    """Return how many of the faults in `period` hit a node on which a job was running.

    Spares are chosen anew between jobs; with a `job_length` of 0, at any moment. A relapse is a
    fault within a day of the node's last one.
    """
    count = 0
    for rack in racks:
        outages = sorted((each for each in log.outages if each.node in rack), key=lambda o: o.start)
        working, chosen_at = list[str](), -math.inf
        last_fault: dict[str, float] = {}
        for node, now, _ in outages:
            job_began = now - (now - log.start) % job_length if job_length else now
            if job_began > chosen_at or not job_length:
                working, chosen_at = [], job_began
                _fill(working, rack, outages, job_began, risk, shape)
            _fill(working, rack, outages, now, risk, shape)
            counts = count_relapses or now >= last_fault.get(node, -math.inf) + DAY
            last_fault[node] = now
            if node in working:
                count += counts and period[0] <= now < period[1]
                working.remove(node)
                _fill(working, rack, outages, math.nextafter(now, math.inf), risk, shape)
    return count


def _fill(
    working: list[str],
    rack: Sequence[str],
    outages: Sequence[Outage],
    now: float,
    risk: Risk,
    shape: Shape,
) -> None:
    """Give the job the least risky free nodes, and of equal ones the rack's first."""
    if len(working) < shape.slice:
        out = {node for node, start, end in outages if start < now < end}
        free = [node for node in rack if node not in out and node not in working]
        working += sorted(free, key=lambda node: risk(node, now))[: shape.slice - len(working)]
