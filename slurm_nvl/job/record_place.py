"""Where a job's progress record is kept, with the evidence of its stalls.

It must be on shared storage, for the job's next run and for `why`. A job that has asked to be
watched has it beside its output. Any other finds no file of ours in its folders.
"""

from __future__ import annotations

import os
import pwd
import zlib
from pathlib import Path

from slurm_nvl.model.progress_record import record_name

_IN_HOME = ".local/state/slurm-nvl"


def beside_output(job_id: str, output_folder: Path) -> Path:
    return output_folder / record_name(job_id)


def in_home(job_id: str, output_folder: Path, user: str | int) -> Path | None:
    """Return the record's path in the user's home, or None if the user has no home."""
    try:
        home = (pwd.getpwnam(user) if isinstance(user, str) else pwd.getpwuid(user)).pw_dir
    except KeyError:
        return None
    # Clusters may share a home, so the name has more than the job's id.
    name = f"{job_id}-{zlib.crc32(os.fsencode(output_folder)):08x}.json"
    return Path(home, _IN_HOME, name) if os.path.isdir(home) else None
