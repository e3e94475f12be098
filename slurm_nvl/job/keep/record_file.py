"""The record of a kept folder as a file beside the job's output, where others may write too."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile

import msgspec

from slurm_nvl.model.keep_record import KeepRecord

_LARGEST = 2**25  # bytes


def read_record(path: str, owner: int | None = None) -> KeepRecord | None:
    """Return the record if it is sound, and only `owner`, or else this user, can have made it."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            is_private = stat.S_ISREG(found.st_mode) and not found.st_mode & 0o022
            if not is_private or found.st_uid != (os.getuid() if owner is None else owner):
                return None
            record = msgspec.json.decode(file.read(_LARGEST), type=KeepRecord)
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None
    return record if record.format == KeepRecord.format else None


def write_record(path: str, record: KeepRecord) -> None:
    """Replace whatever is at the path, and follow no link there. Raise OSError if that fails."""
    folder, name = os.path.split(path)
    descriptor, draft = tempfile.mkstemp(prefix=f"{name}.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(msgspec.json.encode(record))
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
