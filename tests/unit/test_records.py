"""What is stored in Slurm and in the journal."""

import sqlite3
import sys

import pytest

from slurm_nvl.daemon.executor import execute
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.files.state import StateFile
from slurm_nvl.model.actions import Drain, Requeue
from slurm_nvl.model.errors import JournalError, Outdated, SlurmError
from slurm_nvl.model.fence import read_fence
from slurm_nvl.model.history import History
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reports import report_in, with_report, without_report
from slurm_nvl.model.snapshot import Node
from slurm_nvl.slurm import output
from slurm_nvl.slurm.commands import CommandBackend
from snapshots import fence, job, snapshot


def test_marks_keep_their_stored_form_and_the_sites_text():
    stored = "ticket 7 nvl:segment=16,restarts=2,moved=99,priority=5,borrow,home=a%2Cb (nvl: hi, x)"
    marks = Marks.parse(stored)
    assert marks == Marks(
        16,
        borrow=True,
        restarts=2,
        moved=99,
        home="a,b",
        priority=5,
        note="hi, x",
        site_text="ticket 7",
    )
    assert str(marks) == stored
    assert Marks.parse("nvl:segment=² later").segment == 0


def test_fence_keeps_its_stored_form():
    ours = fence(7, "a[02-03]", "a[01-02]", "a01")
    assert ours.comment == "origin=a[01-02]&since=999999&cause=a01"
    line = "StartTime=1 EndTime=1000100 Nodes=a[02-03] Flags=FLEX Users=ada Comment="
    found = output.reservations(
        f"ReservationName=nvl-fence-7 {line}{ours.comment}\n"
        f"ReservationName=nvl-fence-8 {line}Nodes=b1 by the site\n"
        "ReservationName=licences StartTime=1 EndTime=2 Nodes=(null) Flags= Users=ada\n"
    )
    assert found.fences == {"7": ours}
    assert {name: len(item.nodes) for name, item in found.foreign.items()} == {
        "nvl-fence-8": 2,
        "licences": 0,
    }


@pytest.mark.parametrize("comment", ["", "bay 7 [top]"])
def test_report_leaves_the_sites_comment_whole(comment):
    reported = with_report(with_report(comment, "Xid 48"), "Xid 79]\n")
    assert (report_in(reported), without_report(reported)) == ("Xid 79", comment)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("its end", "last record is cut short"), ("a column", "1 values for 2 columns")],
)
def test_output_cut_short_is_an_error(tmp_path, monkeypatch, lost, message):
    """A stand-in for sinfo prints two records in the format asked for, the second one damaged."""
    (tmp_path / "sinfo").write_text(
        f"""#!{sys.executable}
import os, sys
between, after = (column.split(":")[1] for column in sys.argv[-1].split(","))
second = {{"its end": f"a02{{between}}2", "a column": f"a02{{after}}"}}.get(os.environ["LOST"], "")
print(f"a01{{between}}1{{after}}\\n{{second}}")
"""
    )
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LOST", "nothing")
    assert CommandBackend().weights() == {"a01": "1"}
    monkeypatch.setenv("LOST", lost)
    with pytest.raises(SlurmError, match=message):
        CommandBackend().weights()


def test_drain_reads_the_reason_again_before_it_writes():
    class DrainedMeanwhile:
        def node(self, name):
            return Node(name, frozenset({"drain"}), reason="firmware")

    with pytest.raises(Outdated, match="firmware"):
        execute(Drain(snapshot().nodes["a01"], "nvl: Xid 79"), DrainedMeanwhile())


def test_journal_closes_what_a_killed_run_left_open(tmp_path):
    journal = Journal(tmp_path)
    journal.end(journal.begin(Requeue(job(1), "a")), "done")
    journal.begin(Requeue(job(2), "b"))
    Journal(tmp_path).resume()
    assert [(step.what, step.outcome) for step in journal.steps()] == [
        ("requeue job 1: a", "done"),
        ("requeue job 2: b", "interrupted"),
    ]
    assert journal.path.stat().st_mode & 0o777 == 0o600


def test_corrupt_journal_is_kept_aside(tmp_path):
    journal = Journal(tmp_path)
    journal.path.write_text("not a database" * 100)
    journal.resume()
    (aside,) = tmp_path.glob("*.corrupt-*")
    assert (aside.read_text(), journal.steps()) == ("not a database" * 100, [])


def test_journal_of_a_later_release_is_not_touched(tmp_path):
    journal = Journal(tmp_path)
    sqlite3.connect(journal.path).execute("PRAGMA user_version = 3")
    before = journal.path.read_bytes()
    with pytest.raises(JournalError, match="newer"):
        journal.resume()
    assert journal.path.read_bytes() == before


def test_what_the_first_release_stored_still_opens(tmp_path):
    (tmp_path / "history.json").write_text(
        '{"complaining": {}, "counted_from": 0, "drains": {"a01": [5]}, "format": 1, '
        '"out": {"a01": 5}, "repaired": [], "returned": {}}'
    )
    history = StateFile(tmp_path / "history.json", History).load()
    assert history == History(drains={"a01": [5]}, out={"a01": 5})
    comment = "theirs nvl:segment=16,restarts=1,moved=7,full-rack,movable (nvl: restarted)"
    assert str(Marks.parse(comment)) == comment
    record = "origin=a[01-02]&since=5&cause=a01"
    old = read_fence("nvl-fence-1", "ada", frozenset(), 9, False, record)
    assert (old.comment, old.serves) == (record, "")
