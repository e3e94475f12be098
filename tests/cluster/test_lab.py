"""The lab's own commands, and the demo."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import wait
from slurm_nvl.lab import host

PROGRAM = [sys.executable, "-m", "slurm_nvl"]
ROOT = Path(__file__).parents[2]


@pytest.fixture
def lab():
    name = f"test-{os.urandom(4).hex()}"
    environment = os.environ | {"SLURM_NVL_LAB": name}

    def run(*arguments, stdin=""):
        line = [*PROGRAM, "lab", *arguments]
        return subprocess.run(line, input=stdin, env=environment, capture_output=True, text=True)

    run.name, run.folder = name, host.home() / "labs" / name
    yield run
    run("down")


def processes_in(namespace):
    found = []
    for path in Path("/proc").glob("[0-9]*/ns/net"):
        try:
            found += [path] * (os.readlink(path) == namespace)
        except OSError:
            continue
    return found


def test_life_of_a_lab_beside_another(lab, cluster, release):
    up = lab("up", "--racks", "1", "--slurm", release)
    assert (up.returncode, "18 nodes" in up.stdout, "slurmd" in up.stderr) == (0, True, True)
    assert "already up" in lab("up").stderr
    assert lab("exec", "--", "sinfo", "--version").stdout.split()[1] == cluster.version
    done = lab("exec", "--", "sh", "-c", "id -un; cat; echo oops >&2; exit 3", stdin="in")
    assert (done.returncode, done.stdout, done.stderr) == (3, "researcher\nin", "oops\n")
    assert lab("exec", "--root", "--", "id", "-un").stdout == "root\n"
    assert re.findall(r"^\d+: (\w+).*\bUP\b", lab("exec", "ip", "link").stdout, re.M) == ["lo"]
    assert "name one of r01n[01-18]" in lab("fail", "r02n01").stderr

    def out_of_service():
        return lab("exec", "--", "sinfo", "-hR", "-o", "%N").stdout.split()

    assert lab("fail", "r01n03").returncode == 0
    assert wait("the drain", out_of_service) == ["r01n03"]
    assert cluster.drained() == set()
    assert (lab("repair", "r01n03").returncode, out_of_service()) == (0, [])

    namespace = lab("exec", "readlink", "/proc/self/ns/net").stdout.strip()
    assert len(processes_in(namespace)) > 18
    assert lab.name not in Path("/proc/self/mountinfo").read_text()
    with open(processes_in(namespace)[0]):  # held, so that a new lab cannot get its number
        assert lab("down").returncode == 0
        assert (processes_in(namespace), lab.folder.exists()) == ([], False)
    assert "is not up" in lab("exec", "true").stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_boot_leaves_nothing(lab, number):
    # A test run that was started in the background ignores SIGINT, and would hand that down.
    line = ["env", "--default-signal", *PROGRAM, "lab", "up", "--racks", "8", "--name", lab.name]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as up:
        assert any("slurmctld" in message for message in up.stderr)
        keeper = (lab.folder / "keeper.pid").read_text().split()[0]
        with open(f"/proc/{keeper}/ns/net"):
            namespace = os.readlink(f"/proc/{keeper}/ns/net")
            up.send_signal(number)
            assert "Traceback" not in up.stderr.read()
            assert up.wait() == 130
            assert (processes_in(namespace), lab.folder.exists()) == ([], False)


def test_missing_privilege_is_named(lab):
    line = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-all", *PROGRAM, "lab", "up"]
    done = subprocess.run([*line, "--name", lab.name], capture_output=True, text=True)
    assert (done.returncode, "CAP_SYS_ADMIN" in done.stderr) == (1, True)


def test_demo(release):
    done = subprocess.run(
        [ROOT / "scripts/demo", "--slurm", release], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    last = re.findall(r"^ +r0\d ((?: [Ts.X]){18})$", done.stdout, re.M)[-3:]
    assert sorted((rack.count("T"), rack.count("X")) for rack in last) == [(0, 0), (16, 0), (16, 1)]
    assert re.search(r"back after +\d+\.\d s; kept its racks", done.stdout)
