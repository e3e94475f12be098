"""Whether a job may have standbys, and its size with them. submit/lua/standbys.lua is its twin."""

from collections.abc import Mapping
from typing import NamedTuple

from slurm_nvl.model.errors import Refused
from slurm_nvl.policy.segments import Decision, Limits

_WITHOUT = ["--nvl-standby=0"]


class Standbys(NamedTuple):
    allocated: int  # the job's nodes, with them; 0 if it gets none
    notice: str


def add_standbys(
    each: int,
    decision: Decision,
    limits: Limits,
    obstacle: str,
    totals: Mapping[str, int],
    network: str,
) -> Standbys:
    """Size a job with `each` standbys in a segment, or raise Refused."""
    # `obstacle` is a kind of job that can have none. `totals` are the job's "tasks" and "GPUs".
    if limits.mode != "enforce":
        return Standbys(0, "this partition sets no segments, so the job gets no standbys")
    if each > limits.max_standby:
        allowed = f"at most {limits.max_standby}" if limits.max_standby else "no"
        raise Refused(
            f"this site allows {allowed} standbys in a segment: "
            f"use --nvl-standby={limits.max_standby}",
            [[f"--nvl-standby={limits.max_standby}"]],
        )
    if obstacle:
        raise Refused(f"{obstacle} can have no standbys: use --nvl-standby=0", [_WITHOUT])
    if len(decision.sizes) != 1:
        raise Refused("standbys need one node count: give --nodes a single number", [_WITHOUT])
    (nodes,) = decision.sizes
    segment = min(decision.segment or nodes, nodes)
    if segment + each > limits.rack:
        raise Refused(
            f"{segment} nodes and {each} more do not fit a rack of {limits.rack}: "
            "use fewer standbys, or a smaller --segment",
            [[f"--nvl-standby={max(limits.rack - segment, 0)}"]],
        )
    shares_a_rack = nodes > segment and 2 * (segment + each) <= limits.rack
    if shares_a_rack and "unique-channel-per-segment" in network.lower():
        raise Refused(
            "segments in one rack share their standbys, which unique-channel-per-segment "
            "forbids: leave that out of --network, or use a larger --segment",
            [_WITHOUT],
        )
    for what, count in totals.items():
        if count % nodes:
            raise Refused(
                f"a standby must be like every node, and {nodes} nodes cannot share {count} "
                f"{what} equally: ask for them by the node",
                [_WITHOUT],
            )
    allocated = nodes // segment * (segment + each)
    return Standbys(
        allocated,
        f"with its standbys the job holds {allocated} nodes, and is charged for them all: "
        f"it works on {nodes}",
    )
