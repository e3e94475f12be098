"""Which step daemons are spoken to. The daemon here is a synthetic one, on a real socket."""

import os
import shutil
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurm_nvl.slurm.stepd import StepDaemon, daemon_pid

GREETING, ASK_RANK = 46 << 8, 21


def install(prefix, release):
    for name in ("bin/scontrol", "sbin/slurmd"):
        (program := prefix / name).parent.mkdir(parents=True, exist_ok=True)
        program.with_suffix(".new").write_text(f"#!/bin/sh\necho slurm {release}\n")
        program.with_suffix(".new").replace(program).chmod(0o755)


@pytest.fixture(autouse=True)
def commands(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")


def listening(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


def was_called(listener):
    listener.setblocking(False)
    try:
        listener.accept()[0].close()
    except BlockingIOError:
        return False
    return True


def ask_for_rank(folder, protocol):
    """The rank or the error, and the numbers that a daemon of this protocol was sent."""

    def serve():
        heard = []
        with listener.accept()[0] as client:
            for answer in (protocol << 8, 3):
                if request := client.recv(4):
                    heard += struct.unpack("=i", request)
                    client.sendall(struct.pack("=i", answer))
        return heard

    with listening(folder / "s") as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        served = pool.submit(serve)
        daemon = StepDaemon(folder / "s")
        daemon._socket.settimeout(30)  # the thread may be slow to start on a busy machine
        try:
            with daemon:
                result = daemon.rank()
        except OSError as error:
            result = str(error)
        return result, served.result()


@pytest.mark.parametrize(
    ("version", "protocol"),
    [("24.11.5", 42), ("25.05.1", 43), ("25.11.0", 44), ("26.05.5", 45), ("26.11.0-0rc1", 46)],
)
def test_every_release_from_24_11_to_26_11_is_spoken_to(tmp_path, version, protocol):
    install(tmp_path, version)
    assert ask_for_rank(tmp_path, protocol) == (3, [GREETING, ASK_RANK])


@pytest.mark.parametrize("version", ["24.05.8", "27.05.0", ""])
def test_an_upgrade_to_any_other_release_ends_the_calls(tmp_path, version):
    install(tmp_path, "26.05.5")
    assert ask_for_rank(tmp_path, 45)[0] == 3
    install(tmp_path, version)
    with listening(tmp_path / "next") as listener:
        with pytest.raises(OSError, match=version[:5] or "release"), StepDaemon(tmp_path / "next"):
            pass
        assert not was_called(listener)


def test_a_daemon_that_is_newer_than_the_installed_release_is_sent_no_request(tmp_path):
    install(tmp_path, "26.05.5")
    result, heard = ask_for_rank(tmp_path, 47)
    assert ("not of the installed release" in result, heard) == (True, [GREETING])


@pytest.fixture
def running(tmp_path):
    """A step daemon of a release that is installed apart from the commands."""
    install(tmp_path, "26.05.5")
    install(tmp_path / "new", "27.05.0")
    program = shutil.copy(shutil.which("sh"), tmp_path / "new/sbin/slurmstepd")
    with listening(tmp_path / "s") as listener:
        daemon = subprocess.Popen(
            [program, "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
        with daemon:
            daemon.stdout.readline()
            yield daemon.pid
        assert not was_called(listener)


def test_a_daemon_of_any_release_is_found_without_a_call(tmp_path, running):
    assert daemon_pid(str(tmp_path / "s")) == running
    with listening(tmp_path / "other"), pytest.raises(OSError, match="no step daemon"):
        daemon_pid(str(tmp_path / "other"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may see which file a step daemon runs")
def test_the_watcher_goes_by_the_daemons_own_installation(tmp_path, running):
    with pytest.raises(OSError, match=r"27\.05"), StepDaemon(tmp_path / "s"):
        pass
