"""Whether a job may be started from its kept files, which a failing GPU may have poisoned."""

from __future__ import annotations

from collections.abc import Callable

from slurm_nvl.model.keep_record import KeepRecord

_MOST_RESTORES = 3  # of one generation, if each run from it has lost a node


def obstacle(record: KeepRecord, ranks: int, lost_a_node: Callable[[], bool]) -> str:
    """Return why every folder must be empty, or "". `lost_a_node` is about the last run."""
    if not record.generations:
        return record.trouble or "no save had been kept yet"
    newest = record.generations[0]
    if len(newest.holders) != ranks:
        return f"the job now has {ranks} nodes, and the files are of {len(newest.holders)}"
    if newest.restores >= _MOST_RESTORES or (newest.restores and not lost_a_node()):
        return "the job saved nothing new after it was last started from these files"
    return ""
