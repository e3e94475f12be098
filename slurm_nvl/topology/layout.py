"""From an inventory to blocks: names, order and sizes. Installed blocks keep name and order."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from slurm_nvl.inventory.placeholders import is_catch_all
from slurm_nvl.model.hostlist import brief, natural
from slurm_nvl.model.racks import Inventory, Rack, Topology, homes, match_racks
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.slurm.commands import OLDEST
from slurm_nvl.topology import lint

_NOTHING = Topology()


class Proposal(NamedTuple):
    topology: Topology
    findings: list[lint.Finding]


def largest_rack(config: Config) -> int:
    return _shapes(config)[-1].nodes


def propose(
    inventory: Inventory,
    config: Config,
    version: tuple[int, ...] = OLDEST,
    installed: Topology = _NOTHING,
    known: Collection[str] | None = None,
    ranked_by_block: bool = False,
) -> Proposal:
    """Lay out blocks that this release of Slurm loads. `known` is the nodes that Slurm has."""
    racks = _with_installed_names(inventory.racks, installed)
    kept = _kept_nodes(inventory, racks, installed, known)
    racks = _with_nodes(racks, kept)
    counts = [len(rack.nodes) for rack in racks if rack.nodes]
    shape = next((s for s in _shapes(config) if s.nodes >= max(counts)), _shapes(config)[-1])
    stated = inventory.block_sizes or installed.sizes or (1,)
    multiples = [size // stated[0] for size in stated]
    base = inventory.block_sizes[0] if inventory.block_sizes else shape.nodes
    gaps = version >= lint.FLEXIBLE
    base = base if gaps else min(base, *counts)

    findings = [*map(lint.warning, inventory.notes), *_unplaced(inventory, kept)]
    blocks = _in_order(racks, installed, multiples)
    while not blocks[-1].nodes:
        blocks.pop()
    if not (gaps and len(multiples) > 1):
        findings += _misaligned(blocks, multiples)
        blocks = [block for block in blocks if block.nodes]
    topology = Topology(tuple(blocks), tuple(base * multiple for multiple in multiples))
    findings += [*lint.sizes(topology, shape, version), *lint.loss(installed, topology, known)]
    findings += () if ranked_by_block else lint.rank_order(topology)
    return Proposal(topology, findings)


def remarks_on(inventory: Inventory) -> list[str]:
    """Return what reading the inventory left out or assumed, for a caller that makes no blocks."""
    return [*inventory.notes, *(finding.text for finding in _unplaced(inventory, {}))]


def _shapes(config: Config) -> list[Shape]:
    return sorted(config.partitions.values(), key=lambda shape: shape.nodes) or [config.rack]


def _with_installed_names(racks: tuple[Rack, ...], installed: Topology) -> list[Rack]:
    """Name each unnamed rack after the installed block that has most of its nodes."""
    taken = {rack.name for rack in racks if rack.named}
    free = {node: name for node, name in installed.homes.items() if name not in taken}
    paired = match_racks({rack.name: rack.nodes for rack in racks if not rack.named}, free)
    taken.update(paired.values())
    renamed = []
    for rack in racks:
        name = paired.get(rack.name, rack.name)
        if not rack.named and rack.name not in paired and name in taken:
            name = next(new for n in itertools.count(2) if (new := f"{name}-{n}") not in taken)
        renamed.append(replace(rack, name=name))
    return renamed


def _kept_nodes(
    inventory: Inventory, racks: list[Rack], installed: Topology, known: Collection[str] | None
) -> dict[str, str]:
    """Return the nodes that keep their blocks as nothing places them elsewhere, with each block."""
    placed = homes(racks) if installed.blocks else {}
    observed = {rack.name for rack in racks if not (rack.named and inventory.declared)}
    catch_alls = {block.name for block in installed.blocks if is_catch_all(block.name)}
    catch_alls -= {rack.name for rack in racks}
    return {
        node: block
        for node, block in installed.homes.items()
        if node not in placed and (known is None or node in known)
        if (node in inventory.unplaced or block in observed) and block not in catch_alls
    }


def _with_nodes(racks: list[Rack], more: dict[str, str]) -> list[Rack]:
    by_name = {rack.name: rack for rack in racks}
    for node, name in more.items():
        rack = by_name.get(name, Rack(name, ()))
        by_name[name] = replace(rack, nodes=tuple(sorted((*rack.nodes, node), key=natural)))
    return list(by_name.values())


def _unplaced(inventory: Inventory, kept: dict[str, str]) -> Iterator[lint.Finding]:
    said: dict[str, list[str]] = {}
    for node in [*inventory.unplaced, *kept]:
        why = inventory.unplaced.get(node, "not in the sources")
        fate = "kept in the installed block" if node in kept else "in no block"
        said.setdefault(f"{why}, so {fate}", []).append(node)
    return (lint.warning(f"{brief(nodes)}: {what}") for what, nodes in sorted(said.items()))


def _in_order(racks: list[Rack], installed: Topology, multiples: list[int]) -> list[Rack]:
    """Order the blocks: installed ones as they were, then new ones, each rack group together.

    Slurm makes a larger block out of consecutive blocks, so a short group is padded with empty ones
    to keep the next group aligned.
    """
    new = {rack.name: rack for rack in racks}
    blocks = [new.pop(old.name, Rack(old.name, ())) for old in installed.blocks]
    blocks += new.values()
    if len(multiples) == 1 or not any(rack.group for rack in racks):
        return blocks
    groups: dict[str, list[Rack]] = {}
    for block in (block for block in blocks if block.nodes):
        groups.setdefault(block.group, []).append(block)
    largest = max(map(len, groups.values()))
    run = next((multiple for multiple in multiples if multiple >= largest), multiples[-1])
    used = {rack.name for rack in racks}
    gap_names = (name for n in itertools.count(1) if (name := f"nvl-gap-{n}") not in used)
    return [
        block
        for group in groups.values()
        for block in [*group, *(Rack(next(gap_names), ()) for _ in range(-len(group) % run))]
    ]


def _misaligned(blocks: list[Rack], multiples: list[int]) -> Iterator[lint.Finding]:
    gaps = [index for index, block in enumerate(blocks) if not block.nodes]
    if gaps and len(multiples) > 1:
        after = next(block.name for block in blocks[gaps[0] :] if block.nodes)
        yield lint.warning(
            f"Slurm 24.11 takes no empty block, so from {after} on the larger blocks join other "
            "racks than they should: fill the group before it, or write for Slurm 25.05"
        )
