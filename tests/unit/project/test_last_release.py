"""What commit 96fa89e stored still opens whole."""

import dataclasses
import json
import shutil
import sqlite3
from types import SimpleNamespace

import pytest

from released import STORED_V2
from slurm_nvl.agent.checker import Record
from slurm_nvl.config import load_config
from slurm_nvl.daemon.alerts import Alerter
from slurm_nvl.daemon.journal import Journal, read_incidents, read_steps
from slurm_nvl.daemon.lease import Lease
from slurm_nvl.daemon.metrics import Exporter
from slurm_nvl.daemon.records import read_records
from slurm_nvl.files.state import StateFile
from slurm_nvl.ledger.past_incidents import from_journal
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.history import History
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.progress_record import ProgressRecord
from slurm_nvl.model.protocol import JobRequest, read_comment
from slurm_nvl.model.reports import report_in
from slurm_nvl.model.settings import AlertSettings, DaemonSettings
from slurm_nvl.slurm import output
from snapshots import nodes, snapshot


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(STORED_V2, tmp_path / "stored")
    database = sqlite3.connect(folder / "journal.sqlite")
    database.executescript((folder / "journal.sql").read_text())
    database.close()
    return folder


def text_of(name):
    return (STORED_V2 / name).read_text().strip()


def rows_of(folder, table):
    database = sqlite3.connect(folder / "journal.sqlite")
    rows = database.execute(f"SELECT * FROM {table}").fetchall()
    database.close()
    return rows


@pytest.mark.parametrize(
    ("name", "kind"),
    [("history.json", History), ("state.json", Record), ("progress.json", ProgressRecord)],
)
def test_state_files_open_whole(stored, name, kind):
    fields = json.loads(text_of(name))
    del fields["format"]
    assert dataclasses.asdict(StateFile(stored / name, kind).load()).items() >= fields.items()


def test_the_journal_and_its_tables_outlast_a_start_of_the_daemon(stored):
    steps, faults, spares = (rows_of(stored, table) for table in ("steps", "faults", "spares"))
    journal = Journal(stored)
    journal.resume()
    records = read_records(stored / "journal.sqlite")
    assert [dataclasses.astuple(step) for step in journal.steps()] == steps
    assert (records.faults, records.spares) == (faults, spares)
    assert [fault.node for fault in records.faults] == ["r02n02", "r02n08"]


def test_counts_go_on(stored):
    (stored / "own.yaml").write_text(f"daemon: {{state_dir: {stored}}}")
    text = Exporter(load_config(stored / "own.yaml")).text(snapshot())
    assert b'nvl_steps_total{action="Drain",outcome="done"} 2.0' in text


def test_an_alert_that_was_sent_is_not_sent_again(stored):
    sent = json.loads(text_of("alerts.json"))
    alerter = Alerter(AlertSettings(command=f"touch {stored}/sent", gather=0), stored)
    assert not alerter.update(dict.fromkeys(sent["keys"], "text"), sent["at"] + 3600)
    assert json.loads((stored / "alerts.json").read_text())["at"] == sent["at"]


def test_a_lease_still_names_its_holder(stored):
    clock = SimpleNamespace(time=lambda: 1798874160)
    assert Lease(stored, 15, clock).holder() == (1, "ctl1", 1798874184.6286697)


def test_a_jobs_marks_and_tag_are_read_and_written_as_they_were():
    marks = Marks.parse(comment := text_of("admin-comment.txt"))
    assert (marks.standby, marks.swaps.left, str(marks)) == (1, ("r02n02",), comment)
    request, _ = read_comment(tag := text_of("job-comment.txt"))
    assert request == JobRequest(marks.swaps.began, Cause.OWNER, 1798874154, "r02n03")
    assert str(request) == tag
    assert report_in(text_of("node-comment.txt")) == "Xid 79"


def test_so_are_the_reservations():
    listed = (STORED_V2 / "reservations.txt").read_text()
    held = output.reservations(listed)
    fence, closure = held.fences["3"], held.closed["r03"]
    assert (fence.failed, fence.limit, held.guard.jobs) == ({"r02n08"}, 43200, {"3"})
    assert (closure.why, closure.nodes) == ("by root: firmware 1.2", nodes("r03n[01-18]"))
    assert all(f" Comment={each.comment}\n" in listed for each in (fence, closure, held.guard))


def test_the_config_opens():
    config = load_config(STORED_V2 / "nvl.yaml")
    assert sorted(config.partitions) == ["batch", "interactive", "preemptible"]
    assert (config.alerts.command, config.metrics.file) == ("/bin/true", "/tmp/nvl.prom")


def test_so_does_one_with_a_setting_that_has_gone(tmp_path):
    (tmp_path / "nvl.yaml").write_text("daemon: {start_from_hook: false, wake_port: 7}")
    assert load_config(tmp_path / "nvl.yaml").daemon == DaemonSettings(wake_port=7)


def test_the_report_infers_the_causes_and_outcomes_that_the_journal_lacks(stored):
    path = stored / "journal.sqlite"
    steps, faults = read_steps(path), read_records(path).faults
    found = from_journal(steps, read_incidents(path), faults, steps[-1].at)
    assert [(each.kind, each.nodes, each.outcome) for each in found] == [
        ("node-fault", ["r02n02"], "swapped"),
        ("stall", [], "restarted"),
        ("node-fault", ["r02n08"], "under-way"),
    ]
