"""What the daemon would see, for commands that only ask. Nothing is locked or written."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from slurm_nvl.files.state import StateFile
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.slurm.backend import Backend

HISTORY_NAME = "history.json"

_LEAST_SPACE = 64 * 1024  # bytes, enough for the steps of a recovery


def read_state(config: Config, slurm: Backend) -> tuple[Snapshot, History]:
    """The cluster, and as much of its past as this user may read."""
    snapshot, history = slurm.snapshot(), History()
    with contextlib.suppress(OSError, ValueError):
        history = StateFile(Path(config.daemon.state_dir, HISTORY_NAME), History).peek()
    history.observe(snapshot, config.returns)
    return snapshot, history


def lack_of_space(config: Config) -> str | None:
    """What to say if the journal's disk is full. None too where this machine has no such folder."""
    folder = config.daemon.state_dir
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    has_inodes = disk.f_favail or not disk.f_files  # some file systems do not count them
    if disk.f_bavail * disk.f_frsize >= _LEAST_SPACE and has_inodes:
        return None
    return f"{folder} is full, so steps cannot be journalled, and jobs are not recovered"
