"""The administrator's guide, word for word, under systemd, cron and cgroups.

The machine may be emulated on a busy core, so every limit here is long.
"""

import itertools
import re
import shutil
import subprocess
import sys
import time

import pytest

from harness import launchers
from harness.cluster import SLOW_TO_END, cluster, wait
from pages import ROOT, blocks
from slurm_nvl.lab.layout import Spec

LIMIT = 900
CLONE = "/root/slurm-nvl"
GUIDE = (ROOT / "docs/admin/install.md").read_text()


def block_with(words):
    found = re.findall(r"^```\w*\n(.*?)^```", GUIDE, re.S | re.M)
    return next(block for block in found if words in block)


def carry_clone_in(vm, folder):
    """With the wheels that pip would fetch, as docs/admin/lab.md says."""
    for name in ("slurm_nvl", "man"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    python = vm.run("python3", "-V").split()[1]
    download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-dwheels"]
    download += [f"--python-version={python}", ".", "setuptools"]
    subprocess.run(download, cwd=folder, check=True)
    packed = subprocess.check_output(["tar", "-c", "--owner=0", "--group=0", "."], cwd=folder)
    unpack = vm.lab.command(["tar", "-xm", f"--one-top-level={CLONE}"], root=True)
    subprocess.run(unpack, input=packed, check=True)
    vm.write("/etc/pip.conf", f"[global]\nno-index = yes\nfind-links = {CLONE}/wheels\n")


def follow(vm, block):
    """Run each line where its comment says. The nodes share /opt, /usr and /etc/slurm."""
    said = ""
    for place, lines in itertools.groupby(block.splitlines(), lambda x: x.partition("  # on ")[2]):
        assert place in ("", "each compute node", "each node too")
        script = "\n".join([f"cd {CLONE}", *lines])
        shells = [["ssh", node] for node in vm.lab.spec.nodes] if place else []
        if place != "each compute node":
            shells.append([])
        for shell in shells:
            line = ("timeout", str(2 * LIMIT), *shell, "bash", "-es")
            done = vm.attempt(*line, root=True, stdin=f"{{\n{script}\n}} </dev/null")
            assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
            said += done.stdout
    return said


def patiently(what, condition):
    def seldom():  # each look takes the machine's one core from the work
        return condition() or time.sleep(2)

    return wait(what, seldom, LIMIT)


def wait_until_idle(vm):
    patiently("idle nodes", lambda: vm.attempt("sinfo", "-ho", "%T").stdout == "idle\n")


def drill(vm):
    wait_until_idle(vm)
    told = " ".join(follow(vm, block_with("NHC: a drill")).split())
    assert re.search(r"is RUNNING.*restarted because r01n\d+ failed", told), told


def recover_from_an_xid(vm):
    """The application dies first, so this takes the TaskEpilog, the watcher and the daemon."""
    wait_until_idle(vm)
    job = vm.submit("-N2", script=SLOW_TO_END)
    before = vm.wait_running(job, limit=LIMIT).nodes
    patiently("its tasks", lambda: before <= vm.tasks())
    cgroups = vm.run("sh", "-c", "cat /proc/$(pgrep -nx sleep -u researcher)/cgroup", root=True)
    assert re.search(r"lab-node@r01n\d+\.service/.*slurmstepd\.scope/.*/step_0/", cgroups)
    vm.lab.fail(victim := max(before))
    after = vm.wait_running(job, restarts=1, limit=LIMIT).nodes
    assert before - after == {victim} == vm.drained()
    assert "Xid 79" in vm.reason(victim)
    assert "last words" in vm.output(job)  # so srun outlived its tasks, and no one waited for it
    vm.run("scancel", job)
    return victim


def reboot(vm):
    def boot_id():
        return vm.attempt("cat", "/proc/sys/kernel/random/boot_id").stdout

    wait_until_idle(vm)  # Slurm sets a node down that reboots while it is still ending a job
    before = boot_id()
    vm.attempt("systemctl", "reboot", root=True)
    patiently("the next boot", lambda: boot_id() not in ("", before))
    for node in vm.lab.spec.nodes:  # until then, the controller may show its earlier state
        asking = ("ssh", "-n", node, "systemctl", "is-active", "slurmd")
        patiently(node, lambda asking=asking: not vm.attempt(*asking, root=True).returncode)


@pytest.fixture
def vm(release):
    with cluster(Spec(1, release, stock=True, runtime="vm", rack_size=3), print) as booted:
        yield booted
        journal = booted.attempt("journalctl", "-n60", "--grep=nvl|slurm", root=True)
        print(booted.logs(), journal.stdout)  # pytest shows this if the test has failed


@pytest.mark.virtual_machine
def test_the_guide_leads_to_a_recovered_job(vm, tmp_path, pytestconfig):
    init, start, watch, act, _, remove = blocks("admin/install.md")
    assert vm.run("ls", "/sys/class/net") == "lo\n"
    carry_clone_in(vm, tmp_path)
    follow(vm, block_with("pip install ."))
    assert "failure" not in follow(vm, init + start)
    assert "observing only" in follow(vm, watch)
    follow(vm, act)
    drill(vm)
    victim = recover_from_an_xid(vm)
    if not pytestconfig.getoption("--every-release"):
        return

    vm.lab.repair(victim)
    reboot(vm)
    vm.lab.repair(recover_from_an_xid(vm))

    units, uninstall = re.split("(?=slurm-nvl uninstall)", remove, maxsplit=1)
    follow(vm, units + block_with("/etc/cron.d"))
    drill(vm)
    reboot(vm)
    drill(vm)
    assert "CMD" in vm.run("journalctl", "-b", "--grep=slurm_nvl.*daemon --once", root=True)

    wait_until_idle(vm)
    patiently("the last fence to go", lambda: not vm.fences())  # or uninstall refuses
    vm.run("rm", "/etc/cron.d/slurm-nvl", root=True)
    patiently("cron's last run", lambda: vm.attempt("pgrep", "-f", "daemon --once$").returncode)
    follow(vm, uninstall)
    assert "nvl" not in vm.read("/etc/slurm/slurm.conf")


@pytest.mark.skipif(not shutil.which("micromamba"), reason="MPICH comes from conda-forge")
@pytest.mark.virtual_machine
@pytest.mark.thorough
def test_an_mpi_program_survives_swaps_under_cgroups(release):
    with cluster(Spec(1, release, runtime="vm", rack_size=4), print) as vm:
        vm.configure("guardrails: {percent_drained: 100}")
        launchers.install(vm, "pmi2")
        calm = launchers.result_of(vm, "pmi2", "srun", faults=False, limit=LIMIT)
        for srun in ("srun", "nvl-srun"):
            for node in vm.drained():
                vm.lab.repair(node)
            wait_until_idle(vm)
            assert launchers.result_of(vm, "pmi2", srun, faults=True, limit=LIMIT) == calm
