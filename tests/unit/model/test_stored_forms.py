"""What is stored in Slurm and in the state files."""

import json

import pytest

from slurm_nvl.files.state import StateFile
from slurm_nvl.model.actions import Drain
from slurm_nvl.model.errors import FileError, Outdated
from slurm_nvl.model.fence import read_fence
from slurm_nvl.model.history import History
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reports import report_in, with_report, without_report
from slurm_nvl.model.snapshot import Node
from slurm_nvl.slurm import output
from slurm_nvl.slurm.executor import execute
from snapshots import fence, snapshot


def test_marks_keep_their_stored_form_and_the_sites_text():
    stored = "ticket 7 nvl:segment=16,restarts=2,moved=99,priority=5,borrow,home=a%2Cb (nvl: hi, x)"
    marks = Marks.parse(stored)
    assert marks == Marks(
        16,
        borrow=True,
        restarts=2,
        admitted=99,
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


def test_drain_reads_the_reason_again_before_it_writes():
    class DrainedMeanwhile:
        def node(self, name):
            return Node(name, frozenset({"drain"}), reason="firmware")

    with pytest.raises(Outdated, match="firmware"):
        execute(Drain(snapshot().nodes["a01"], "nvl: Xid 79"), DrainedMeanwhile())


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


def test_history_outlasts_runs_and_damage(tmp_path):
    file, history = StateFile(tmp_path / "h", History), History({"a": [1]}, {"a": 1})
    file.save(history)
    assert (file.load(), file.path.stat().st_mode & 0o777) == (history, 0o600)
    for damaged in ("{", "[]", '{"format": 1, "drains": {"a": ["x"]}}'):
        file.path.write_text(damaged)
        assert file.load() == History()
    assert len(list(tmp_path.glob("h.corrupt-*"))) == 3
    file.path.write_text('{"format": 2}')
    with pytest.raises(FileError, match="newer"):
        file.load()


@pytest.mark.parametrize("theirs", ["{}", '{"a": {"b": "}"}}\n', ' {"name": "x nvl:borrow y"}'])
def test_marks_go_inside_a_json_object_and_come_out_whole(theirs):
    marks = Marks(16, restarts=2, note="restarted because a[01-02] failed", site_text=theirs)
    stored = json.loads(str(marks))
    assert (stored.pop("nvl")[:5], stored) == (" nvl:", json.loads(theirs))
    assert Marks.parse(str(marks)) == marks
