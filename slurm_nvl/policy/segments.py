"""The rule that picks a job's segment size. submit/lua/rule.lua does the same for plain sbatch.

A segment is a set of a job's nodes that Slurm keeps in one rack. The wrapper imports this at every
submission, so it uses named tuples: importing dataclasses takes as long as starting Python.
"""

import math
from typing import NamedTuple

from slurm_nvl.model.errors import Refused

_SMALL = 4  # nodes. A job that declares nothing is told if its segments are smaller than this


class Limits(NamedTuple):
    """What the rule knows of a partition."""

    rack: int = 18  # nodes in a rack
    slice: int = 16  # those of them that are not spares
    gpus_per_node: int = 4
    mode: str = "enforce"
    allow_full_rack: bool = True
    smallest: bool = False  # the smallest valid segment for declared jobs, not the largest
    run_one_rack: bool = True  # a job of more than a slice, up to a rack, takes the spares
    max_standby: int = 2  # in a segment


class Request(NamedTuple):
    sizes: tuple[int, ...]  # the node counts that the job accepts, rising; none if it does not say
    segment: int | None = None  # the user's own
    group: int | None = None  # see group_size
    full_rack: bool = False
    off: bool = False
    gpus_per_node: int | None = None  # when the job uses fewer than a node has
    names_nodes: bool = False
    tasks: int = 0


class Decision(NamedTuple):
    sizes: tuple[int, ...]
    segment: int | None
    reason: str
    notice: str | None = None
    full_rack: bool = False


def group_size(tp: int = 0, cp: int = 0, ep: int = 0, etp: int = 0) -> int | None:
    """Return the fewest GPUs that fit a whole number of every group. 0 is "not declared"."""
    if not (tp or cp or ep or etp):
        return None
    return math.lcm((tp or 1) * (cp or 1), (etp or tp or 1) * (ep or 1))


def default_unit(nodes: int, limit: int) -> int:
    """The largest power of two that divides a job's size and fits the limit."""
    return min(nodes & -nodes, 1 << (limit.bit_length() - 1))


def decide(request: Request, limits: Limits) -> Decision:
    """Choose the segment for a request. Raise Refused, with ways out, where none is safe."""
    untouched = Decision(request.sizes, request.segment, f"this partition's mode is {limits.mode}")
    if limits.mode == "off":
        shaped = request.group or request.full_rack
        notice = "slurm-nvl is off in this partition, so the hints choose no segment"
        return untouched._replace(notice=notice if shaped else None)
    try:
        decision = _Rule(request, limits).decide()
    except Refused as refusal:
        if limits.mode == "enforce":
            raise
        return untouched._replace(notice=f"advice: this job would be refused, as {refusal}")
    if limits.mode == "advise" and decision.segment != request.segment:
        return untouched._replace(notice=f"advice: this job would get --segment={decision.segment}")
    return decision._replace(full_rack=(decision.segment or 0) > limits.slice)


class _Rule:
    def __init__(self, request: Request, limits: Limits) -> None:
        self.request, self.limits = request, limits
        self.full_rack = (request.full_rack and not request.off) or (
            (request.segment or 0) > limits.slice
        )
        self.limit = limits.rack if self.full_rack else limits.slice
        gpus = request.gpus_per_node or limits.gpus_per_node
        declared = request.group and not request.off
        # The fewest nodes that fit the declared groups whole. A segment must be a multiple of it.
        self.declared = math.lcm(request.group or 1, gpus) // gpus if declared else None

    def decide(self) -> Decision:
        request, limits = self.request, self.limits
        if self.full_rack and not limits.allow_full_rack:
            raise Refused(
                "this site keeps spares in every rack: "
                f"ask for segments of at most {limits.slice} nodes, without --nvl-full-rack",
                [["--nvl-full-rack=0"], *self._segment_options("--nvl-full-rack=0")],
            )
        if request.sizes == (1,) and not request.segment:
            return self._alone("one node needs no segment")
        if self.declared and self.declared > self.limit:
            fits = self.declared <= limits.rack and limits.allow_full_rack
            or_full_rack = "add --nvl-full-rack, " if fits else ""
            raise Refused(
                f"its groups need {self.declared} nodes together, and a rack offers {self.limit}: "
                f"use smaller groups, {or_full_rack}or add --nvl-off to submit it untouched",
                [["--nvl-full-rack"], ["--nvl-off"]],
            )
        if request.segment:
            return self._own(request.segment)
        if request.off:
            return self._alone("--nvl-off was given")
        if request.sizes:
            return self._chosen(request.sizes[0])
        if self.declared or self.full_rack:
            raise Refused("the hints need the job's node count: add --nodes", [["--nvl-off"]])
        notice = (
            "without a node count it gets no segments, so groups may straddle racks: add --nodes"
        )
        return self._alone("it gives no node count", notice if request.tasks > limits.slice else "")

    def _alone(self, reason: str, notice: str = "") -> Decision:
        """The decision to leave the job as it is, with no segment."""
        return Decision(self.request.sizes, None, reason, notice or None)

    def _unit(self, nodes: int) -> int:
        return self.declared or (1 if self.full_rack else default_unit(nodes, self.limit))

    def _valid(self, nodes: int) -> list[int]:
        unit = self._unit(nodes)
        return [size for size in range(unit, self.limit + 1, unit) if nodes % size == 0]

    def _wants_one_rack(self, nodes: int) -> bool:
        return not self.declared and self.limit < nodes <= self.limits.rack

    def _too_small(self, nodes: int, segment: int) -> bool:
        return not self.declared and nodes > self.limits.rack and segment < min(_SMALL, self.limit)

    def _could_take_whole_racks(self, nodes: int, segment: int) -> bool:
        """Whether the job's size is that of several racks, and not of whole slices too."""
        rack = self.limits.rack
        fits = nodes > rack and not nodes % rack and not rack % (self.declared or 1)
        return fits and segment < self.limit and self.limits.allow_full_rack and not self.full_rack

    def _nearest(self, nodes: int, least: int = 2) -> list[str]:
        """Return -N options for the nearest sizes whose segments have `least` nodes or more."""

        def good(other: int) -> bool:
            segment = max(self._valid(other), default=1) if other > 1 else 1
            return segment >= least and not self._too_small(other, segment)

        reach = range(1, self.limit + 2)
        sides = [[nodes + way * step for step in reach] for way in (-1, 1)]
        found = [[n for n in side if good(n) and not self._wants_one_rack(n)][:1] for side in sides]
        return [f"-N{other}" for side in found for other in side] or ["-N1"]

    def _segment_options(self, *others: str) -> list[list[str]]:
        """A fix to suggest: `others` and the largest --segment that suits the job, if any does."""
        nodes, unit = self.request.sizes[:1], self.declared or 1
        sizes = [
            size
            for size in range(unit, self.limits.slice + 1, unit)
            if nodes and not nodes[0] % size
        ]
        return [[*others, f"--segment={size}"] for size in sizes[-1:]]

    def _own(self, segment: int) -> Decision:
        if segment > self.limits.rack:
            raise Refused(
                f"--segment={segment} is larger than a rack of {self.limits.rack} nodes: "
                f"use --segment={self.limits.slice} or less, or leave it out",
                self._segment_options(),
            )
        if self.declared and segment % self.declared:
            raise Refused(
                f"--segment={segment} would cut its groups of {self.declared} nodes: "
                f"leave it out, or use a multiple of {self.declared}",
                [*self._segment_options(), ["--nvl-off"]],
            )
        # Slurm 26.05 ignores a segment that is larger than the job.
        sizes = self.request.sizes
        if sizes and all(size > segment and size % segment for size in sizes):
            below = sizes[0] - sizes[0] % segment
            others = [f"-N{below}", f"-N{below + segment}"]
            raise Refused(
                f"Slurm needs --segment={segment} to divide the node count, which is {sizes[0]}: "
                f"use {' or '.join(others)}, or leave --segment out",
                [*([other] for other in others), *self._segment_options()],
            )
        unasked = segment > self.limits.slice and not self.request.full_rack
        notice = f"--segment={segment} takes a rack's spares, as --nvl-full-rack does"
        reason = "the job names its own segment"
        return Decision(self.request.sizes, segment, reason, notice if unasked else None)

    def _chosen(self, nodes: int) -> Decision:
        sizes, limits = self.request.sizes, self.limits
        shaped = self.declared or self.full_rack
        if not shaped and sizes[-1] <= limits.slice and (sizes[1:] or self.request.names_nodes):
            return self._alone("Slurm keeps a job of this size in one rack")
        if self._wants_one_rack(nodes):
            return self._one_rack(nodes)
        if self.request.names_nodes and not shaped:
            notice = "a job that names its nodes gets no segments, so groups may straddle racks"
            return self._alone("the job names its nodes", notice)
        valid, nearest = self._valid(nodes), self._nearest
        if not valid:
            raise Refused(
                f"groups of {self.declared} nodes do not tile {nodes} nodes: "
                f"use {' or '.join(nearest(nodes))}",
                [[option] for option in nearest(nodes)],
            )
        # Without a segment, Slurm packs a job into the fewest racks, counting their spares.
        crowded = nodes > limits.slice * math.ceil(nodes / limits.rack)
        if valid == [1] and not (crowded and self.declared):
            notice = f"{nodes} nodes cannot be cut into equal segments, so groups may straddle "
            notice += f"racks: consider {' or '.join(nearest(nodes))}"
            if crowded:
                notice += ". It cannot start beside the spares without --segment=1"
            return self._alone("only segments of one node would fit", notice)
        smallest = self.declared and limits.smallest
        segment = valid[0] if smallest else valid[-1]
        kept = tuple(
            size for size in sizes if not size % segment and not segment % self._unit(size)
        )
        small = ""
        if self._too_small(nodes, segment) and not self._could_take_whole_racks(nodes, segment):
            better = " or ".join(nearest(nodes, max(2, self.limit // 2)))
            small = f"{nodes} nodes allow segments of only {segment}, so larger groups may "
            small += f"straddle racks: consider {better}"
        elif self._could_take_whole_racks(nodes, segment):
            small = f"{nodes} nodes get segments of {segment}, which leave each rack its spares: "
            small += f"for {nodes // limits.rack} whole racks, add --nvl-full-rack"
        return Decision(
            kept,
            segment,
            f"the {'smallest' if smallest else 'largest'} multiple of {self._unit(nodes)} "
            f"that divides {nodes} and is at most {self.limit}",
            self._with_range_notice(small, kept, segment),
        )

    def _one_rack(self, nodes: int) -> Decision:
        """Give the job a whole rack, or refuse it. It likely wants one domain, so is not split."""
        limits = self.limits
        if not (limits.allow_full_rack and limits.run_one_rack):
            or_full_rack = ", add --nvl-full-rack" if limits.allow_full_rack else ""
            raise Refused(
                f"{nodes} nodes in one rack leave it too few spares: use -N{self.limit}"
                f"{or_full_rack}, or name a --segment to split the job",
                [[f"-N{self.limit}"], ["--nvl-full-rack"], *self._segment_options()],
            )
        notice = (
            f"{nodes} nodes run in one rack and take its spares, so the job has no spare to "
            f"replace a failed node: use -N{self.limit} to have one"
        )
        reason = "it declares no groups and fits one rack, so it is not split"
        return Decision((nodes,), nodes, reason, self._with_range_notice(notice, (nodes,), nodes))

    def _with_range_notice(self, notice: str, kept: tuple[int, ...], segment: int) -> str | None:
        if kept[-1] == self.request.sizes[-1]:
            return notice or None
        narrowed = f"only sizes that suit segments of {segment} nodes are kept from the range"
        return f"{notice}; {narrowed}" if notice else narrowed
