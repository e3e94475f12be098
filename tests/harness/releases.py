"""The package as an earlier commit had it, and labs that run it."""

from __future__ import annotations

import base64
import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import slurm_nvl
from harness.cluster import Cluster, cluster
from slurm_nvl.lab.layout import CODE_DIR, Spec
from slurm_nvl.model.errors import LabError

RELEASED = "6320bfe"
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
    with contextlib.ExitStack() as stack:
        # A lab is started from the folder that the package says it is in.
        with mock.patch.object(slurm_nvl, "__file__", str(code / "slurm_nvl" / "__init__.py")):
            booted = stack.enter_context(cluster(spec))
        yield booted


def upgrade(lab: Cluster) -> None:
    """Replace the lab's package by this checkout's, as pip would."""
    tar = ["tar", "-cz", "--exclude=__pycache__", "--owner=0", "--mode=go=rX", "slurm_nvl"]
    packed = base64.b64encode(subprocess.check_output(tar, cwd=CHECKOUT)).decode()
    script = f"cd {CODE_DIR} && rm -r slurm_nvl && base64 -d | tar -xz"
    lab.run("sh", "-c", script, root=True, stdin=packed)
