"""Files of the wrong kind, and values that make no sense, in the daemon's folders."""

import contextlib
import json
import os
import signal
import sqlite3
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.memory import Site
from slurm_nvl.cli.main import cli
from slurm_nvl.daemon.lease import Lease
from slurm_nvl.files import text
from slurm_nvl.ledger import gather
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.slurm.commands import CommandBackend

COMMANDS = (["events", "-n0"], ["report"], ["status"], ["metrics"])
FENCE = {"at": 1, "user": "", "overlap": False, "comment": "", "drains": {}}
NONSENSE = (1e300, -1e300, float("inf"), "soon", b"\xff", 2**62)


@pytest.fixture(autouse=True)
def no_hang():
    def fail(*_):
        pytest.fail("it hangs")

    before = signal.signal(signal.SIGALRM, fail)
    signal.alarm(60)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """It has had a recovery, and the commands see it."""

    def no_accounting(*_):
        raise SlurmError("there is no accounting")

    site = Site(tmp_path / "state")
    site.run_for(2)
    site.report(min(site.start(4, excluded=frozenset({"r03n01"})).nodes))
    site.run_for(30)
    (tmp_path / "nvl.yaml").write_text(f"daemon: {{state_dir: {tmp_path / 'state'}}}\n")
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(tmp_path / "nvl.yaml"))
    for name in ("snapshot", "topology"):
        monkeypatch.setattr(CommandBackend, name, staticmethod(getattr(site.slurm, name)))
    monkeypatch.setattr(CommandBackend, "settings", lambda _: {})
    monkeypatch.setattr(gather, "read_runs", no_accounting)
    monkeypatch.setattr(gather.time, "time", site.time)
    return site


def state(site, name):
    return Path(site.config.daemon.state_dir, name)


def said_by_the_commands(site, caplog):
    site.daemon().preview()  # which reads what `why` does
    said = ""
    for command in COMMANDS:
        try:
            said += CliRunner().invoke(cli, command, catch_exceptions=False).output
        except FileError as error:  # which the program prints
            said += str(error)
    return said + caplog.text


def still_recovers(site, lease=None):
    job = site.start(4)
    site.report(min(job.nodes))
    site.run_for(30, lease)
    return site.job(job.id).state == "RUNNING" and min(job.nodes) not in site.job(job.id).nodes


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
@pytest.mark.parametrize("name", ["journal.sqlite", "journal.sqlite-journal", "history.json"])
def test_a_pipe_or_a_folder_is_named_and_stops_no_daemon(site, caplog, name, make):
    (path := state(site, name)).unlink(missing_ok=True)
    make(path)
    caplog.clear()
    assert str(path) in said_by_the_commands(site, caplog)
    assert still_recovers(site) and list(path.parent.glob(f"{name}.corrupt-*"))


@pytest.mark.parametrize("name", ["counts.json", "alerts.json", "heartbeat"])
def test_nor_does_one_in_place_of_a_lesser_file(site, caplog, name):
    state(site, name).unlink(missing_ok=True)
    os.mkfifo(state(site, name))
    said_by_the_commands(site, caplog)
    assert still_recovers(site)


COLUMNS = {
    "steps": ("at",),
    "faults": ("at", "until", "jobs"),
    "signs": ("at",),
    "spares": ("hour", "idle"),
}


def spoil(site, table, column, value):
    with contextlib.closing(sqlite3.connect(state(site, "journal.sqlite"))) as database, database:
        row = f"rowid = (SELECT max(rowid) FROM {table})"
        return database.execute(f"UPDATE {table} SET {column} = ? WHERE {row}", [value]).rowcount


@pytest.mark.parametrize("value", NONSENSE)
@pytest.mark.parametrize("table", COLUMNS)
def test_a_row_that_makes_no_sense_is_named_and_left_out(site, caplog, table, value):
    for column in COLUMNS[table]:
        if column != "hour" or isinstance(value, int):  # which SQLite itself keeps whole
            assert spoil(site, table, column, value) == 1
    said = said_by_the_commands(site, caplog)
    assert f"{state(site, 'journal.sqlite')}: rows of its table {table}" in said
    assert "requeue job" in said


@pytest.mark.parametrize(
    "fields",
    [
        *({"out": {"r01n01": at}} for at in (10**400, 2**62, -1, 1e300, float("nan"), "soon")),
        {"refused_fences": {"1": []}},
        {"unsaved": {"1": FENCE | {"nodes": "["}}},
    ],
)
def test_a_history_that_makes_no_sense_is_named_and_set_aside(site, caplog, fields):
    (path := state(site, "history.json")).write_text(json.dumps({"format": 1, **fields}))
    assert str(path) in said_by_the_commands(site, caplog)
    assert still_recovers(site) and list(path.parent.glob("history.json.corrupt-*"))


def holding(words):
    return lambda path: path.write_bytes(words)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *((name, holding(b"")) for name in ("lease.1.bak2", "lease.007", "lease.-1", "lease.x1")),
        *(("lease.7", holding(b"other " + at)) for at in (b"inf", b"nan", b"1e300", b"\xff")),
        *((name, make) for name in ("lease.7", "draft.here") for make in (os.mkfifo, os.mkdir)),
        ("lease.7", lambda path: path.symlink_to("nowhere")),
    ],
)
def test_nothing_beside_the_lease_keeps_a_daemon_out(tmp_path, caplog, name, make):
    site, shared = Site(tmp_path / "state"), tmp_path / "shared"
    shared.mkdir()
    make(shared / name)
    lease = Lease(shared, 15, site, "here")
    assert still_recovers(site, lease) and lease.holder().host == "here"
    assert (str(shared / name) in caplog.text) == (name in ("lease.7", "draft.here"))


def test_a_pipe_is_read_as_text_only_if_something_writes_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_PIPE_WAIT", 0.05)
    os.mkfifo(path := tmp_path / "nvl.yaml")
    with pytest.raises(FileError, match=r"nvl\.yaml.*nothing writes"):
        text.read_text(path)
    with os.popen("sleep 0.3; echo late") as slow:
        assert text.read_text(Path(f"/dev/fd/{slow.fileno()}")) == "late\n"
