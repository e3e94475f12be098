"""The record of every step, written before the step is taken.

Recoveries keep their state in Slurm, so losing the journal loses history and nothing else.
"""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.files.state import give_to_folder_owner, set_aside
from slurm_nvl.files.text import file_errors
from slurm_nvl.model.actions import Action
from slurm_nvl.model.errors import FileError, JournalError

FILE_NAME = "journal.sqlite"

_VERSION = 1
_KEPT_STEPS = 1_000_000
_NODE_GOES_OUT = {"Drain": True, "NodeOut": True, "Resume": False, "NodeBack": False}
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS steps (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, what TEXT NOT NULL, outcome TEXT
);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    id: int
    at: float
    kind: str
    what: str
    outcome: str | None  # None while the step is being taken


def is_journal(path: Path) -> bool:
    """A pipe is none, and is not read from here."""
    if not path.is_file():
        return False
    with file_errors(path, "read"), open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read_steps(path: Path, since: float = 0, holding: str = "", last: int = -1) -> list[Step]:
    """Oldest first. Nothing is changed, so this may run beside the daemon."""
    query = "SELECT * FROM steps WHERE at >= ? AND instr(what, ?) ORDER BY id DESC LIMIT ?"
    with file_errors(path, "read"), open(path, "rb"):
        address = f"{path.absolute().as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > _VERSION:
                raise FileError(path, "it is from a newer slurm-nvl: upgrade")
            return [Step(*row) for row in database.execute(query, (since, holding, last))][::-1]
    except (sqlite3.Error, TypeError) as error:
        raise FileError(path, f"it is not a whole journal ({error}): copy it again") from None


def node_events(steps: Iterable[Step]) -> list[tuple[float, str, bool]]:
    """When which node went out of service (True) or came back."""
    return [
        (step.at, step.what.split()[1], _NODE_GOES_OUT[step.kind])
        for step in steps
        if step.kind in _NODE_GOES_OUT and step.outcome in ("done", "seen")
    ]


class Journal:
    """For one writer at a time: whoever holds the state directory's lock."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME

    def resume(self) -> None:
        """Check that the journal can be written, and close what a killed run left open."""
        for step in self.steps("outcome IS NULL"):
            _log.warning("the last run ended at: %s; going on from Slurm's state", step.what)
        self._execute("UPDATE steps SET outcome = 'interrupted' WHERE outcome IS NULL")

    def begin(self, action: Action) -> int:
        insert = "INSERT INTO steps (at, kind, what) VALUES (?, ?, ?)"
        _, step = self._execute(insert, time.time(), type(action).__name__, str(action))
        if step % 1000 == 0:
            self._execute("DELETE FROM steps WHERE id <= ?", step - _KEPT_STEPS)
        return step

    def observed(self, node: str, at: float, out: bool) -> None:
        """Not a step of ours: nodes also drain themselves, and administrators resume them."""
        kind, what = ("NodeOut", "is drained") if out else ("NodeBack", "is back in service")
        insert = "INSERT INTO steps (at, kind, what, outcome) VALUES (?, ?, ?, 'seen')"
        self._execute(insert, at, kind, f"node {node} {what}")

    def end(self, step: int, outcome: str) -> None:
        self._execute("UPDATE steps SET outcome = ? WHERE id = ?", ascii(outcome)[1:-1], step)

    def steps(self, where: str = "1") -> list[Step]:
        rows, _ = self._execute(f"SELECT * FROM steps WHERE {where} ORDER BY id")
        return [Step(*row) for row in rows]

    def _execute(self, statement: str, *values: object) -> tuple[list[sqlite3.Row], int]:
        """Opens the file anew each time, so a deleted or replaced one is noticed."""
        try:
            try:
                return self._attempt(statement, values)
            except sqlite3.DatabaseError as error:
                # Its subclasses are about locks, permissions and space. It alone means damage.
                if type(error) is not sqlite3.DatabaseError:
                    raise
                set_aside(self.path, error)
                return self._attempt(statement, values)
        except (sqlite3.Error, OSError) as error:
            raise JournalError(
                f"cannot write {self.path} ({getattr(error, 'strerror', error)}), so no step is "
                "taken: check its owner and the free space, or set daemon.state_dir"
            ) from None

    def _attempt(self, statement: str, values: tuple[object, ...]) -> tuple[list[sqlite3.Row], int]:
        if not self.path.exists():
            self._create()
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > _VERSION:
                raise JournalError(
                    f"{self.path} is from a newer slurm-nvl: upgrade, or move the file away"
                )
            if version < _VERSION:
                database.executescript(_SCHEMA)
            cursor = database.execute(statement, values)
            return cursor.fetchall(), cursor.lastrowid or 0

    def _create(self) -> None:
        self.path.touch(0o600)
        give_to_folder_owner(self.path)
        _log.warning("starting a new journal, %s; open recoveries are read from Slurm", self.path)
