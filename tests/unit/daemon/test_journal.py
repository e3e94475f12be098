"""The journal: kills, damage, and other versions."""

import sqlite3

import pytest

from released import STORED_V1
from slurm_nvl.daemon import journal, journal_v1
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.model import actions
from slurm_nvl.model.actions import Requeue
from slurm_nvl.model.errors import JournalError
from slurm_nvl.slurm.executor import execute
from snapshots import fence, job, nodes, snapshot


def test_an_unknown_action_is_an_error_before_anything_is_journalled(tmp_path):
    with pytest.raises(TypeError, match="not an action"):
        execute("reboot everything", slurm=None)
    with pytest.raises(TypeError, match="not an action"):
        journal.Journal(tmp_path).begin("reboot everything")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def version_1(tmp_path):
    database = sqlite3.connect(tmp_path / journal.FILE_NAME)
    database.executescript((STORED_V1 / "journal.sql").read_text())
    database.close()
    return tmp_path / journal.FILE_NAME


def test_a_journal_of_version_1_reads_the_same_before_and_after_its_migration(version_1):
    stored = version_1.read_bytes()
    before = journal.read_steps(version_1)
    assert version_1.read_bytes() == stored
    journal.Journal(version_1.parent).resume()
    assert journal.read_steps(version_1) == before
    assert sqlite3.connect(version_1).execute("PRAGMA user_version").fetchone() == (2,)
    assert [(s.job, s.node, s.serves) for s in before[24:28]] == [
        ("", "r01n01", ""),
        ("4", "r01n[02-17]", ""),
        ("3_0", "r01n01", ""),
        ("6_5", "", "3_0"),
    ]
    assert all(step.job or step.node for step in before)
    assert [step.id for step in journal.read_steps(version_1, job="3_0")] == [27, 28, 31, 32]
    assert [step.id for step in journal.read_steps(version_1, node="r03n02", last=2)] == [38, 40]


def test_a_migration_that_is_cut_short_leaves_version_1_whole(version_1, monkeypatch):
    before, real, calls = journal.read_steps(version_1), journal_v1.columns_in, iter(range(50))
    with monkeypatch.context() as patch:
        patch.setattr(journal_v1, "columns_in", lambda *step: (next(calls), real(*step))[1])
        with pytest.raises(journal.JournalError):
            journal.Journal(version_1.parent).resume()
    assert sqlite3.connect(version_1).execute("PRAGMA user_version").fetchone() == (1,)
    assert journal.Journal(version_1.parent).steps() == before


def test_the_migration_finds_the_subject_of_every_kind_of_step():
    node, hit, held = snapshot().nodes["a01"], job(7), fence(7, "a[01-02]")
    for action in (
        *(kind(node) for kind in (actions.SetDown, actions.ClearReport, actions.Resume)),
        actions.Drain(node, "nvl: job 3 failed"),
        actions.Repair(node, "true"),
        actions.Trip("too many"),
        actions.SetFence(held, True),
        actions.DropFence(held, hit, "it is running"),
        actions.SetSpares(frozenset(), False),
        actions.Release(hit),
        actions.Assign(hit, "", hit.marks),
        actions.Tell(hit, "sorry"),
        actions.Warn(hit, "USR1", "both"),
    ):
        found, subject = (
            journal_v1.columns_in(type(action).__name__, str(action)),
            actions.subject_of(action),
        )
        assert (found["job"], nodes(found["node"])) == (subject.job, subject.nodes), action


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
