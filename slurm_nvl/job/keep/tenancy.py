"""Making a job's folder on a node, and passing it from one process that looks after it to the next.

That process is a keeper while the job runs there, and a caretaker afterwards. It holds a lock on
the folder, and one on its *registration*, a file by which the watcher sees that a caretaker is
needed. A new keeper removes the old registration, and whoever had that then ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.job.keep.store import remove_tree
from slurm_nvl.job.run_files import open_own
from slurm_nvl.model.keep_record import LONGEST_STAY, Address

PREFIX = "slurm-nvl-keep-"  # of each folder's name

_FIRST_USER = 1000  # lower ids are the system's


class Exposed(OSError):
    """Another user could read or replace what is put at the path."""


class Registration(NamedTuple):
    """All that a caretaker needs."""

    folder: str
    job: str
    node: str
    secret: str
    record: str
    address: Address
    peers: list[Address]


class Tenancy:
    def __init__(self, folder: str) -> None:
        self.folder, self._link = folder, os.path.join(folder, "registration")
        self._registration: int | None = None
        self._path = ""

    @classmethod
    def for_a_keeper(cls, folder: str, node: str, registry: str) -> Tenancy:
        """Make the folder or take it over. Raise OSError if it cannot be used."""
        tenancy = cls(folder)
        while not tenancy._take(node):
            pass
        with contextlib.suppress(FileNotFoundError):  # the node has no watcher
            tenancy._registration, tenancy._path = tempfile.mkstemp(dir=registry)
            fcntl.flock(tenancy._registration, fcntl.LOCK_SH)
            os.symlink(tenancy._path, tenancy._link)
        return tenancy

    @classmethod
    def for_a_caretaker(cls, path: str) -> tuple[Tenancy, Registration]:
        """Raise OSError or ValueError if the registration is not that of a folder left alone."""
        descriptor = open_own(path, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        with open(descriptor, closefd=False) as file:
            registration = Registration(*json.load(file))
        tenancy = cls(registration.folder)
        tenancy._registration, tenancy._path = descriptor, path
        if not _locked(tenancy.folder, wait=False) or not os.path.samefile(tenancy._link, path):
            raise FileNotFoundError(tenancy.folder)
        return tenancy, registration

    @property
    def is_registered(self) -> bool:
        return self._registration is not None

    @property
    def is_over(self) -> bool:
        """Whether a new keeper waits for the folder."""
        return self._registration is not None and not os.fstat(self._registration).st_nlink

    def register(self, registration: Registration) -> None:
        if self._registration is not None:
            text = json.dumps(registration).encode()
            os.ftruncate(self._registration, os.pwrite(self._registration, text, 0))

    def remove(self) -> None:
        """Remove the folder, its registration, and the folder above if that was made for it."""
        made_above = os.path.lexists(os.path.join(self.folder, "made-above"))
        for name in set(os.listdir(self.folder)) - {"registration"}:  # in case this is cut short
            remove_tree(os.path.join(self.folder, name))
        remove_tree(self.folder)
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        with contextlib.suppress(OSError):
            if made_above:
                os.rmdir(os.path.dirname(self.folder))

    def remove_orphans(self) -> None:
        """Remove this user's other folders here whose registration a reboot has taken."""
        for other in Path(self.folder).parent.glob(f"{PREFIX}*"):
            with contextlib.suppress(OSError):
                is_old = other.lstat().st_mtime < time.time() - LONGEST_STAY
                if is_old and not (other / "registration").exists() and _locked(str(other), False):
                    remove_tree(str(other))

    def _take(self, node: str) -> bool:
        """Return False if the folder's last tenant has removed it meanwhile."""
        above = Path(self.folder).parent
        made_above = not above.exists()
        above.mkdir(0o755, parents=True, exist_ok=True)
        for each in (above.resolve(), *above.resolve().parents):
            if _others_could_rename_in(each.stat()):
                raise Exposed(f"other users can replace what is in {each}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.folder, 0o700)
        try:
            _require_private(os.lstat(self.folder), self.folder)
            self._put_up_the_name_of(node)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.readlink(self._link))
            if not _locked(self.folder, wait=True):
                return False
        except FileNotFoundError:
            return False
        remove_tree(self._link)
        if made_above:
            Path(self.folder, "made-above").touch()
        return True

    def _put_up_the_name_of(self, node: str) -> None:
        sign = os.path.join(self.folder, "node")
        with contextlib.suppress(FileExistsError):
            os.symlink(node, sign)
        if os.readlink(sign) != node:
            raise OSError(f"{os.path.dirname(self.folder)} is shared by several nodes")


def _others_could_rename_in(folder: os.stat_result) -> bool:
    trusted = folder.st_uid == os.getuid() or folder.st_uid < _FIRST_USER
    to_a_group = folder.st_mode & stat.S_IWGRP and folder.st_gid not in (0, os.getuid())
    is_open = to_a_group or folder.st_mode & stat.S_IWOTH
    return not trusted or bool(is_open and not folder.st_mode & stat.S_ISVTX)


def _require_private(found: os.stat_result, path: str) -> None:
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise Exposed(f"{path} is not a private folder of this user's")


def _locked(folder: str, wait: bool) -> bool:
    """Lock the folder for the life of this process. Return False if it has been removed."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    _require_private(os.fstat(descriptor), folder)
    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    return bool(os.fstat(descriptor).st_nlink)
