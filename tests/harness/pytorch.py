"""conda-forge's PyTorch, JAX and MPICH for the CPU, and the tests' programs, in a lab."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness.cluster import Cluster
from slurm_nvl.lab import host
from slurm_nvl.lab.layout import USER_HOME
from slurm_nvl.model.errors import LabError

PYTHON = "/opt/pytorch/bin/python"

_PACKAGES = {
    "pytorch": "python=3.14 pytorch=*=cpu_generic* numpy pip lightning submitit",
    "jax": "python=3.14 jax jaxlib=*=cpu*",
    "mpich": "python=3.14 mpi4py mpich",
}
_NVRX = "nvidia-resiliency-ext==0.7.1"
# What it needs, but for PyTorch.
_NVRX_NEEDS = """defusedxml fastapi grpcio httpx nvidia-ml-py packaging protobuf psutil pydantic
    pydantic-settings pyyaml slack-sdk slowapi""".split()
_UNUSED = ("include", "*.a", "share", "conda-meta")


class LoggedStep(NamedTuple):
    process_began: float
    at: float
    number: int
    loss: str


def environment(name: str = "pytorch") -> Path:
    """It is made at first use, beside the labs' systems."""
    folder, packages = host.home() / name, _PACKAGES[name]
    with host.locked(host.home() / f"{name}.lock"):
        if not ((folder / "made").exists() and (folder / "made").read_text() == packages):
            if not shutil.which("micromamba"):
                raise LabError(f"this needs micromamba on PATH, to get {name} from conda-forge")
            host.remove_tree(folder)
            create = ["micromamba", "create", "-qy", "-p", str(folder), "-c", "conda-forge"]
            subprocess.run([*create, *packages.split()], check=True)
            (folder / "made").write_text(packages)
    return folder


def copy_programs(cluster: Cluster) -> None:
    """To the user's home."""
    for path in Path(__file__).with_name("programs").glob("*.py"):
        cluster.write(f"{USER_HOME}/{path.name}", path.read_text())


def copy_in(cluster: Cluster, folder: Path) -> None:
    """To /opt, under its own name."""
    pack = ["tar", "-c", *(f"--exclude={name}" for name in _UNUSED), "--mode=go=rX", folder.name]
    with subprocess.Popen(pack, cwd=folder.parent, stdout=subprocess.PIPE) as packing:
        unpack = cluster.lab.command(["tar", "-x", "-C", "/opt"], root=True)
        subprocess.run(unpack, stdin=packing.stdout, check=True)


def install(cluster: Cluster) -> None:
    """With train.py in the user's home, and `python` and `torchrun` on the PATH."""
    copy_in(cluster, environment())
    for name, words in (("python", ""), ("torchrun", "-m torch.distributed.run")):
        cluster.write(f"/usr/local/bin/{name}", f'#!/bin/sh\nexec {PYTHON} {words} "$@"\n', "755")
    copy_programs(cluster)
    # As root, so that the modules' byte code is kept.
    warm_up = "import torch.distributed.run, torch._dynamo"
    cluster.run("python", "-c", warm_up, root=True)


def add_nvrx(cluster: Cluster) -> None:
    """Put NVIDIA's package, with ft_launcher and the local checkpoint manager, in /opt/nvrx."""
    folder = host.home() / "nvrx"
    with host.locked(host.home() / "nvrx.lock"):
        if not (folder / "nvidia_resiliency_ext").exists():
            pip = [str(environment() / "bin/python"), "-m", "pip", "install", "-q"]
            pip += ["--only-binary=:all:", f"--target={folder}"]
            subprocess.run([*pip, *_NVRX_NEEDS], check=True)
            wheel = ["--no-deps", "--platform=manylinux_2_39_x86_64", _NVRX]
            subprocess.run([*pip, *wheel], check=True)
    copy_in(cluster, folder)


def logged_steps(cluster: Cluster, folder: str) -> list[LoggedStep]:
    rows = map(str.split, cluster.read(f"{USER_HOME}/{folder}/steps").splitlines())
    return [LoggedStep(float(a), float(b), int(c), loss) for a, b, c, loss in rows]
