"""How two topologies differ, and whose jobs that touches."""

from __future__ import annotations

from collections.abc import Iterable

from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.racks import Topology
from slurm_nvl.model.snapshot import Job


def changes(old: Topology, new: Topology) -> list[str]:
    """Return the changes from `old` to `new`, a line each, or [] if Slurm treats them alike."""
    before, after = ({block.name: set(block.nodes) for block in t.blocks} for t in (old, new))
    lines = []
    for name in {**before, **after}:
        had, has = before.get(name, set()), after.get(name, set())
        if name not in before:
            lines.append(f"add block {name}: {fold(has) or 'empty'}")
        elif name not in after:
            lines.append(f"remove block {name}: {fold(had) or 'empty'}")
        else:
            if added := has - had:
                lines.append(f"add to {name}: {fold(added)}")
            if removed := had - has:
                lines.append(f"remove from {name}: {fold(removed)}")
    if [name for name in before if name in after] != [name for name in after if name in before]:
        lines.append("reorder the blocks")
    if before and after and sizes_in_use(old) != sizes_in_use(new):
        was, now = (",".join(map(str, sizes_in_use(t))) for t in (old, new))
        lines.append(f"change the block sizes from {was} to {now}")
    return lines


def sizes_in_use(topology: Topology) -> tuple[int, ...]:
    """Return the block sizes that Slurm works with.

    It fills in missing sizes, and drops those past the first that covers every block.
    """
    first = next((len(block.nodes) for block in topology.blocks if block.nodes), 0)
    sizes = topology.sizes or tuple(first << level for level in range(5))
    enough = sizes[0] * len(topology.blocks)
    return sizes[: 1 + sum(size < enough for size in sizes[:-1])]


def touched(jobs: Iterable[Job], old: Topology, new: Topology) -> dict[str, str]:
    """Return, for each job that has nodes whose block changes, the list of those nodes."""
    before, after = old.homes, new.homes
    moved = {node for node in before.keys() | after.keys() if before.get(node) != after.get(node)}
    ordered = sorted(jobs, key=lambda job: int(job.id))
    return {job.handle: fold(job.nodes & moved) for job in ordered if job.nodes & moved}
