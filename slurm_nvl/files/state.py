"""A dataclass kept in a private JSON file from one run to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import time
import typing
from pathlib import Path
from typing import Any, Generic, TypeVar

from slurm_nvl.files.text import file_errors, is_special, write_text
from slurm_nvl.model.errors import FileError

LATEST_TIME = 2**37  # seconds since the epoch: the year 6325, which every clock can still show

_FORMAT = 1
_LARGEST = 2**64  # of any number that is kept
_State = TypeVar("_State")
_log = logging.getLogger(__name__)


class StateFile(Generic[_State]):
    """A dataclass in a file, for one writer at a time. A missing field takes its default."""

    def __init__(self, path: Path, kind: type[_State], only_times: bool = False) -> None:
        """`only_times` is for a file whose numbers are all times, lengths of time or counts."""
        self.path, self._kind = path, kind
        self._least, self._most = (0, LATEST_TIME) if only_times else (-_LARGEST, _LARGEST)

    def load(self) -> _State:
        """Return the stored state. A damaged file is moved aside, and the defaults returned."""
        with file_errors(self.path, "read"):
            try:
                return self.peek()
            except ValueError as error:
                set_aside(self.path, error)
                return self._kind()

    def peek(self) -> _State:
        """Read the state, changing nothing. Raise ValueError if damaged, OSError if unreadable."""
        if is_special(self.path):
            raise ValueError("it is not a regular file")
        try:
            fields = json.loads(
                self.path.read_bytes(),
                parse_int=lambda text: self._in_range(int(text)),
                parse_float=lambda text: self._in_range(float(text)),
                parse_constant=lambda text: self._in_range(float(text)),
            )
        except FileNotFoundError:
            return self._kind()
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
            raise ValueError("it has no format number")
        if fields.pop("format") > _FORMAT:
            raise FileError(self.path, "it is from a newer slurm-nvl: upgrade, or move it away")
        hints = typing.get_type_hints(self._kind)
        return self._kind(**{key: _typed(key, value, hints) for key, value in fields.items()})

    def save(self, state: Any) -> None:
        text = json.dumps({"format": _FORMAT, **dataclasses.asdict(state)}, sort_keys=True)
        if is_special(self.path):
            with file_errors(self.path, "write"):
                set_aside(self.path, ValueError("it is not a regular file"))
        with contextlib.suppress(OSError):
            if self.path.read_bytes() == text.encode():
                return
        write_text(self.path, text, 0o600)
        give_to_folder_owner(self.path)

    def _in_range(self, number: float) -> float:
        if not self._least <= number <= self._most:
            raise ValueError("it has a number that makes no sense")
        return number


def touch(path: Path) -> None:
    with file_errors(path, "write"):
        path.touch(0o600)
        give_to_folder_owner(path)


def set_aside(path: Path, damage: Exception) -> None:
    aside = path.with_name(f"{path.name}.corrupt-{time.time_ns()}")
    path.rename(aside)
    _log.warning("%s is corrupt (%s): kept as %s", path, damage, aside.name)


def give_to_folder_owner(path: Path) -> None:
    """Give a file to its folder's owner, so that a run as root locks no service user out."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)


def _typed(key: str, value: Any, hints: dict[str, Any]) -> Any:
    """The stored value as the type that the dataclass declares for that field."""
    import msgspec  # here, so that a run which finds no state file does not pay for it

    try:
        return msgspec.convert(value, hints[key])
    except (KeyError, msgspec.ValidationError):
        raise ValueError(f"its {key!r} makes no sense") from None
