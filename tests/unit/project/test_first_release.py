"""The commands of commit 6320bfe are still there, and what it stored still opens."""

import json
import shutil
import sqlite3

import pytest

from released import STORED_V1, recorded, surface
from slurm_nvl.agent.checker import Record
from slurm_nvl.cli.main import cli
from slurm_nvl.config import load_config
from slurm_nvl.daemon.alerts import Alerter
from slurm_nvl.daemon.journal import Journal, node_events
from slurm_nvl.daemon.metrics import Exporter
from slurm_nvl.files.state import StateFile
from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reports import report_in
from slurm_nvl.model.settings import AlertSettings
from slurm_nvl.site import conf_block
from slurm_nvl.slurm import output
from slurm_nvl.submit.policy import load_policy
from slurm_nvl.topology import store
from snapshots import snapshot


def test_every_command_option_and_choice_is_there():
    now = surface.commands(cli)
    for line, options in recorded("commands").items():
        offered = {name: set(choices) for name, *choices in map(str.split, now[line])}
        for name, *choices in map(str.split, options):
            assert set(choices) <= offered[name], (line, name)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED_V1, tmp_path / "stored")


@pytest.mark.parametrize(("name", "kind"), [("history.json", History), ("state.json", Record)])
def test_state_files_open_whole(stored, name, kind):
    fields = json.loads((stored / name).read_text())
    del fields["format"]
    assert vars(StateFile(stored / name, kind).load()).items() >= fields.items()


def test_the_record_of_alerts_still_keeps_the_gap(stored):
    sent = json.loads((stored / "alerts.json").read_text())["at"]
    alerter = Alerter(AlertSettings(command="true"), stored)
    assert [alerter.update({"key": "text"}, sent + later) for later in (59, 60)] == [False, True]


def test_counts_go_on(stored):
    (stored / "own.yaml").write_text(f"daemon: {{state_dir: {stored}}}")
    text = Exporter(load_config(stored / "own.yaml")).text(snapshot())
    assert b'nvl_steps_total{action="Assign",outcome="done"} 17.0' in text


def test_the_journal_opens_whole(stored):
    database = sqlite3.connect(stored / "journal.sqlite")
    database.executescript((stored / "journal.sql").read_text())
    rows = database.execute("SELECT * FROM steps").fetchall()
    database.close()
    journal = Journal(stored)
    journal.resume()
    assert [(s.id, s.at, s.kind, s.what, s.outcome) for s in journal.steps()] == rows
    assert [event[1:] for event in node_events(journal.steps())[:3]] == [
        ("r02n05", True),
        ("r02n05", True),
        ("r02n05", False),
    ]


def test_annotations_in_slurm_are_read_and_written_as_they_were():
    comment = (STORED_V1 / "admin-comment.txt").read_text().strip()
    marks = Marks.parse(comment)
    assert (marks.segment, marks.restarts, str(marks)) == (16, 1, comment)
    assert report_in((STORED_V1 / "node-comment.txt").read_text()) == "Xid 79"
    listed = (STORED_V1 / "reservations.txt").read_text()
    held = output.reservations(listed)
    assert held.fences["5"].failed == set(expand("r03n[01-03]"))
    assert f" Comment={held.fences['5'].comment}\n" in listed
    assert (len(held.spare_nodes), held.pause) == (5, "paused by root: upgrade")


def test_files_beside_slurm_conf_open(stored, monkeypatch):
    assert load_config(stored / "nvl.yaml").metrics.file == "/tmp/nvl.prom"
    assert len(store.TopologyFile(stored / "topology.conf").topology().homes) == 54
    compiled = bytes.fromhex((stored / "nvl.yaml.compiled.hex").read_text())
    (stored / "nvl.yaml.compiled").write_bytes(compiled)
    monkeypatch.setenv("SLURM_NVL_CONFIG", str(stored / "nvl.yaml"))
    monkeypatch.setattr("slurm_nvl.config.load_config", None)  # so the compiled copy must serve
    assert load_policy().others.slice == 16
    for change in conf_block.removing(stored):
        change.make()
    assert (stored / "slurm.conf").read_text().split() == [
        "ClusterName=site",
        "TopologyPlugin=topology/tree",
        "SchedulerParameters=bf_continue",
    ]
