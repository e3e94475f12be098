"""What is asked of Slurm's commands, and how their output is read."""

import sys

import pytest

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.slurm import output
from slurm_nvl.slurm.commands import CommandBackend
from snapshots import fence, job, snapshot


def test_a_node_list_that_cannot_be_read_costs_only_its_own_job():
    row = dict.fromkeys(output.JOB_FIELDS, "") | {"JobID": "1", "PriorityLong": "1"}
    found = output.job(row | {"ExcNodes": "block{a}", "ReqNodes": "n1*2"})
    assert (bool(found.required), found.plainly_constrained) == (True, False)


@pytest.mark.parametrize(("sharers", "reads"), [(2, 3), (200, 1)])
def test_a_look_at_one_fence_takes_few_calls_however_many_share_its_nodes(
    monkeypatch, sharers, reads
):
    state = snapshot(job(1), *(job(n, "a01") for n in range(2, 2 + sharers)))
    asked = []
    monkeypatch.setattr(CommandBackend, "nodes", lambda *_: {})
    monkeypatch.setattr(CommandBackend, "reservations", lambda _: state.reservations)
    monkeypatch.setattr(CommandBackend, "jobs", lambda _, *options: asked.append(options) or {})
    assert CommandBackend().refreshed(state, [fence(1)]).jobs == {}
    assert len(asked) == reads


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
