"""Which controller's daemon acts, on a site that has backup controllers.

The lease is a file in StateSaveLocation, which Slurm needs the controllers to share. A lock would
not do there: over NFS, one on a folder binds only its own machine, and one on a file can outlive
a machine that has died. Each new holder creates the file with the next number, which only one can.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import time
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.files.state import give_to_folder_owner, set_aside
from slurm_nvl.files.text import file_errors, is_special, write_text
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import NvlError

_RENEW_AFTER = 5  # seconds
_MARGIN = 10  # seconds, for the gap between renewals and for clocks that differ
_LONGEST_TERM = 3600  # seconds: well beyond what any setting, or a clock that is off, accounts for
_NAME = re.compile(r"lease\.([1-9][0-9]{0,99})")
_log = logging.getLogger(__name__)


class Superseded(NvlError):
    """Another controller's daemon acts."""

    def __init__(self, host: str) -> None:
        super().__init__(f"standing by: the daemon on {host} acts")


class Holder(NamedTuple):
    number: int = 0
    host: str = ""
    until: float = 0


class Lease:
    """A machine's lease. Its runs share it, as the state folder's lock keeps them apart."""

    def __init__(
        self, folder: Path, command_timeout: float, clock: Clock = time, host: str = ""
    ) -> None:
        self.folder, self._clock, self._host = folder, clock, host or socket.gethostname()
        # A step that is begun just before a renewal is due must have ended when the lease does.
        self._term = _RENEW_AFTER + command_timeout + _MARGIN
        self._ours, self._damaged = Holder(), 0

    def holder(self) -> Holder:
        """Return the latest holder, whose term may be over."""
        with file_errors(self.folder, "read"):
            if not (numbers := self._numbers()):
                return Holder()
            number = max(numbers)
            try:
                return self._read(number)
            except FileNotFoundError:  # its successor has just removed it
                return self.holder()
            except ValueError:  # which must not keep every daemon out for good
                if number != self._damaged:
                    _log.warning("%s makes no sense, so it counts as over", self._path(number))
                self._damaged = number
                return Holder(number)

    def _read(self, number: int) -> Holder:
        """Read one lease file. Raise ValueError if it is damaged."""
        if is_special(path := self._path(number)) or path.is_symlink():
            raise ValueError(path)
        host, until = path.read_text().split()
        if not 0 <= float(until) <= self._clock.time() + _LONGEST_TERM:
            raise ValueError(until)
        return Holder(number, host, float(until))

    def require_free(self, patience: float = 0) -> Holder:
        """Raise Superseded if another machine has the lease, or had it within `patience` s."""
        holder = self.holder()
        if holder.host != self._host and self._clock.time() < holder.until + patience:
            raise Superseded(holder.host)
        return holder

    def take(self) -> bool:
        """Get or renew the lease. Return False if another run may have acted since last time."""
        before, now = self._ours, self._clock.time()
        if 0 <= self._term - (before.until - now) < _RENEW_AFTER:
            return True
        last, self._ours = self.require_free(), Holder()
        in_term = last.host == self._host and now < last.until - _MARGIN
        mine = Holder(last.number + (0 if in_term else 1), self._host, now + self._term)
        self._write(mine, new=not in_term)
        if (winner := self.holder()) != mine:
            raise Superseded(winner.host)
        self._ours = mine
        return last == before

    def keep(self) -> None:
        """Renew the lease before a step. Raise Superseded if another daemon has acted meanwhile."""
        last = self.holder() if self._clock.time() > self._ours.until - _MARGIN else self._ours
        if last != self._ours:
            raise Superseded(last.host)
        self.take()

    def _write(self, holder: Holder, new: bool) -> None:
        path, draft = self._path(holder.number), self.folder / f"draft.{holder.host}"
        with file_errors(self.folder, "write"):
            self.folder.mkdir(0o700, exist_ok=True)
            give_to_folder_owner(self.folder)
            if is_special(draft):
                set_aside(draft, ValueError("it is not a regular file"))
            write_text(draft, f"{holder.host} {holder.until!r}\n", 0o600)
            give_to_folder_owner(draft)
            if not new:
                draft.replace(path)
                return
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
            for number in self._numbers():
                if number < holder.number and not self._path(number).is_dir():
                    self._path(number).unlink(missing_ok=True)

    def _numbers(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("lease.*"))
        return [int(name[1]) for name in names if name]

    def _path(self, number: int) -> Path:
        return self.folder / f"lease.{number}"
