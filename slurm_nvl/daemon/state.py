"""What the daemon would see, for commands that only ask. Nothing is locked or written."""

from __future__ import annotations

import contextlib
from pathlib import Path

from slurm_nvl.files.state import StateFile
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.slurm.backend import Backend

HISTORY_NAME = "history.json"


def read_state(config: Config, slurm: Backend) -> tuple[Snapshot, History]:
    """The cluster, and as much of its past as this user may read."""
    snapshot, history = slurm.snapshot(), History()
    with contextlib.suppress(OSError, ValueError):
        history = StateFile(Path(config.daemon.state_dir, HISTORY_NAME), History).peek()
    history.observe(snapshot, config.returns)
    return snapshot, history
