"""The lab's own commands, and the demo."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import wait
from pages import ROOT
from slurm_nvl.lab import host, roots, site_build
from slurm_nvl.lab.process import Process

PROGRAM = [sys.executable, "-m", "slurm_nvl"]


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


@pytest.mark.debian_slurm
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
    for refused in (lab("fail", "r01n01", "--how", "cut"), lab("reconnect", "r01")):
        assert (refused.returncode, "--site production" in refused.stderr) == (1, True)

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


# Sends a datagram from each machine's own network to each other's, and opens a TCP connection to a
# closed port. Prints the paths on which nothing arrived, and those on which nothing was refused.
# Any other error, such as one that would tell a sender of a cut, fails it.
PROBE = """
import itertools, json, os, select, socket, sys, time
from slurm_nvl.lab import services

names, home = sys.argv[1:], os.open("/proc/self/ns/net", os.O_RDONLY)
paths, ports, calls = list(itertools.permutations(names, 2)), {}, {}
for name in names:
    node = name != "lab" and services.booted_init(name)
    if node is not None:
        os.setns(os.open(f"/proc/{node.pid}/ns/net", os.O_RDONLY) if node else home)
        ports[name] = socket.socket(type=socket.SOCK_DGRAM)
        ports[name].bind((name, 9000))
        calls |= {(name, other): socket.socket() for other in names if other != name}
for (source, target), call in calls.items():
    ports[source].sendto(source.encode(), (target, 9000))
    call.setblocking(False)
    try:
        call.connect((target, 9000))
    except BlockingIOError:
        pass
time.sleep(0.3)
lost = set(paths)
for name, port in ports.items():
    while select.select([port], [], [], 0)[0]:
        lost.remove((port.recv(64).decode(), name))
errors = {path: call.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for path, call in calls.items()}
assert set(errors.values()) <= {0, 111}, errors
print(json.dumps([sorted(lost), [path for path in paths if not errors.get(path)]]))
"""
MACHINES = ("lab", "cpu1", "r01n01", "r01n02", "r02n01")
PATHS = {(source, target) for source in MACHINES for target in MACHINES if source != target}


@pytest.fixture
def tiny_site(boot):
    yield from boot(2, site="production", rack_size=2)


def paths_of(*nodes):
    return {path for path in PATHS if set(path) & set(nodes)}


def lost_paths(site):
    """Also checks that TCP is silent wherever a path or its way back is lost, and only there."""
    listed = json.loads(site.run("python3", "-c", PROBE, *MACHINES, root=True))
    lost, silent = ({*map(tuple, paths)} for paths in listed)
    assert silent == lost | {path[::-1] for path in lost}
    return lost


def on_node(site, node, script):
    finding = f"from slurm_nvl.lab.services import *; print(booted_init({node!r}).pid)"
    init = site.run("python3", "-c", finding, root=True).strip()
    entering = ("nsenter", f"--target={init}", "--net", "--mount", "--pid", "--root", "--wd")
    return site.run(*entering, "sh", "-c", script, root=True)


def watcher_states(site, node):
    listed = on_node(site, node, "ps -eo state=,args=").splitlines()
    return [line[0].replace("R", "S") for line in listed if "lab.watchers" in line]


def test_cuts_are_silent(tiny_site):
    site, node = tiny_site, "r01n01"
    site.lab.service("daemon", "stop")
    assert lost_paths(site) == set()
    for name, how, lost in (
        (node, "cut", paths_of(node)),
        (node, "cut-controller", {(node, "lab"), ("lab", node)}),
        (node, "cut-in", {path for path in PATHS if path[1] == node}),
        (node, "cut-out", {path for path in PATHS if path[0] == node}),
        ("r01", "cut", paths_of(node, "r01n02")),
        ("cpu1", "cut", paths_of("cpu1")),
    ):
        site.lab.fail(name, how)
        site.lab.fail(name, how)
        assert lost_paths(site) == lost, how
        site.lab.reconnect(name)
    assert lost_paths(site) == set()

    site.lab.fail(node, "cut-controller")
    site.lab.fail(node, "hang")
    assert (lost_paths(site), watcher_states(site, node)) == (paths_of(node), ["T"])
    site.lab.blip([node], 0)  # which thaws it, and leaves its cut
    assert lost_paths(site) == {(node, "lab"), ("lab", node)}
    site.lab.fail(node, "crash")
    assert lost_paths(site) == paths_of(node)
    site.lab.repair(node)
    assert lost_paths(site) == set()


def test_a_thaw_wakes_only_what_the_freeze_stopped(tiny_site):
    site = tiny_site
    (node,) = site.job(site.start("-N1")).nodes
    site.lab.fail(node, "stall")
    site.lab.blip([node], 0)
    states = on_node(site, node, "ps -o state= -C sleep").split()
    assert (states, watcher_states(site, node)) == (["T"], ["S"])


# Holds a connection to a slurmd, and says what it has seen of it when its input ends.
PEER = """
import select, socket, sys
call = socket.create_connection((sys.argv[1], 6818))
print("connected", flush=True)
sys.stdin.read()
print("closed" if select.select([call], [], [], 0)[0] else "silent")
"""


def test_a_crash_takes_the_nodes_own_things(tiny_site):
    site, node, mate = tiny_site, "r01n01", "r01n02"
    files = "/dev/shm/left /scratch/left /run/slurm-nvl/left"
    listing = f"ls {files} /home/left 2>/dev/null; true"
    on_node(site, node, f"touch {files} /home/left")
    assert on_node(site, mate, listing) == "/home/left\n"
    on_node(site, mate, f"touch {files}")

    line = site.lab.command(["python3", "-c", PEER, node])
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdout.readline() == "connected\n"
        site.lab.fail(node, "crash")
        site.lab.repair(node)
        assert peer.communicate()[0] == "silent\n"
    assert on_node(site, node, listing) == "/home/left\n"
    assert len(on_node(site, mate, listing).split()) == 4

    assert watcher_states(site, node) == ["S"]
    site.lab.fail(node, "xid")
    wait("the new watcher's report", lambda: node in site.drained())
    site.lab.service("watcher", "stop")
    site.lab.repair(node)
    assert watcher_states(site, node) == watcher_states(site, mate) == []
    site.lab.service("watcher", "start")
    wait("the watcher", lambda: watcher_states(site, node) == ["S"])


def test_a_production_lab_leaves_nothing(lab, release):
    def of_this_machine():
        return socket.if_nameindex(), Path("/proc/net/route").read_text()

    before = of_this_machine()
    up = lab("up", "--site=production", "--racks=1", "--rack-size=2", "--slurm", release)
    assert up.returncode == 0, up.stderr
    assert lab("fail", "r01", "--how", "cut").returncode == 0
    assert lab("fail", "r01n01", "--how", "hang").returncode == 0
    assert lab("reconnect", "r01n02").returncode == 0
    assert of_this_machine() == before
    init = Process.recorded(lab.folder / "init.pid")
    members = init.descendants()
    networks = {os.readlink(f"/proc/{each.pid}/ns/net") for each in members if each.stopped}
    assert len(networks) == 1 and os.readlink(f"/proc/{init.pid}/ns/net") not in networks
    assert lab("down").returncode == 0
    assert ([each for each in members if each.alive], lab.folder.exists()) == ([], False)
    assert lab.name not in Path("/proc/self/mountinfo").read_text()
    assert of_this_machine() == before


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


@pytest.fixture
def build(tmp_path):
    """Debian's Slurm, laid out as 'make install' would, with a slurmctld that tells it apart."""
    usr, prefix = roots.ensure_root("24.11", print) / "usr", tmp_path / "slurm"
    shutil.copytree(next(usr.glob("lib/*/slurm-wlm")), prefix / "lib/slurm")
    for folder in ("bin", "sbin", "lib/python3/site-packages"):
        (prefix / folder).mkdir(parents=True)
    for name in site_build.programs(usr):
        shutil.copy(usr / name, prefix / name)
    for name in ("slurmd", "slurmstepd"):
        shutil.copy(usr / f"sbin/{name}-wlm", prefix / "sbin" / name)
    shutil.copy(usr / "sbin/slurmctld-wlm", prefix / "lib/slurm/slurmctld")
    (prefix / "sbin/slurmctld").write_text(
        f'#!/bin/sh\n[ "$1" = -V ] && exec echo slurm 24.11.99\nexec {prefix}/lib/slurm/slurmctld\n'
    )
    (prefix / "sbin/slurmctld").chmod(0o755)
    (prefix / "lib/python3/site-packages/of_the_site.py").write_text("print('imported')")
    return prefix


def test_a_sites_own_build(lab, build):
    def refusal(prefix, *options):
        done = lab("up", "--racks", "1", "--slurm-from", str(prefix), *options)
        assert (done.returncode, lab.folder.exists()) == (1, False)
        return " ".join(done.stderr.split())

    assert "was its --prefix" in refusal(build / "nowhere")
    assert "has no sbin/slurmctld, sbin/slurmd," in refusal(build / "lib")
    assert "keeps its own system there" in refusal("/usr")
    assert "needs --runtime namespaces" in refusal(build, "--runtime", "docker")
    (build / "lib/slurm/job_submit_lua.so").unlink()
    assert "no plugin job_submit_lua.so. Build it again with Lua" in refusal(build)
    sinfo = (build / "bin/sinfo").read_bytes()
    (build / "bin/sinfo").write_bytes(sinfo.replace(b"libc.so.6", b"libq.so.6"))
    assert "needs libq.so.6, which the lab's Debian lacks" in refusal(build, "--stock")

    (build / "bin/sinfo").write_bytes(sinfo + b"the site's")
    # A plugin that needs a library which only the build has, as the refusal advises.
    usr, plugin = roots.ensure_root("24.11", print) / "usr", build / "lib/slurm/auth_munge.so"
    for source, to in (
        (plugin, plugin),
        (next(usr.glob("lib/*/libmunge.so.2")), plugin.with_name("libmungo.so.2")),
    ):
        to.write_bytes(source.read_bytes().replace(b"libmunge.so.2", b"libmungo.so.2"))
    up = lab("up", "--racks", "1", "--stock", "--slurm-from", str(build))
    assert "Slurm 24.11.99" in up.stdout, up.stderr
    assert lab("exec", "tail", "-c10", "/usr/bin/sinfo").stdout == "the site's"
    assert lab("exec", "srun", "-N2", "pgrep", "-cx", "munged").stdout == "1\n1\n"
    assert lab("exec", "python3", "-c", "import of_the_site").stdout == "imported\n"
    assert "Read-only" in lab("exec", "--root", "touch", f"{build}/lib/slurm/new").stderr


@pytest.mark.debian_slurm
def test_demo(release):
    done = subprocess.run(
        [ROOT / "scripts/demo", "--slurm", release], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    last = re.findall(r"^ +r0\d ((?: [Ts.X]){18})$", done.stdout.partition("\n6. ")[0], re.M)[-3:]
    assert sorted((rack.count("T"), rack.count("X")) for rack in last) == [(0, 0), (16, 0), (16, 1)]
    assert re.search(r"back after +\d+\.\d s; kept its racks", done.stdout)
    assert re.search(r"works again, without (\w+)\n.*\1 is named", done.stdout, re.S)


@pytest.mark.parametrize("option", ["--accounting", "--site=production"])
def test_what_a_virtual_machine_lacks_is_named(lab, option):
    done = lab("up", "--runtime", "vm", option)
    assert (done.returncode, "only the plain site" in done.stderr) == (1, True)
