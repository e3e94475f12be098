"""What a node's watcher makes of the files that any user may leave for it."""

import os

from harness.cluster import wait
from slurm_nvl.agent.checker import Checked
from slurm_nvl.agent.probe_requests import ProbeRequests
from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.protocol import ProbeRequest


class Counting:
    node, checks = "a01", 0

    def check_after_failure(self):
        self.checks += 1
        return Checked("failed", "a GPU is gone", [])


def test_only_names_are_read_and_a_flood_gets_one_check(tmp_path):
    requests = ProbeRequests(ChecksFolder(str(tmp_path)), checker := Counting())
    asked, checked, precious = tmp_path / "asked", tmp_path / "checked", tmp_path / "precious"
    precious.write_text("kept")
    (asked / "1.100").symlink_to(precious)
    os.mkfifo(asked / "2.100")
    (asked / "3.100").mkdir()
    for name in ("4.100.held", "5.100\n", "..5", "$(reboot)", *(f"{n}.200" for n in range(50))):
        (asked / name).write_text("failed")
    requests.serve()
    wait("the answers", lambda: len(list(checked.glob("[0-9]*"))) == 52)
    (asked / "6.100").touch()
    requests.serve()
    assert (checker.checks, os.listdir(asked), precious.read_text()) == (1, [], "kept")
    answers = [(checked / name).read_text() for name in ("1.100", "2.100")]
    assert answers == ["failed", "failed"]


def test_one_users_folders_hide_no_request_of_anothers(tmp_path):
    folder = ChecksFolder(str(tmp_path))
    folder.open_to_requests()
    for number in range(1000):
        (tmp_path / "asked" / f"{number}.1" / "full").mkdir(parents=True)
        folder.ask(ProbeRequest(str(number), 2))
    assert len({request for _ in range(10) for request in folder.take_requests()}) == 1000


class CutOff(Counting):
    """Its first report is lost, as when the controller restarts."""

    def check_after_failure(self):
        self.checks += 1
        unsent = "Connection reset by peer" if self.checks == 1 else ""
        return Checked("failed", "a GPU is gone", [], unsent)


def test_a_fault_that_slurm_was_not_told_of_is_reported_again(tmp_path):
    requests = ProbeRequests(ChecksFolder(str(tmp_path)), checker := CutOff())
    (tmp_path / "asked" / "1.100").touch()
    wait("a second report", lambda: requests.serve() or checker.checks == 2, limit=10)
    assert (tmp_path / "checked" / "1.100").read_text() == "failed"
