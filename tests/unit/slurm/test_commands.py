"""What is asked of Slurm's commands, and how their output is read."""

import sys

import pytest

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.slurm import output
from slurm_nvl.slurm.commands import CommandBackend
from slurm_nvl.slurm.output import RecordReader


def names_and_weights():
    return CommandBackend()._read(RecordReader(("NodeList", "Weight"), dict), "sinfo")


@pytest.mark.parametrize("tag", ["nvl-restart=5:stall:7:", "nvl-exited=5"])
def test_a_tag_counts_only_for_the_run_that_it_names(tag):
    row = dict.fromkeys(output.JOB_FIELDS, "") | {"JobID": "1", "PriorityLong": "1"}
    runs = [output.job(row | {"Comment": f"{tag} mine", "StartTime": at}) for at in "56"]
    said = [(bool(job.request or job.died), job.own_comment) for job in runs]
    assert said == [(True, "mine"), (False, "mine")]


def test_a_node_list_that_cannot_be_read_costs_only_its_own_job():
    row = dict.fromkeys(output.JOB_FIELDS, "") | {"JobID": "1", "PriorityLong": "1"}
    found = output.job(row | {"ExcNodes": "block{a}", "ReqNodes": "n1*2"})
    assert (bool(found.required), found.plainly_constrained) == (True, False)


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
    assert names_and_weights() == [{"NodeList": "a01", "Weight": "1"}]
    monkeypatch.setenv("LOST", lost)
    with pytest.raises(SlurmError, match=message):
        names_and_weights()
