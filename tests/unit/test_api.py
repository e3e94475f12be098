"""The public API, its page, and the way that old import paths are served."""

import importlib
import pickle
import re
import subprocess
import sys
from unittest import mock

import pytest

import slurm_nvl
from pages import ROOT
from slurm_nvl import _api
from slurm_nvl._moved import MOVED
from slurm_nvl.model.marks import Marks
from slurm_nvl.policy import plan
from snapshots import REPORT, job, snapshot

PAGE = (ROOT / "docs" / "api.md").read_text()


def test_every_public_name_exists_and_is_on_the_page():
    assert sorted(slurm_nvl.__all__) == [name for name in dir(_api) if not name.startswith("_")]
    assert [name for name in slurm_nvl.__all__ if not re.search(rf"\b{name}\b", PAGE)] == []
    with pytest.raises(AttributeError, match="Nonsense"):
        slurm_nvl.Nonsense  # noqa: B018


def test_the_pages_example_runs():
    (example,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M)
    subprocess.run([sys.executable, "-c", example], check=True)


def test_importing_the_package_imports_none_of_it():
    script = "import sys, slurm_nvl; print(*(m for m in sys.modules if 'slurm_nvl.' in m))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_every_entry_of_the_table_leads_somewhere():
    for key in MOVED:
        module, _, name = key.partition(":")
        found = importlib.import_module(f"slurm_nvl.{module}")
        assert hasattr(found, name) if name else dir(found)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("slurm_nvl.core.nonsense")


def test_an_old_path_serves_patches_star_imports_and_pickles():
    with mock.patch("slurm_nvl.core.plan.make_plan", "patched"):
        assert plan.make_plan == "patched"
    assert callable(plan.make_plan)
    names = {}
    exec("from slurm_nvl.core.restart import *", names)
    assert {"keep", "obstacle", "QUEUED"} <= set(names)
    assert pickle.loads(b"cslurm_nvl.core.marks\nMarks\n.") is Marks


def test_the_adapters_answer_as_the_release_did():
    from slurm_nvl.core.actions import Plan
    from slurm_nvl.core.guardrails import Guardrails
    from slurm_nvl.core.history import History
    from slurm_nvl.core.moves import plan_moves
    from slurm_nvl.core.recovery import plan_recoveries
    from slurm_nvl.core.restart import held_on_purpose, obstacle
    from slurm_nvl.core.settings import Config

    from slurm_nvl.slurm import parse

    state, config, found = snapshot(job(1), changed={"a05": REPORT}), Config(), Plan()
    (fence,) = plan_recoveries(state, config, {"a05"}, found)
    assert (fence.cause, str(found.actions[1])) == ({"a05"}, "requeue job 1: a05 failed")
    assert plan_moves(state, config, {"a05"}, [fence], found) == []
    assert (obstacle(job(1), config), obstacle(job(1, batch=False), config)) == (
        None,
        "it is interactive",
    )
    assert held_on_purpose(job(1, priority=0))
    assert parse.rows("a\nb|c|\n", ("x", "y"), "|") == [{"x": "a\nb", "y": "c"}]
    nodes = [state.nodes[name] for name in ("a01", "a02", "a03")]
    causes = dict(zip(nodes, ["fabric is down", "fabric is down", "Xid 79"], strict=True))
    assert Guardrails(config.guardrails, History(), 0).admit("a", nodes, causes) == {nodes[2]}


def test_a_stand_in_for_the_released_client_still_serves():
    from slurm_nvl.daemon import breaker

    client = mock.Mock(spec=["control"])
    breaker.resume(client)
    client.control.assert_called_once_with("delete", ReservationName="nvl-paused")
