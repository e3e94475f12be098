"""What the daemon sees and does not act on: faults, signs against nodes, and the like.

They are tables beside the journal's steps, for the report and for the nodes' scores. An earlier
release leaves them alone. With nothing new to see, they are written every two minutes.
"""

from __future__ import annotations

import contextlib
import math
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.daemon.journal import FILE_NAME, has_table, reading
from slurm_nvl.model.actions import Drain, Plan
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.protocol import Notice
from slurm_nvl.model.reports import fault_in, was_only_cut_off
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import REASON_PREFIX, Node, Snapshot
from slurm_nvl.model.spans import HOUR, MID_SECOND, MINUTE, YEAR
from slurm_nvl.policy import lemons
from slurm_nvl.policy.hanging_racks import PERIOD, Hang, hanging_racks
from slurm_nvl.policy.lemons import Sign
from slurm_nvl.policy.spares.lending import is_test
from slurm_nvl.slurm.backend import Backend

TABLES = """
CREATE TABLE IF NOT EXISTS faults (node TEXT, rack TEXT, at REAL, until REAL, cause TEXT,
    shared INTEGER, jobs TEXT, acting INTEGER);
CREATE TABLE IF NOT EXISTS failed (node TEXT);  -- seen drained or down in its present fault
CREATE TABLE IF NOT EXISTS signs (node TEXT, kind TEXT, user TEXT, at REAL, job TEXT, nodes TEXT,
    PRIMARY KEY (node, kind, user));
CREATE TABLE IF NOT EXISTS spares (hour INTEGER PRIMARY KEY, idle REAL);
CREATE TABLE IF NOT EXISTS unanswered (node TEXT PRIMARY KEY, since REAL);  -- in the roll call
CREATE TABLE IF NOT EXISTS restores (job TEXT, run INTEGER, saved REAL, at REAL,
    PRIMARY KEY (job, run, saved));
CREATE TABLE IF NOT EXISTS hangs (id TEXT PRIMARY KEY, at REAL, user TEXT, racks TEXT, named TEXT);
"""
_KEPT = 2 * YEAR
_REFRESH = 120  # seconds for which scores are used, and idle time is added up, between writes
_LONGEST_PASS = 150  # seconds. A longer gap is a time in which no daemon ran
# Time-outs from a crash until Slurm sets the node down. It looks at its nodes three times in each,
# and a controller that restarts meanwhile does so sooner or later.
_LOST_AFTER, _LOST_SOONEST, _LOST_LATEST = 4 / 3, 1 / 2, 3
_MOST_EXCLUDED, _LARGEST_FAILED_JOB = 8, 64  # nodes, past which a job says nothing of any one


class Fault(NamedTuple):
    node: str
    rack: str
    at: float  # the first sign of it
    until: float | None  # when the node was seen sound again
    cause: str
    shared: bool  # its whole rack had it
    jobs: str  # those that ran on the node, each as HANDLE:NODES
    acting: bool  # the daemon was neither paused nor only observing


class Restore(NamedTuple):
    """A job's own word that it has started again from its kept folder."""

    job: str  # its handle
    run: int  # the start of its run
    saved: float  # when it had saved those files
    at: float  # when the daemon saw this


class Records(NamedTuple):
    faults: list[Fault]
    signs: list[Sign]  # those of the faults too
    spares: list[tuple[int, float]]  # by the hour: idle node-seconds


def read_records(path: Path) -> Records:
    """Return the journal's records. Nothing is changed, so this may run beside the daemon."""
    with reading(path) as database:
        if not has_table(database, "spares"):
            return Records([], [], [])
        return _read(database)


def read_restores(path: Path) -> list[Restore]:
    with reading(path) as database:
        if not has_table(database, "restores"):
            return []
        return [Restore(*row) for row in database.execute("SELECT * FROM restores ORDER BY at")]


def _read(database: sqlite3.Connection) -> Records:
    faults = [Fault(*row) for row in database.execute("SELECT * FROM faults ORDER BY at")]
    signs = [
        Sign(fault.node, lemons.FAULT, fault.at, detail=fault.cause, until=fault.until or 0)
        for fault in faults
        if not fault.shared
    ]
    for node, kind, user, at, job, nodes in database.execute("SELECT * FROM signs").fetchall():
        signs.append(Sign(node, kind, at, user, job, frozenset(expand(nodes))))
    return Records(faults, signs, database.execute("SELECT * FROM spares").fetchall())


class Recorder:
    def __init__(self, folder: Path, config: Config) -> None:
        self._path, self._config = folder / FILE_NAME, config
        self._written: dict[str, bool] | None = None  # by faulty node: it was drained or down
        self._counted: set[tuple[str, str]] = set()  # the kind of each sign, and its job
        self._unanswered: set[str] | None = None  # as last written
        self._last_pass, self._due = 0.0, -math.inf
        self._idle = 0.0
        self._slurmd_timeout = 0  # seconds, asked for once Slurm has lost a node
        self.risks: Mapping[str, float] = {}
        self.alerts: dict[str, str] = {}  # about racks in which jobs keep hanging

    def load_risks(self, snapshot: Snapshot) -> None:
        """Set `risks` from the journal. There are none for a user who may not read it."""
        with contextlib.suppress(FileError):
            self._score(snapshot, read_records(self._path))

    def observe(
        self, snapshot: Snapshot, plan: Plan, slurm: Backend, unanswered: Mapping[str, float] | None
    ) -> None:
        """Record what a pass saw, after its steps. A failed write is tried again at the next."""
        self._add_idle_time(snapshot)
        causes = {n.name: cause for n in snapshot.nodes.values() if (cause := _cause(n))}
        for step in plan.actions:
            if isinstance(step, Drain) and step.reason.startswith(REASON_PREFIX):
                causes[step.node.name] = step.reason.removeprefix(REASON_PREFIX)
        causes = {name: cause for name, cause in causes.items() if name in snapshot.rack_of}
        signs = list(self._signs(snapshot))
        new = [sign for sign in signs if (sign.kind, sign.detail) not in self._counted]
        due = snapshot.now >= self._due
        faulty = {name: snapshot.nodes[name].failed for name in causes}
        absent = None if unanswered is None else set(unanswered)
        restores = [
            Restore(job.handle, job.started, job.request.at, snapshot.now)
            for job in snapshot.jobs.values()
            if job.request and job.request.kind is Notice.RESTORED
        ]
        hangs = list(_hangs(snapshot))
        is_news = new or restores or hangs or faulty != self._written or absent != self._unanswered
        if not (due or is_news):
            return
        if not self._slurmd_timeout and any(snapshot.nodes[name].lost for name in causes):
            with contextlib.suppress(SlurmError, ValueError):
                self._slurmd_timeout = int(slurm.setting("SlurmdTimeout").removesuffix(" sec"))
        try:
            with self._writing() as database:
                if unanswered is not None and absent != self._unanswered:
                    _record_unanswered(unanswered, database)
                ended, still_open = _end_faults(causes.keys(), snapshot, database)
                begun = {name: causes[name] for name in sorted(causes.keys() - still_open)}
                self._begin_faults(begun, snapshot, database)
                _mark_shared_faults(snapshot, database)
                rows = [(s.node, s.kind, s.user, s.at, s.detail, fold(s.nodes)) for s in new]
                database.executemany("INSERT OR REPLACE INTO signs VALUES (?, ?, ?, ?, ?, ?)", rows)
                database.executemany("INSERT OR IGNORE INTO restores VALUES (?, ?, ?, ?)", restores)
                database.executemany("INSERT OR IGNORE INTO hangs VALUES (?, ?, ?, ?, ?)", hangs)
                if due or hangs:
                    self.alerts = _hanging_racks(snapshot, database)
                if due:
                    self._record_idle_time(snapshot.now, database)
                if due or ended or begun:
                    self._score(snapshot, _read(database))
        except sqlite3.Error:
            return
        self._unanswered = absent
        self._counted = {(sign.kind, sign.detail) for sign in signs}
        if due:
            self._idle, self._due = 0, snapshot.now + _REFRESH
        # Each pass looks again while a rack may be about to close, or a faulty node is unheard.
        racks = {snapshot.rack_of[name].name for name in causes if snapshot.nodes[name].in_service}
        unsettled = racks - snapshot.reservations.closed.keys() or still_open - causes.keys()
        self._written = None if unsettled else faulty

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction. It hardly waits for a reader, as a recovery's pass comes first."""
        address = f"{self._path.absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(address, timeout=0.05, uri=True)) as database:
            database.executescript(TABLES)
            with database:
                yield database

    def _begin_faults(
        self, causes: Mapping[str, str], snapshot: Snapshot, database: sqlite3.Connection
    ) -> None:
        now = snapshot.now
        acting = not self._config.daemon.observe_only and snapshot.reservations.pause is None
        for name, cause in causes.items():
            node, silence = snapshot.nodes[name], snapshot.silences.get(name)
            at = min(now, node.since + MID_SECOND) if node.failed and node.since else now
            if silence:
                at = min(at, now - silence.seconds - silence.seconds_before)
            elif node.lost:
                at = self._crashed_at(name, at, database)
            jobs = " ".join(f"{j.handle}:{len(j.nodes)}" for j in snapshot.occupants.get(name, ()))
            row = Fault(name, snapshot.rack_of[name].name, at, None, cause, False, jobs, acting)
            database.execute("INSERT INTO faults VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def _crashed_at(self, name: str, lost_at: float, database: sqlite3.Connection) -> float:
        """Return when a node that Slurm has lost first missed the roll call, or else an estimate.

        One that had missed it for far longer only lacked a watcher.
        """
        timeout = self._slurmd_timeout
        row = database.execute("SELECT since FROM unanswered WHERE node = ?", [name]).fetchone()
        if row and _LOST_SOONEST * timeout <= lost_at - row[0] <= _LOST_LATEST * timeout:
            return float(row[0])
        return lost_at - _LOST_AFTER * timeout

    def _signs(self, snapshot: Snapshot) -> Iterator[Sign]:
        for job in snapshot.jobs.values():
            if not (job.excluded or job.request or job.state == "FAILED"):
                continue
            found: dict[str, frozenset[str]] = {}
            if 0 < len(job.excluded) <= _MOST_EXCLUDED:
                found[lemons.EXCLUDED] = job.excluded
            if job.request and job.request.node in job.nodes:
                found[lemons.NAMED] = frozenset({job.request.node})
            if job.state == "FAILED" and len(job.nodes) <= _LARGEST_FAILED_JOB:
                found[lemons.FAILED_JOB] = frozenset() if is_test(job, self._config) else job.nodes
            for kind, nodes in found.items():
                for node in nodes & snapshot.rack_of.keys():
                    yield Sign(node, kind, snapshot.now, job.user, job.id, nodes)

    def _add_idle_time(self, snapshot: Snapshot) -> None:
        gap, self._last_pass = snapshot.now - self._last_pass, snapshot.now
        if gap > _LONGEST_PASS:  # as under cron, where each run stands for a minute
            gap = MINUTE
        if gap > 0:
            self._idle += gap * len(snapshot.reservations.spare_nodes - snapshot.occupants.keys())

    def _record_idle_time(self, now: float, database: sqlite3.Connection) -> None:
        database.execute(
            "INSERT INTO spares VALUES (?1, ?2) ON CONFLICT (hour) DO UPDATE SET idle = idle + ?2",
            (int(now // HOUR * HOUR), self._idle),
        )
        database.execute("DELETE FROM faults WHERE until < ?", [now - _KEPT])
        database.execute("DELETE FROM restores WHERE at < ?", [now - _KEPT])
        database.execute("DELETE FROM spares WHERE hour < ?", [now - _KEPT])
        database.execute(
            "DELETE FROM signs WHERE at < ?", [now - 4 * self._config.lemons.half_life]
        )

    def _score(self, snapshot: Snapshot, records: Records) -> None:
        settings = self._config.lemons
        if settings.placement:
            scores = lemons.score_nodes(records.signs, snapshot.now, settings, len(snapshot.nodes))
            self.risks = {each.node: each.score for each in scores}


def _hangs(snapshot: Snapshot) -> Iterator[tuple[str, float, str, str, str]]:
    """Yield a row for each job that says that it has stalled."""
    for job in snapshot.jobs.values():
        if job.request and job.request.kind is Cause.STALL and job.state == "RUNNING":
            rack_of = {n: snapshot.rack_of[n].name for n in job.nodes & snapshot.rack_of.keys()}
            racks, node = " ".join(sorted(set(rack_of.values()))), job.request.node
            key = f"{job.handle} {job.request.run} {node}"
            yield key, snapshot.now, job.user, racks, rack_of.get(node, "")


def _hanging_racks(snapshot: Snapshot, database: sqlite3.Connection) -> dict[str, str]:
    database.execute("DELETE FROM hangs WHERE at < ?", [snapshot.now - PERIOD])
    rows = database.execute("SELECT at, user, racks, named FROM hangs").fetchall()
    hangs = [Hang(at, user, frozenset(racks.split()), named) for at, user, racks, named in rows]
    return {
        f"hangs {rack}": f"jobs keep hanging in rack {rack}: {count} hangs of the last week point "
        "at it, so check its NVLink switch trays"
        for rack, count in hanging_racks(hangs, len(snapshot.racks)).items()
    }


def _record_unanswered(unanswered: Mapping[str, float], database: sqlite3.Connection) -> None:
    """Store who misses the roll call. The time that an earlier run of the daemon stored stays."""
    stored = {row[0] for row in database.execute("SELECT node FROM unanswered")}
    database.executemany("DELETE FROM unanswered WHERE node = ?", zip(stored - unanswered.keys()))
    database.executemany("INSERT OR IGNORE INTO unanswered VALUES (?, ?)", unanswered.items())


def _end_faults(
    faulty: Set[str], snapshot: Snapshot, database: sqlite3.Connection
) -> tuple[set[str], set[str]]:
    """Close the faults that are over. Return their nodes, and the nodes whose faults go on.

    A node that is back in service has ended its fault, even if it has a new one by now.
    """
    was_open = {row[0] for row in database.execute("SELECT node FROM faults WHERE until ISNULL")}
    had_failed = {row[0] for row in database.execute("SELECT node FROM failed")}
    nodes = snapshot.nodes
    over = was_open - {n for n in faulty if not (n in had_failed and nodes[n].in_service)}
    ended = {name for name in over if not (name in nodes and nodes[name].unheard)}
    no_faults = (name for name in ended if name in nodes and was_only_cut_off(nodes[name]))
    database.executemany("DELETE FROM faults WHERE node = ? AND until ISNULL", zip(no_faults))
    update = "UPDATE faults SET until = ? WHERE node = ? AND until ISNULL"
    database.executemany(update, [(snapshot.now, name) for name in ended])
    failed = (had_failed - ended) | {name for name in faulty if nodes[name].failed}
    database.executemany("DELETE FROM failed WHERE node = ?", zip(had_failed - failed))
    database.executemany("INSERT INTO failed VALUES (?)", zip(failed - had_failed))
    return ended, was_open - ended


def _mark_shared_faults(snapshot: Snapshot, database: sqlite3.Connection) -> None:
    """Mark a closed rack's commonest fault as shared, while most of its nodes have a fault.

    The few that are left once it is repaired may be their nodes' own.
    """
    open_faults = "rack = ? AND until ISNULL"
    for closure in snapshot.reservations.closed.values():
        rows = database.execute(f"SELECT cause FROM faults WHERE {open_faults}", [closure.rack])
        causes = Counter(cause for (cause,) in rows)
        if closure.by_daemon and causes.total() > len(closure.nodes) / 2:
            update = f"UPDATE faults SET shared = 1 WHERE {open_faults} AND cause = ?"
            database.execute(update, [closure.rack, causes.most_common(1)[0][0]])


def _cause(node: Node) -> str:
    """Return a node's fault. Empty if it is sound, or out for maintenance or power saving."""
    if node.comment and was_only_cut_off(node):
        return ""
    if node.failed and not node.asleep:
        return node.reason.removeprefix(REASON_PREFIX) or "down"
    fault = fault_in(node.comment) if node.comment else None
    return fault.text if fault else ""
