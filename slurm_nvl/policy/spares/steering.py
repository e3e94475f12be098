"""Sending small jobs to the nodes that large jobs leave over, before any others.

Slurm 24.11 does so by itself, as it gives every job the fullest rack that has room. Since 26.05 a
one-node job takes the first free node of the least weight, so the racks without a large job are
made heavy. No job is changed, so its constraints, preferences and reservation hold. The other ways
cost more: a job in a reservation goes ahead of the whole queue, and Slurm refuses or holds a job
that prefers a feature which a reconfigure has just cleared.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from slurm_nvl.model.actions import Plan, SetWeight
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import HEAVY, Node, Snapshot
from slurm_nvl.policy.spares.large_jobs import an_unsegmented_job_waits, large_jobs_in


def plan_steering(
    snapshot: Snapshot, config: Config, fences: Collection[Fence], plan: Plan
) -> None:
    """Make the racks without a large job heavy, and give all other nodes their own weight."""
    heavy = _heavy_nodes(snapshot, config, fences) if _may_steer(snapshot, config) else []
    if lacking := frozenset(node.name for node in heavy if node.weight == node.own_weight):
        plan.add(SetWeight(lacking, heavy[0].own_weight + HEAVY, code=ReasonCode.STEERING))
    names = {node.name for node in heavy}
    plan.add(*own_weights(node for node in snapshot.nodes.values() if node.name not in names))


def own_weights(nodes: Iterable[Node]) -> list[SetWeight]:
    """Return the steps that give these nodes the site's weights back."""
    changed: dict[int, set[str]] = {}
    for node in nodes:
        if node.weight != node.own_weight:
            changed.setdefault(node.own_weight, set()).add(node.name)
    return [
        SetWeight(frozenset(names), weight, code=ReasonCode.STEERING)
        for weight, names in sorted(changed.items())
    ]


def _heavy_nodes(snapshot: Snapshot, config: Config, fences: Collection[Fence]) -> list[Node]:
    """Return none if no large job runs, or if the site orders the nodes by weights of its own."""
    racks = [rack for rack in snapshot.racks if not large_jobs_in(rack, snapshot, config, fences)]
    weights = {snapshot.nodes[name].own_weight for name in snapshot.rack_of}
    if len(racks) == len(snapshot.racks) or len(weights) > 1 or max(weights) >= HEAVY // 10:
        return []
    nodes = (snapshot.nodes[name] for rack in racks for name in rack.nodes)
    return [node for node in nodes if config.manages(node.partitions)]


def _may_steer(snapshot: Snapshot, config: Config) -> bool:
    """Whether weights are needed, and are in the way of no job.

    A job that spans racks without segments has to take the lightest free nodes. It does not start
    while those lie in more racks than it may use.
    """
    if snapshot.packs_single_nodes or config.spares.hold == "all":
        return False
    if {config.submit.mode, *config.submit.partition_modes.values()} != {"enforce"}:
        return False
    return not an_unsegmented_job_waits(snapshot, config)
