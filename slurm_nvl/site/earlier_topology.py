"""Whether the topology that a site had before slurm-nvl still fits its cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from slurm_nvl.files import slurmconf
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError, HostlistError
from slurm_nvl.model.hostlist import brief, expand
from slurm_nvl.topology.store import TopologyFile


def misfit(backup: Path, ours: TopologyFile, configured: Collection[str]) -> str:
    """Say how the backup no longer fits `configured`, the nodes of slurm.conf.

    Return "" if it fits, or if that cannot be told.
    """
    with contextlib.suppress(FileError, HostlistError):
        before, now = _nodes_in(backup, ours), ours.topology().homes.keys()
        if added := {node for node in now - before if node in configured}:
            return f"lacks {brief(added)}"
        if configured and (removed := before.difference(configured)):
            return f"names {brief(removed)}, which slurm.conf does not"
    return ""


def _nodes_in(backup: Path, ours: TopologyFile) -> set[str]:
    if ours.is_yaml:
        return set(ours.topology(backup).homes)
    lines = slurmconf.lines(backup, read_text(backup))  # blocks, or a tree's switches
    return {node for line in lines for node in expand(line.values.get("nodes", ""))}
