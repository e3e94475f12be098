"""Whether a node may promise to stop its jobs. Its step daemon here is this test."""

import os
import subprocess

import pytest

from slurm_nvl.agent import stopper
from slurm_nvl.model.protocol import REQUEUE_VARIABLE


@pytest.fixture
def searches(monkeypatch):
    """The sockets for which /proc has been searched."""
    searched = []
    monkeypatch.setattr(stopper, "daemon_pid", lambda path: searched.append(path) or os.getpid())
    return searched


@pytest.fixture
def node(tmp_path):
    (tmp_path / "n1_7.0").touch()
    return stopper.Stopper("n1", None, tmp_path / "stopped", lambda: str(tmp_path))


@pytest.mark.parametrize("requeue", ["0", "1"])
def test_a_job_that_the_daemon_has_yet_to_list_is_judged_once_by_its_tasks(node, searches, requeue):
    variables = {"SLURM_JOB_ID": "7", REQUEUE_VARIABLE: requeue}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read line"], env=variables, **pipes) as task:
        task.stdout.readline()
        answers = [node.all_would_restart(listed) for listed in ([], [], ["7"], [])]
    requeueable = requeue == "1"
    assert (answers, len(searches)) == ([requeueable, requeueable, True, requeueable], 1)


def test_a_job_that_leaves_the_list_as_it_ends_costs_no_search_during_its_recovery(node, searches):
    assert [node.all_would_restart(listed) for listed in (["7"], [], [])] == [True] * 3
    assert searches == []
