"""Whether slurmd can start a task on this node. Slurm notices only for a batch script's node."""

from __future__ import annotations

import os
from collections.abc import Callable

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.rules import Signal
from slurm_nvl.slurm.stepd import spool_of


def spool_signals(node: str, spool: Callable[[], str]) -> list[Signal]:
    """Return a signal if the folder for the steps' sockets is gone or read-only.

    A full one gives none, as any user may be able to fill its disk.
    """
    try:
        folder = spool_of(node, spool())
    except SlurmError:
        return []
    if not folder or (os.path.isdir(folder) and not os.statvfs(folder).f_flag & os.ST_RDONLY):
        return []
    return [Signal("spool-unusable", "the spool folder of slurmd is gone or read-only")]
