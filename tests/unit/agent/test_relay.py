"""Which requests for probes a watcher passes on, and when a job leaves that to it."""

import socket
import threading
from dataclasses import replace

import pytest

from slurm_nvl.agent.relay import Relay
from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.protocol import ProbeRequest
from slurm_nvl.slurm.sbcast import Sbcast
from snapshots import job

JOBS = {
    "1": job(1, "a[01-03]"),
    "2": job(2, "b[01-02]"),
    "3": job(3, "a01", state="FAILED"),
    "4": replace(job(4, "a01"), het_leader="4"),
    "5": replace(job(5, "c[01-02]"), het_leader="4"),
}


class Slurm:
    def __init__(self):
        self.sent = []

    def job(self, job_id):
        if job_id == "503":
            raise SlurmError("the controller is away")
        return JOBS.get(job_id)

    def components(self, leader):
        return [each for each in JOBS.values() if each.het_leader == leader]

    def nodes_refusing_root(self, job, request):
        self.sent.append(request)
        return job.nodes & {"a03"}


@pytest.fixture
def node(tmp_path, monkeypatch):
    """The folder and the Slurm of a01's watcher."""
    monkeypatch.chdir(tmp_path)  # as a socket's path must be short
    folder, slurm = ChecksFolder("."), Slurm()
    (tmp_path / "relay").touch()  # as the last watcher has left it
    threading.Thread(target=Relay(folder.relay, "a01", slurm).serve_forever, daemon=True).start()
    return folder, slurm


@pytest.mark.parametrize(
    ("job_id", "taken_by"),
    [("1", "a01 a02"), ("5", "c01 c02"), ("2", ""), ("3", ""), ("9", ""), ("503", ""), ("-w", "")],
)
def test_only_the_request_of_a_job_that_runs_here_is_passed_on(node, job_id, taken_by):
    (folder, slurm), request = node, ProbeRequest(job_id, 100)
    assert folder.pass_on(request, limit=30) == set(taken_by.split())
    assert slurm.sent == ([request] if taken_by else [])


def test_a_user_who_keeps_connections_open_is_refused_further_ones(node):
    folder, slurm = node
    idle = [socket.socket(socket.AF_UNIX) for _ in range(8)]
    for each in idle:
        each.connect(folder.relay)
    assert (folder.pass_on(ProbeRequest("1", 100), limit=30), slurm.sent) == (set(), [])
    for each in idle:
        each.close()


@pytest.mark.parametrize(
    ("version", "sends_it_itself"),
    [("24.11.7", False), ("25.05.8", False), ("25.11.5", False), ("", False), ("25.11.6", True)],
)
def test_a_job_runs_no_sbcast_that_could_bring_slurm_down(monkeypatch, version, sends_it_itself):
    monkeypatch.setattr(Sbcast, "setting", lambda self, name: version)
    monkeypatch.setattr(Sbcast, "_send", lambda *_: frozenset())
    monkeypatch.setattr(ChecksFolder, "pass_on", lambda *_, limit: frozenset({"a01", "a02"}))
    refusing = Sbcast().nodes_refusing(JOBS["1"], ProbeRequest("1", 100))
    assert refusing == (set() if sends_it_itself else {"a03"})
