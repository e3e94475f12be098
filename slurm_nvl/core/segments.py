"""The rule that picks a job's segment size. submit/lua/rule.lua is its twin for plain sbatch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from slurm_nvl.core.errors import Refused
from slurm_nvl.core.settings import Shape, SubmitSettings


@dataclass(frozen=True)
class Parallelism:
    """Group sizes in GPUs: tensor, context, expert, and tensor within an expert."""

    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int | None = None

    def unit(self, gpus_per_node: int) -> int:
        """The fewest nodes that hold a whole number of every group."""
        expert = (self.etp or self.tp) * self.ep
        return math.lcm(self.tp * self.cp, expert, gpus_per_node) // gpus_per_node


@dataclass(frozen=True)
class Request:
    sizes: tuple[int, ...]  # the node counts that the job accepts, rising
    segment: int | None = None  # the user's own
    parallelism: Parallelism | None = None
    full_rack: bool = False
    gpus_per_node: int | None = None  # when the job uses fewer than a node has


@dataclass(frozen=True)
class Decision:
    sizes: tuple[int, ...]
    segment: int | None
    reason: str
    notices: tuple[str, ...] = ()
    full_rack: bool = False


def decide(request: Request, shape: Shape, settings: SubmitSettings) -> Decision:
    """The segment for a request. Raises Refused, with ways out, where none is safe."""
    return _Rule(request, shape, settings).decide()


class _Rule:
    def __init__(self, request: Request, shape: Shape, settings: SubmitSettings) -> None:
        self.request, self.shape, self.settings = request, shape, settings
        self.nodes = request.sizes[0]
        self.full_rack = request.full_rack or (request.segment or 0) > shape.slice
        self.limit = shape.nodes if self.full_rack else shape.slice
        gpus = request.gpus_per_node or shape.gpus_per_node
        self.declared = request.parallelism.unit(gpus) if request.parallelism else None

    def decide(self) -> Decision:
        request = self.request
        if self.full_rack and not self.settings.allow_full_rack:
            raise Refused(
                "this site keeps spares in every rack: "
                f"ask for segments of at most {self.shape.slice} nodes, without --nvl-full-rack"
            )
        if request.sizes == (1,) and not request.segment:
            return Decision(request.sizes, None, "one node needs no segment")
        if self.declared and self.declared > self.limit:
            fits = self.declared <= self.shape.nodes and self.settings.allow_full_rack
            raise Refused(
                f"its groups need {self.declared} nodes together, and a rack offers {self.limit}: "
                f"use smaller groups, {'add --nvl-full-rack, ' * fits}"
                "or add --nvl-off to submit it untouched"
            )
        decision = self._own(request.segment) if request.segment else self._chosen()
        return replace(decision, full_rack=(decision.segment or 0) > self.shape.slice)

    def _unit(self, nodes: int) -> int:
        if self.declared or self.full_rack:
            return self.declared or 1
        return min(nodes & -nodes, 1 << (self.limit.bit_length() - 1))

    def _valid(self, nodes: int) -> list[int]:
        unit = self._unit(nodes)
        return [size for size in range(unit, self.limit + 1, unit) if nodes % size == 0]

    def _wants_one_rack(self, nodes: int) -> bool:
        return not self.declared and self.limit < nodes <= self.shape.nodes

    def _nearest(self) -> str:
        """The good node counts on either side of the one asked for."""

        def good(nodes: int) -> bool:
            return max(self._valid(nodes), default=1) > 1 and not self._wants_one_rack(nodes)

        reach = range(1, self.limit + 2)
        below = [self.nodes - step for step in reach if step < self.nodes]
        above = [self.nodes + step for step in reach]
        found = [next(filter(good, side), None) for side in (below, above)]
        return " or ".join(f"-N{nodes}" for nodes in found if nodes) or "-N1"

    def _own(self, segment: int) -> Decision:
        if segment > self.shape.nodes:
            raise Refused(
                f"--segment={segment} is larger than a rack of {self.shape.nodes} nodes: "
                f"use --segment={self.shape.slice} or less, or leave it out"
            )
        if self.declared and segment % self.declared:
            raise Refused(
                f"--segment={segment} would cut its groups of {self.declared} nodes: "
                f"leave it out, or use a multiple of {self.declared}"
            )
        notices: tuple[str, ...] = ()
        if segment > self.shape.slice and not self.request.full_rack:
            notices = (f"--segment={segment} takes a rack's spares, as --nvl-full-rack does",)
        return Decision(self.request.sizes, segment, "the job names its own segment", notices)

    def _chosen(self) -> Decision:
        nodes, sizes = self.nodes, self.request.sizes
        if not self.declared and len(sizes) > 1 and sizes[-1] <= self.shape.slice:
            return Decision(sizes, None, "every size in the range fits one rack")
        if self._wants_one_rack(nodes):
            full = ", add --nvl-full-rack to nvl-sbatch" * self.settings.allow_full_rack
            raise Refused(
                f"{nodes} nodes in one rack leave it too few spares: use -N{self.limit}{full}, "
                "or name a --segment to split the job"
            )
        valid = self._valid(nodes)
        if not valid:
            raise Refused(
                f"groups of {self.declared} nodes do not tile {nodes} nodes: use {self._nearest()}"
            )
        # Without a segment, Slurm packs a job into the fewest racks, counting their spares.
        crowded = nodes > self.shape.slice * math.ceil(nodes / self.shape.nodes)
        if valid == [1] and not (crowded and self.declared):
            notice = f"{nodes} nodes cannot be cut into equal segments, so groups may straddle "
            notice += f"racks: consider {self._nearest()}"
            notice += ". It cannot start beside the spares without --segment=1" * crowded
            return Decision(sizes, None, "only segments of one node would fit", (notice,))
        smallest = self.declared and self.settings.declared_segment == "smallest"
        segment = valid[0] if smallest else valid[-1]
        kept = tuple(size for size in sizes if not size % segment and segment in self._valid(size))
        notices = [f"only sizes that suit segments of {segment} nodes are kept from the range"]
        return Decision(
            kept,
            segment,
            f"the {'smallest' if smallest else 'largest'} multiple of {self._unit(nodes)} "
            f"that divides {nodes} and is at most {self.limit}",
            tuple(notices * (kept != sizes)),
        )
