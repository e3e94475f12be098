"""The package as an earlier commit had it, and labs that run it."""

from __future__ import annotations

import base64
import contextlib
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import slurm_nvl
from harness.cluster import Cluster, cluster, wait
from slurm_nvl.lab.layout import CODE_DIR, WATCHER_READY_FILE, Spec
from slurm_nvl.lab.production import GPU_PARTITIONS
from slurm_nvl.model.errors import LabError

FIRST_RELEASE, LAST_RELEASE = "6320bfe", "96fa89e"
CHECKOUT = Path(__file__).parents[2]


def _git(*words: str) -> subprocess.CompletedProcess[bytes]:
    command = ["git", "-c", f"safe.directory={CHECKOUT}", *words]  # the tests run as root
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True)


def in_history(commit: str) -> bool:
    return not _git("cat-file", "-e", commit).returncode


def unpack(commit: str, folder: Path) -> Path:
    """Gives the folder, which then holds that commit's slurm_nvl."""
    packed = _git("archive", commit, "slurm_nvl")
    if packed.returncode:
        raise LabError(f"this checkout lacks commit {commit}: run 'git fetch --unshallow'")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    return folder


@contextlib.contextmanager
def cluster_of(code: Path, spec: Spec) -> Iterator[Cluster]:
    """A lab that the package in this folder boots, sets up and runs."""
    if spec.production:
        with cluster(replace(spec, stock=True)) as booted:
            _install(code, booted)
            yield booted
        return
    with contextlib.ExitStack() as stack:
        # A lab is started from the folder that the package says it is in.
        with mock.patch.object(slurm_nvl, "__file__", str(code / "slurm_nvl" / "__init__.py")):
            booted = stack.enter_context(cluster(spec))
        yield booted


def _install(code: Path, lab: Cluster) -> None:
    """Install an earlier package on this checkout's production site.

    The lab's network and commands stay this checkout's. So does the service that forks the
    watchers, which is therefore copied into the earlier package.
    """
    copy_package(code, "/opt/earlier", lab)
    shape = lab.lab.spec.shape
    script = f"""
        cp -r {CODE_DIR}/slurm_nvl/lab /opt/earlier/slurm_nvl
        cd /opt/earlier/slurm_nvl  # where, before 0.2.0, the watcher has another name
        [ -d agent ] || sed -i 's/agent.watcher import/health.watch import/' lab/watchers.py
        sed -i 's|{CODE_DIR}|/opt/earlier|' /usr/local/lib/python3*/dist-packages/slurm-nvl.pth
        sed -i '1a import sys; sys.path.insert(0, "/opt/earlier")' /usr/local/bin/*nvl*
        cd /etc/slurm
        echo 'partitions: [{", ".join(GPU_PARTITIONS)}]' >nvl.yaml
        echo 'rack: {{nodes: {shape.nodes}, spares: {shape.spares}}}' >>nvl.yaml
        echo 'health: {{kernel_log: "/var/log/kernel/{{node}}"}}' >>nvl.yaml
        (echo node,rack; sinfo -hN -p batch -o %N | sed -E 's/(...).*/&,\\1/') >inventory.csv
        slurm-nvl init --inventory inventory.csv --edit-slurm-conf"""
    lab.run("sh", "-ec", script, root=True)
    lab.add_to_slurm_conf()
    for service in ("watcher", "daemon"):
        lab.lab.service(service, "start")
    ready = str(WATCHER_READY_FILE)
    wait("the watchers", lambda: lab.attempt("test", "-e", ready).returncode == 0)
    wait("the daemon", lambda: lab.spares() or lab.read("/var/lib/slurm-nvl/history.json"))
    lab.stock = False


def copy_package(code: Path, to: str, lab: Cluster) -> None:
    tar = ["tar", "-cz", "--exclude=__pycache__", "--owner=0", "--mode=go=rX", "slurm_nvl"]
    packed = base64.b64encode(subprocess.check_output(tar, cwd=code)).decode()
    script = f"mkdir -p {to} && cd {to} && rm -rf slurm_nvl && base64 -d | tar -xz"
    lab.run("sh", "-c", script, root=True, stdin=packed)


def upgrade(lab: Cluster) -> None:
    """Replace the lab's package by this checkout's, as pip would."""
    copy_package(CHECKOUT, str(CODE_DIR), lab)
