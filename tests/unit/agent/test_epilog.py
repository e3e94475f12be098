"""The Epilog's moves, with a folder in place of the watcher and a list in place of its programs."""

import os
import time
from types import SimpleNamespace

import pytest

from slurm_nvl.agent import epilog
from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.protocol import ProbeRequest
from slurm_nvl.slurm import from_epilog

RUN = ProbeRequest("7", 1000)
FENCE, CHECK = "slurm_nvl.agent.fence", "slurm_nvl health check --drain"


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = SimpleNamespace(folder=ChecksFolder(str(tmp_path)), did=[], now=0, finds=None)

    def sleep(seconds):
        node.now += seconds
        if node.finds is not None:
            node.folder.answer(node.folder.take_requests(), failed=node.finds)

    def run(name="a1", status=256, ran=3600):
        given = {"ID": 7, "NODELIST": "a[1-5]", "EXIT_CODE": status}
        given |= {"START_TIME": 1000, "END_TIME": 1000 + ran}
        variables = {f"SLURM_JOB_{key}": str(value) for key, value in given.items()}
        epilog.Epilog(variables | {"SLURMD_NODENAME": name}, node.folder, 10, 20).run()
        return node.did

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: node.now, time=time.time)
    monkeypatch.setattr(epilog, "time", clock)
    monkeypatch.setattr(
        epilog, "_run_module", lambda *words, limit: node.did.append(" ".join(words))
    )
    monkeypatch.setattr(from_epilog, "is_kept", lambda *_: node.did.append("look"))
    node.run = run
    return node


@pytest.mark.parametrize(
    ("name", "did"),
    [("a1", [FENCE]), ("a5", [FENCE]), ("a3", ["look", "look", FENCE]), ("a2", ["look"] * 5)],
)
def test_three_nodes_try_to_make_the_fence(node, name, did):
    assert node.run(name, status=1) == did


@pytest.mark.parametrize(("failed", "did"), [(False, []), (True, [CHECK])])
def test_a_job_that_had_its_hold_gets_no_fence_and_no_second_probe(node, failed, did):
    node.folder.open_to_requests()
    node.folder.answer({RUN}, failed)
    assert (node.run(), node.folder.take_requests()) == (did, set())


def test_an_answer_about_a_step_that_failed_long_ago_counts_for_nothing(node, tmp_path):
    node.folder.open_to_requests()
    node.folder.answer({RUN}, failed=False)
    os.utime(tmp_path / "checked" / str(RUN), (0, time.time() - 3600))
    node.finds = True
    assert node.run() == [FENCE, CHECK]


def test_a_watcher_that_takes_no_request_is_given_two_seconds(node):
    node.folder.open_to_requests()
    assert (node.run(ran=1), round(node.now)) == ([CHECK], 2)


def test_with_no_watcher_a_storm_gets_one_check_a_minute(node):
    node.folder.answer({ProbeRequest("6", 999)}, failed=False)
    assert node.run(ran=1) == []
    assert (node.run(ran=30), node.now) == ([FENCE, CHECK], 0)
    assert node.folder.recent_failures() == 2
