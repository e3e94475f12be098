"""What is wrong with a topology, and how much that matters."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from slurm_nvl.model.errors import TopologyError
from slurm_nvl.model.hostlist import brief, natural
from slurm_nvl.model.racks import Topology
from slurm_nvl.model.settings import Shape
from slurm_nvl.model.snapshot import Job, Node

# From this release on, Slurm reads topology.yaml and takes short and empty blocks.
FLEXIBLE = (25, 5)

_TOLERATED_LOSS = 0.1


class Level(Enum):
    WARNING = "warning"
    RISK = "risk"  # refused without --force
    ERROR = "error"


class Finding(NamedTuple):
    level: Level
    text: str


def warning(text: str) -> Finding:
    return Finding(Level.WARNING, text)


def enforce(findings: Iterable[Finding], force: bool) -> list[str]:
    """Raise on any error, and on any risk unless `force`. Otherwise return the findings' texts."""
    findings = list(findings)
    barring = {Level.ERROR} if force else {Level.ERROR, Level.RISK}
    if refused := [finding for finding in findings if finding.level in barring]:
        forcible = all(finding.level is Level.RISK for finding in refused)
        head = "nothing was changed"
        if forcible:
            head += "; --force goes on regardless"
        raise TopologyError("\n  ".join([f"{head}:", *(finding.text for finding in refused)]))
    return [finding.text for finding in findings]


def sizes(topology: Topology, shape: Shape, version: tuple[int, ...]) -> Iterator[Finding]:
    counts = {block.name: len(block.nodes) for block in topology.blocks}
    base, fullest = topology.sizes[0], max(counts.values())
    if over := [name for name, count in counts.items() if count > shape.nodes]:
        fix = "take the nodes that have left out of the inventory and slurm.conf"
        yield Finding(Level.ERROR, f"{brief(over)} would have over {shape.nodes} nodes: {fix}")
    if fullest < shape.slice:
        yield warning(
            f"no rack has the {shape.slice} nodes that a segment may take: if these racks are "
            "whole, set rack.nodes and rack.spares in the config"
        )
    elif base < fullest:
        short = [name for name, count in counts.items() if count == base]
        why, fix = "that is the stated size", f"use --block-sizes {shape.nodes}"
        if short and version < FLEXIBLE:
            why = f"Slurm 24.11 takes no block under it, and {brief(short)} is short"
            fix = "list the missing trays (State=FUTURE in slurm.conf), or write for Slurm 25.05"
        yield Finding(
            Level.RISK if base < shape.slice else Level.WARNING,
            f"the block size is {base} ({why}), so no rack takes a larger segment whole: {fix}",
        )


def rank_order(topology: Topology) -> Iterator[Finding]:
    homes = topology.homes
    runs = [rack for rack, _ in itertools.groupby(sorted(homes, key=natural), homes.__getitem__)]
    if mixed := {rack for rack, same in itertools.groupby(sorted(runs)) if len(list(same)) > 1}:
        yield warning(
            f"ranks follow node names, and other racks' names sort among those of {brief(mixed)}, "
            "which cuts groups: rename the nodes, or from Slurm 25.11 set "
            "TopologyParam=BlockAsNodeRank"
        )


def loss(installed: Topology, wanted: Topology, known: Collection[str] | None) -> Iterator[Finding]:
    """Yield a risk if a whole block, or many nodes, would drop out of the topology.

    Nodes that Slurm no longer has do not count, since they were removed on purpose.
    """
    before = installed.homes
    lost = {node for node in before.keys() - wanted.homes.keys() if known is None or node in known}
    whole = any(block.nodes and lost.issuperset(block.nodes) for block in installed.blocks)
    if whole or len(lost) > _TOLERATED_LOSS * len(before):
        yield Finding(
            Level.RISK,
            f"{len(lost)} of the {len(before)} nodes now in blocks are missing from the inventory "
            f"({brief(lost)}): check that it is whole",
        )


def unknown_nodes(
    topology: Topology, known: Collection[str], version: tuple[int, ...]
) -> Iterator[Finding]:
    if unknown := [node for node in topology.homes if node not in known]:
        shortened = any(node.partition(".")[0] in known for node in unknown)
        fix = "use --short-names" if shortened else "add them to it, or correct the inventory"
        # 24.11 counts a block without them, and may then find it too short to start.
        level = Level.ERROR if version < FLEXIBLE else Level.RISK
        yield Finding(level, f"slurm.conf does not have {brief(unknown)}: {fix}")


def missing_nodes(topology: Topology, nodes: Mapping[str, Node]) -> Iterator[Finding]:
    """Warn of nodes that are in no block but share a partition with nodes that are in one."""
    homes = topology.homes
    shared = {name for node in nodes.values() if node.name in homes for name in node.partitions}
    if left := [n.name for n in nodes.values() if n.name not in homes and n.partitions & shared]:
        yield warning(
            f"{brief(left)} is in no block but in a partition with racks, so jobs there may ignore "
            "the topology: add it to the inventory, or give it a partition of its own"
        )


def doomed_jobs(jobs: Iterable[Job], known: Collection[str]) -> Iterator[Finding]:
    for job in jobs:
        if gone := [node for node in job.nodes if node not in known]:
            yield Finding(
                Level.RISK,
                f"job {job.handle} runs on {brief(gone)}, which slurm.conf no longer has, so a "
                "reconfigure would kill it: wait for it to end",
            )
