"""Which rows of the journal make sense. SQLite stores any value in any column."""

from __future__ import annotations

import logging
import re
import sqlite3
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from slurm_nvl.files.state import LATEST_TIME
from slurm_nvl.model.errors import HostlistError
from slurm_nvl.model.hostlist import expand

_TIME = f"typeof({{0}}) IN ('integer', 'real') AND {{0}} BETWEEN 0 AND {LATEST_TIME}"
_TIME_OR_NONE, _TEXT = f"({{0}} ISNULL OR {_TIME})", "typeof({0}) = 'text'"
_COUNT = "typeof({0}) = 'integer' AND {0} >= 0"
_JOBS, _NODES = "lists_jobs({0})", "lists_nodes({0})"
# Each table but `steps`, which is too long to go through.
_TABLES = {
    "faults": {_TIME: "at", _TIME_OR_NONE: "until", _TEXT: "node rack cause", _JOBS: "jobs"},
    "signs": {_TIME: "at", _TEXT: "node kind user job", _NODES: "nodes"},
    "spares": {_TIME: "hour idle"},
    "incidents": {_TEXT: "id cause outcome"},
    "counts": {_COUNT: "steps", _TEXT: "kind outcome"},
}
_JOB = re.compile("[^:]+:[0-9]{1,9}")  # with its number of nodes
_log = logging.getLogger(__name__)


def hide_senseless_rows(database: sqlite3.Connection, path: Path) -> None:
    """Hide invalid rows from this connection, and log that. The file is not changed."""
    database.create_function("lists_jobs", 1, _lists_jobs)
    database.create_function("lists_nodes", 1, lists_nodes)
    present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    for table in present.intersection(_TABLES):
        tests = _TABLES[table].items()
        sound = " AND ".join(test.format(name) for test, names in tests for name in names.split())
        if database.execute(f"SELECT 1 FROM {table} WHERE NOT ({sound}) LIMIT 1").fetchall():
            say_left_out(path, table)
            database.execute(
                f"CREATE TEMP VIEW {table} AS SELECT * FROM main.{table} WHERE {sound}"
            )


def is_a_step(row: Sequence[object]) -> bool:
    _, at, kind, what, outcome, *later = row
    is_time = isinstance(at, int | float) and 0 <= at <= LATEST_TIME
    are_texts = all(isinstance(text, str) for text in (kind, what, outcome or "", *later))
    return is_time and are_texts and all(map(lists_nodes, later[1:2]))


@lru_cache(4096)
def lists_nodes(value: object) -> bool:
    try:
        return isinstance(value, str) and expand(value) is not None
    except HostlistError:
        return False


def _lists_jobs(value: object) -> bool:
    return isinstance(value, str) and all(map(_JOB.fullmatch, value.split()))


@cache  # so a daemon says it once
def say_left_out(path: Path, table: str) -> None:
    _log.warning("%s: rows of its table %s make no sense, and are left out", path, table)
