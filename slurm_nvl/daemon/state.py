"""The daemon's records, and what it would see."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from slurm_nvl.daemon.journal_rows import lists_nodes
from slurm_nvl.daemon.records import Recorder
from slurm_nvl.files.state import StateFile
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.drains import proofs
from slurm_nvl.slurm.backend import Backend

HISTORY_NAME = "history.json"

_LEAST_SPACE = 64 * 1024  # bytes, enough for the steps of a recovery
_log = logging.getLogger(__name__)


class _Copy(StateFile[History]):
    def __init__(self, path: Path) -> None:
        super().__init__(path, History, only_times=True)

    def peek(self) -> History:
        """Read the history, and also check what its fields' types do not say."""
        history = super().peek()
        refusals = [*history.refused_fences.values(), *history.refused_requeues.values()]
        if any(len(times) != 2 for times in refusals):
            raise ValueError("its refusals make no sense")
        if not all(lists_nodes(fence.nodes) for fence in history.unsaved.values()):
            raise ValueError("its fences make no sense")
        return history


class HistoryFile:
    """The history in the state folder, with a copy in any folder that the controllers share."""

    def __init__(self, folder: Path, shared: Path | None) -> None:
        folders = [shared, folder] if shared else [folder]
        self._copies = [_Copy(each / HISTORY_NAME) for each in folders]

    def load(self) -> History:
        written = [copy for copy in self._copies if os.path.exists(copy.path)] or self._copies
        return written[0].load()

    def save(self, history: History) -> None:
        for copy in self._copies:
            copy.save(history)


def read_state(config: Config, backend: Backend) -> tuple[Snapshot, History]:
    """The cluster, and as much of its past as this user may read. Nothing is locked or written."""
    snapshot, history = backend.snapshot(), History()
    path = Path(config.daemon.state_dir, HISTORY_NAME)
    try:
        history = _Copy(path).peek()
    except ValueError as error:
        _log.warning("%s is corrupt (%s), and is left out", path, error)
    except OSError:
        pass
    history.observe(snapshot, config.returns)
    proofs.observe(snapshot, config, history)
    recorder = Recorder(Path(config.daemon.state_dir), config)
    recorder.load_risks(snapshot)
    return replace(snapshot, risks=recorder.risks), history


def lack_of_space(config: Config) -> str | None:
    """Return a message if the journal's disk is full. None if not, or if there is no folder."""
    folder = config.daemon.state_dir
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    has_inodes = disk.f_favail or not disk.f_files  # some file systems do not count them
    if disk.f_bavail * disk.f_frsize >= _LEAST_SPACE and has_inodes:
        return None
    return f"{folder} is full, so steps cannot be journalled, and jobs are not recovered"
