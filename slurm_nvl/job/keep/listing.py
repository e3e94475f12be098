"""A look at the job's own folder, which tells finished files from those still being written."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat

from slurm_nvl.policy.keep.changes import Entry, Listing, is_temporary


def list_folder(folder: str, known: Listing) -> tuple[Listing, Listing]:
    """Return the finished entries and the others. Those that are `known` were finished before.

    No link is followed. The caller must block SIGIO.
    """
    finished: dict[str, Entry] = {}
    unfinished: dict[str, Entry] = {}
    todo = [("", False)]
    for inside, is_a_draft in todo:
        for found in _entries_of(os.path.join(folder, inside)):
            path, temporary = inside + found.name, is_a_draft or is_temporary(found.name)
            with contextlib.suppress(FileNotFoundError):
                if not (entry := entry_at(found.path)):
                    continue
                if stat.S_ISDIR(entry.mode):
                    todo.append((f"{path}/", temporary))
                elif stat.S_ISREG(entry.mode) and not temporary and entry != known.get(path):
                    temporary = _is_open_for_writing(found.path)
                (unfinished if temporary else finished)[path] = entry
    return finished, unfinished


def entry_at(path: str) -> Entry | None:
    """Return None for a socket, a pipe or a device, which are not kept."""
    found = os.lstat(path)
    if stat.S_ISDIR(found.st_mode):
        return Entry(found.st_mode)
    if stat.S_ISLNK(found.st_mode):
        return Entry(found.st_mode, found.st_ino, target=os.readlink(path))
    if stat.S_ISREG(found.st_mode):
        return Entry(found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns)
    return None


def _entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_open_for_writing(path: str) -> bool:
    """Ask Linux, which gives no read lease on such a file, whatever container its writer is in."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
