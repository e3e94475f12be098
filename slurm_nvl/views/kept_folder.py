"""A job's kept folder, in plain words."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_nvl.model.keep_record import KeepRecord
from slurm_nvl.model.spans import span


def safe_copy_saved(record: KeepRecord) -> float | None:
    """Return when the job made the newest save that would outlive any one of its nodes."""
    return next((each.saved for each in record.generations if each.safe), None)


def explain_kept_folder(record: KeepRecord, now: float) -> Iterator[str]:
    if (saved := safe_copy_saved(record)) is None:
        yield "Its kept folder has no safe copy at present."
    elif len(record.nodes) > 1:
        yield f"The newest safe copy of its kept folder is {span(max(now - saved, 0))} old."
    else:
        yield (
            f"Its kept folder has a save that is {span(max(now - saved, 0))} old. With one node "
            "the job has nowhere to copy that to."
        )
    if record.trouble:
        yield f"Its last save was not copied: {record.trouble}."
    if record.emptied:
        yield f"At its last restart the kept folders were empty: {record.emptied}."
