"""What a drill has done to a lab's nodes and network, and when."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from harness.cluster import Cluster

CUT_CONTROLLER, CUT_RACK = "cut-controller", "cut-rack"
NODE_CUTS = ("cut", "cut-in", "cut-out")  # after which nobody can talk with the node
CUTS = (*NODE_CUTS, CUT_CONTROLLER, CUT_RACK)


@dataclass
class Outage:
    nodes: set[str]
    start: float
    end: float = math.inf
    kind: str = ""
    in_place: float = 0  # when the commands that cause it had returned
    harmless: bool = False  # it was repaired before any job or anyone else met it

    def meets(self, nodes: set[str], start: float, end: float) -> bool:
        return bool(self.nodes & nodes) and self.start < end and self.end > start


def plan_cut(lab: Cluster, kind: str, node: str) -> Outage:
    """Return a cut that begins now, of this node or of its rack."""
    rack = next(rack for rack in lab.lab.spec.inventory.racks if node in rack.nodes)
    return Outage(set(rack.nodes) if kind == CUT_RACK else {node}, time.time(), kind=kind)


def make_cut(lab: Cluster, cut: Outage, seconds: float) -> None:
    """Make the cut, wait so long, and end it."""
    node = min(cut.nodes)
    if cut.kind == CUT_RACK:
        place = next(rack.name for rack in lab.lab.spec.inventory.racks if node in rack.nodes)
        lab.lab.fail(place, "cut")
    else:
        lab.lab.fail(place := node, cut.kind)
    cut.in_place = time.time()
    time.sleep(seconds)
    lab.lab.reconnect(place)
    cut.end = time.time()
