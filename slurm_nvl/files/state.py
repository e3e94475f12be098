"""A dataclass kept in a private JSON file from one run to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import time
import types
import typing
from pathlib import Path
from typing import Any, Generic, TypeVar

from slurm_nvl.files.text import file_errors, write_text
from slurm_nvl.model.errors import FileError

_FORMAT = 1
_State = TypeVar("_State")
_log = logging.getLogger(__name__)


class StateFile(Generic[_State]):
    """For one writer at a time. A field that the file lacks takes its default."""

    def __init__(self, path: Path, kind: type[_State]) -> None:
        self.path, self._kind = path, kind

    def load(self) -> _State:
        """A damaged file is moved aside."""
        with file_errors(self.path, "read"):
            try:
                return self.peek()
            except ValueError as error:
                set_aside(self.path, error)
                return self._kind()

    def peek(self) -> _State:
        """Changes nothing. A damaged file is a ValueError, and an unreadable one an OSError."""
        try:
            fields = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return self._kind()
        if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
            raise ValueError("it has no format number")
        if fields.pop("format") > _FORMAT:
            raise FileError(self.path, "it is from a newer slurm-nvl: upgrade, or move it away")
        hints = typing.get_type_hints(self._kind)
        if wrong := [key for key in fields if key not in hints or not _is(fields[key], hints[key])]:
            raise ValueError(f"its {wrong[0]!r} makes no sense")
        return self._kind(**fields)

    def save(self, state: Any) -> None:
        text = json.dumps({"format": _FORMAT, **dataclasses.asdict(state)}, sort_keys=True)
        with contextlib.suppress(OSError):
            if self.path.read_bytes() == text.encode():
                return
        write_text(self.path, text, 0o600)
        give_to_folder_owner(self.path)


def touch(path: Path) -> None:
    with file_errors(path, "write"):
        path.touch(0o600)
        give_to_folder_owner(path)


def set_aside(path: Path, damage: Exception) -> None:
    aside = path.with_name(f"{path.name}.corrupt-{time.time_ns()}")
    path.rename(aside)
    _log.warning("%s is corrupt (%s): kept as %s", path, damage, aside.name)


def give_to_folder_owner(path: Path) -> None:
    """A run by hand as root must not lock the service's user out."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)


def _is(value: Any, kind: Any) -> bool:
    outer, inner = typing.get_origin(kind), typing.get_args(kind)
    if outer is types.UnionType:
        return any(_is(value, each) for each in inner)
    if not isinstance(value, outer or kind):
        return False
    members = value.values() if outer is dict else value if outer is list else ()
    return all(_is(member, inner[-1]) for member in members)
