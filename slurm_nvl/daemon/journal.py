"""The record of every step, written before the step is taken.

Recoveries keep their state in Slurm, so losing the journal loses history and nothing else.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
import sqlite3
import string
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from slurm_nvl.daemon import journal_v1
from slurm_nvl.daemon.journal_rows import hide_senseless_rows, is_a_step, say_left_out
from slurm_nvl.files.state import give_to_folder_owner, set_aside
from slurm_nvl.files.text import file_errors, is_special, refuse_special
from slurm_nvl.model.actions import Action, subject_of
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import FileError, HostlistError, JournalError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.incident import Incident
from slurm_nvl.model.snapshot import Node

FILE_NAME = "journal.sqlite"

_VERSION = 2
_KEPT_STEPS = 1_000_000
_NODE_GOES_OUT = {"Drain": True, "NodeOut": True, "Resume": False, "NodeBack": False}
_TABLE_OF_VERSION_1 = """
CREATE TABLE IF NOT EXISTS steps (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, what TEXT NOT NULL, outcome TEXT
)
"""
_COLUMNS_OF_VERSION_2 = ("job", "node", "incident", "code", "serves")
# Earlier releases leave this table alone, and their incidents are not in it.
_INCIDENTS = "CREATE TABLE IF NOT EXISTS incidents (id TEXT PRIMARY KEY, cause TEXT, outcome TEXT)"
_NAME_OR_RANGE = re.compile(r"(?:[\w.-]|\[[0-9,-]+])+")
# A step's outcome, without the reason that may follow it.
_OUTCOME = "substr({0}.outcome, 1, instr({0}.outcome || ':', ':') - 1)"
_COUNT_STEPS = (
    f"SELECT kind, {_OUTCOME.format('steps')}, count(*) FROM steps WHERE outcome NOTNULL "
)
_COUNT_STEPS += "GROUP BY 1, 2"
# A trigger counts each step as it ends, whichever release takes it. The totals stay when old steps
# are deleted, and reading them costs the same however long the journal is.
_COUNTING = (
    "CREATE TABLE counts (kind TEXT, outcome TEXT, steps INTEGER, PRIMARY KEY (kind, outcome))",
    f"INSERT INTO counts {_COUNT_STEPS}",
    f"""CREATE TRIGGER count_step AFTER UPDATE OF outcome ON steps WHEN old.outcome ISNULL BEGIN
        INSERT OR IGNORE INTO counts VALUES (new.kind, {_OUTCOME.format("new")}, 0);
        UPDATE counts SET steps = steps + 1
            WHERE kind = new.kind AND outcome = {_OUTCOME.format("new")};
    END""",
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    id: int
    at: float
    kind: str  # the action's class
    what: str  # a sentence, for people only
    outcome: str | None  # None while the step is being taken
    job: str = ""  # the job that it was done to, by its name in commands
    node: str = ""  # a node list: the nodes that it was done to, or that its incident blames
    incident: str = ""
    code: str = ""  # the reason code
    serves: str = ""  # the job for whose sake it was done, if that is another one

    def concerns_job(self, name: str) -> bool:
        """Whether the step is about that job. A task also matches by its array or its own id."""
        names = (self.job, self.serves, self.incident.partition("-")[0])
        return bool(self.job) and any(name in (each, each.partition("_")[0]) for each in names)

    def concerns_node(self, name: str) -> bool:
        """Whether the step is on that node, or its sentence names it, alone or within a range.

        `name` may be a node list, of which any node will do.
        """
        wanted = set(expand(name))
        for word in _NAME_OR_RANGE.findall(f"{self.node} {self.what}"):
            with contextlib.suppress(HostlistError):
                if not wanted.isdisjoint(expand(word.rstrip("."))):
                    return True
        return False


class StoredIncident(NamedTuple):
    cause: str  # the value of a Cause, which may be one of a later release
    outcome: str  # an Incident's. Empty until it has closed


def is_journal(path: Path) -> bool:
    """Whether the path is an SQLite file. A pipe is not one, and is left unread."""
    if not path.is_file():
        return False
    with file_errors(path, "read"), open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read_steps(
    path: Path,
    since: float = 0,
    *,
    last: int = -1,
    job: str | None = None,
    node: str | None = None,
    incident: str | None = None,
    in_incidents: bool = False,
) -> list[Step]:
    """Return the matching steps, oldest first. It only reads, so it may run beside the daemon."""
    # The query leaves out most of a large journal, and the exact tests follow. In a node list, only
    # a name's part before its last number is sure to be spelt out.
    stems = {name.rstrip(string.digits) for name in expand(node or "")}
    stem = stems.pop() if len(stems) == 1 else ""
    with reading(path) as database:
        named = "job || ' ' || serves || ' ' || node || ' ' || incident || ' ' || what"
        named = named if _version(database) == _VERSION else "what"
        only = "AND incident != ''" if in_incidents and named != "what" else ""
        query = (
            f"SELECT * FROM steps WHERE (at >= ? OR at < 0) AND instr({named}, ?) "
            f"AND instr({named}, ?) AND instr({named}, ?) {only} ORDER BY id DESC LIMIT ?"
        )
        words = (job or "", stem, incident or "")
        limit = -1 if job or node or incident else last
        # Fetched whole, because the daemon cannot write for as long as a query is open.
        rows = database.execute(query, (since, *words, limit)).fetchall()
        if not all(map(is_a_step, rows)):
            say_left_out(path, "steps")
            rows = list(filter(is_a_step, database.execute(query, (since, *words, -1))))
        steps = (
            step
            for step in map(_step, rows)
            if not job or step.concerns_job(job)
            if not node or step.concerns_node(node)
            if not incident or step.incident == incident
        )
        return list(itertools.islice(steps, last if last >= 0 else None))[::-1]


def read_incidents(path: Path) -> dict[str, StoredIncident]:
    """Return each incident's cause and outcome, by its id. Like read_steps, it changes nothing."""
    with reading(path) as database:
        if not has_table(database, "incidents"):
            return {}
        rows = database.execute("SELECT id, cause, outcome FROM incidents").fetchall()
        return {name: StoredIncident(cause, outcome) for name, cause, outcome in rows}


def count_steps(path: Path) -> dict[tuple[str, str], int]:
    """How many steps of each kind have had each outcome. Like read_steps, it changes nothing."""
    with reading(path) as database:
        if not _version(database):  # the daemon is just making it
            return {}
        rows = database.execute(
            "SELECT * FROM counts" if has_table(database, "counts") else _COUNT_STEPS
        )
        return {(kind, outcome): count for kind, outcome, count in rows.fetchall()}


def node_events(steps: Iterable[Step]) -> list[tuple[float, str, bool]]:
    """Return (time, node, went out) for each drain and return. Steps of version 1 serve too."""
    return [
        (
            step.at,
            step.node or journal_v1.columns_in(step.kind, step.what)["node"],
            _NODE_GOES_OUT[step.kind],
        )
        for step in steps
        if step.kind in _NODE_GOES_OUT and step.outcome in ("done", "seen")
    ]


class Journal:
    """The journal's writer. Only the process with the state directory's lock may use one."""

    def __init__(self, folder: Path, clock: Clock = time) -> None:
        self.path, self._clock = folder / FILE_NAME, clock
        self._taken_over: set[str] | None = None  # the table of that name, once it has been read
        self._last_stored: tuple[str, StoredIncident] | None = None

    def resume(self) -> None:
        """Check that the journal can be written, and close what a killed run left open."""
        self._taken_over = None
        for step in self.steps("outcome IS NULL"):
            _log.warning("the last run ended at: %s; going on from Slurm's state", step.what)
        self._execute("UPDATE steps SET outcome = 'interrupted' WHERE outcome IS NULL")

    def begin(self, action: Action) -> int:
        subject = subject_of(action)
        if action.incident and not action.incident.is_move:
            self._store(action.incident)
        step = self._insert(
            at=self._clock.time(),
            kind=type(action).__name__,
            what=str(action),
            job=subject.job,
            node=fold(subject.nodes),
            incident=action.incident.id if action.incident else "",
            code=action.code.value,
            serves=subject.serves,
        )
        if step % 1000 == 0:
            self._execute("DELETE FROM steps WHERE id <= ?", step - _KEPT_STEPS)
        return step

    def observed(self, node: str, at: float, out: bool) -> None:
        """Record a drain or return that we saw: nodes drain themselves, and people resume them."""
        kind, what = ("NodeOut", "is drained") if out else ("NodeBack", "is back in service")
        self._insert(at=at, kind=kind, what=f"node {node} {what}", outcome="seen", node=node)

    def follow(
        self,
        was_out: Mapping[str, int],
        out: Mapping[str, int],
        nodes: Mapping[str, Node],
        now: float,
    ) -> None:
        """Record what has become of the nodes that we had drained, or have now.

        One whose drain has got another's reason is no longer ours, but is not back until it is in
        service. Those are kept in a table, as the steps are too many to search at each run.
        """
        if self._taken_over is None:
            rows, _ = self._on_taken_over("SELECT node FROM taken_over WHERE typeof(node) = 'text'")
            self._taken_over = {row[0] for row in rows}
        for name in sorted((was_out.keys() ^ out.keys()) | self._taken_over):
            node = nodes.get(name)
            if name in out or (node and node.in_service):
                self.observed(name, out.get(name, now), name in out)
                if name in self._taken_over:
                    self._on_taken_over("DELETE FROM taken_over WHERE node = ?", name)
                    self._taken_over.remove(name)
            elif name not in self._taken_over:
                what = f"node {name} {_why_not_ours(node)}"
                self._on_taken_over("INSERT OR IGNORE INTO taken_over VALUES (?)", name)
                self._insert(at=now, kind="NodeTakenOver", what=what, outcome="seen", node=name)
                self._taken_over.add(name)

    def end(self, step: int, outcome: str) -> None:
        self._execute("UPDATE steps SET outcome = ? WHERE id = ?", ascii(outcome)[1:-1], step)

    def steps(self, where: str = "1") -> list[Step]:
        rows, _ = self._execute(f"SELECT * FROM steps WHERE {where} ORDER BY id")
        return [Step(*row) for row in rows]

    def _store(self, incident: Incident) -> None:
        """Store the incident's cause and outcome, if they have changed.

        A stored cause that blames something is not replaced by JOB_FAILURE, nor by the cause at
        the closing, which is derived from what little is then left in Slurm.
        """
        new = StoredIncident(incident.cause.value, incident.outcome)
        if self._last_stored == (incident.id, new):
            return
        self._execute(_INCIDENTS)
        _, row = self._execute(
            "INSERT INTO incidents VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET outcome = ?3,"
            " cause = CASE WHEN cause = ?4 OR (?2 != ?4 AND ?3 = '') THEN ?2 ELSE cause END",
            *(incident.id, *new, Cause.JOB_FAILURE.value),
        )
        self._last_stored = incident.id, new
        if row > _KEPT_STEPS:
            self._execute("DELETE FROM incidents WHERE rowid <= ?", row - _KEPT_STEPS)

    def _on_taken_over(self, statement: str, *values: str) -> tuple[list[sqlite3.Row], int]:
        self._execute("CREATE TABLE IF NOT EXISTS taken_over (node TEXT PRIMARY KEY)")
        return self._execute(statement, *values)

    def _insert(self, **row: object) -> int:
        insert = f"INSERT INTO steps ({', '.join(row)}) VALUES ({', '.join('?' for _ in row)})"
        return self._execute(insert, *row.values())[1]

    def _execute(self, statement: str, *values: object) -> tuple[list[sqlite3.Row], int]:
        """Run a statement. The file is opened anew, so a deleted or replaced one is noticed."""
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
        for path in filter(is_special, _files_of(self.path)):
            set_aside(path, ValueError("it is not a regular file"))
        if not self.path.exists():
            self._create()
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as database:
            version = _version(database)
            if version > _VERSION:
                raise JournalError(
                    f"{self.path} is from a newer slurm-nvl: upgrade, or move the file away"
                )
            if version < _VERSION:
                _migrate(database)
            if not has_table(database, "counts"):
                _start_counting(database)
            cursor = database.execute(statement, values)
            return cursor.fetchall(), cursor.lastrowid or 0

    def _create(self) -> None:
        self.path.touch(0o600)
        give_to_folder_owner(self.path)
        _log.warning("starting a new journal, %s; open recoveries are read from Slurm", self.path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    for each in _files_of(path):
        refuse_special(each)
    with file_errors(path, "read"), open(path, "rb"):
        address = f"{path.absolute().as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            if _version(database) > _VERSION:
                raise FileError(path, "it is from a newer slurm-nvl: upgrade")
            hide_senseless_rows(database, path)
            yield database
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise FileError(path, f"it is not a whole journal ({error}): copy it again") from None


def _files_of(path: Path) -> list[Path]:
    """The journal, and the files that SQLite looks for beside it."""
    return [path.with_name(path.name + suffix) for suffix in ("", "-journal", "-wal", "-shm")]


def _why_not_ours(node: Node | None) -> str:
    if node is None:
        return "is no longer in Slurm"
    return f"stays out of service, now for someone else's reason: {ascii(node.reason)[1:-1]}"


def has_table(database: sqlite3.Connection, name: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())


def _start_counting(database: sqlite3.Connection) -> None:
    """Add the table of counts. The version stays, so the last release can still use the file."""
    database.execute("BEGIN IMMEDIATE")
    if not has_table(database, "counts"):  # or else another process has just done it
        for statement in _COUNTING:
            database.execute(statement)
    database.execute("COMMIT")


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _step(row: Sequence[Any]) -> Step:
    number, at, kind, what, outcome, *later = row
    if later:
        return Step(*row)
    return Step(number, at, kind, what, outcome, **journal_v1.columns_in(kind, what))


def _migrate(database: sqlite3.Connection) -> None:
    """Upgrade an empty or version 1 file, in one transaction, so a kill leaves the old version."""
    database.execute("BEGIN IMMEDIATE")
    if _version(database) < _VERSION:  # or else another process has just done it
        database.execute(_TABLE_OF_VERSION_1)
        for column in _COLUMNS_OF_VERSION_2:
            database.execute(f"ALTER TABLE steps ADD COLUMN {column} TEXT NOT NULL DEFAULT ''")
        database.create_function(
            "column_in", 3, lambda kind, what, name: journal_v1.columns_in(kind, what)[name]
        )
        database.execute(
            "UPDATE steps SET job = column_in(kind, what, 'job'), "
            "node = column_in(kind, what, 'node'), serves = column_in(kind, what, 'serves')"
        )
        database.execute(f"PRAGMA user_version = {_VERSION}")
    database.execute("COMMIT")
