"""A lab in a container, for a machine that is not Linux or a user who is not root.

Images and containers are handled through the Docker SDK. Commands are run with `docker exec`,
which passes on terminals, signals and exit statuses.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import slurm_nvl
from slurm_nvl.lab import host, layout, roots
from slurm_nvl.lab.boot import READY
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import LabError

IMAGE_VARIABLE = "SLURM_NVL_LAB_IMAGE"
# Each node has namespaces of its own, and the lab sets up its own network.
CAPABILITIES = ["SYS_ADMIN", "NET_ADMIN"]
SECURITY = ["apparmor=unconfined"]
DEVICES = [f"/dev/null:/dev/nvidia{n}" for n in range(layout.SHAPE.gpus_per_node)]


def recipe(packages: str) -> str:
    """Return a Dockerfile that installs these packages. docker/Dockerfile starts with it."""
    return (
        "ARG SUITE=trixie\n"
        "FROM debian:${SUITE}-slim\n"
        "RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y "
        f"--no-install-recommends \\\n    {packages.replace(',', ' ')}\n"
    )


@contextlib.contextmanager
def _engine() -> Iterator[Any]:
    try:
        from docker.client import from_env
        from docker.errors import DockerException
    except ImportError:
        raise LabError(
            "this needs the Docker SDK: run pip install '.[docker]' in a clone"
        ) from None
    try:
        with contextlib.closing(from_env(timeout=300)) as client:
            yield client
    except (DockerException, OSError) as error:
        raise LabError(f"Docker failed ({error}): is it running, and may you use it?") from None


def start(name: str, spec: Spec, progress: host.Progress) -> str:
    """Boot a lab in a new container, and return its Slurm version."""
    command_line(name)
    with _engine() as client:
        container = client.containers.create(
            os.environ.get(IMAGE_VARIABLE) or _image(client, spec, progress),
            [*layout.BOOT, json.dumps(dataclasses.asdict(spec))],
            name=name,
            hostname="lab",
            environment=layout.ENVIRONMENT,
            network_mode="none",
            cap_add=CAPABILITIES,
            security_opt=SECURITY,
            devices=DEVICES,
            pids_limit=-1,
        )
        container.put_archive(str(layout.CODE_DIR.parent), _code())
        container.start()
        said = b""
        for chunk in container.logs(stream=True, follow=True, stderr=False):
            *lines, said = (said + chunk).split(b"\n")
            for line in (line.decode(errors="replace") for line in lines):
                if line == READY:
                    return str(container.exec_run(["sinfo", "-V"]).output.decode().split()[-1])
                progress(line)
        errors = container.logs(stdout=False).decode(errors="replace").strip()
        raise LabError(f"the lab did not start: {errors}")


def _image(client: Any, spec: Spec, progress: host.Progress) -> str:
    suite, text = roots.SUITES[spec.release], recipe(roots.packages(spec.has_slurmdbd)).encode()
    tag = f"slurm-nvl-lab:{suite}-{hashlib.sha256(text).hexdigest()[:8]}"
    if not client.images.list(tag):
        progress(f"Building a Debian {suite} image with Slurm (first use only)")
        client.images.build(fileobj=io.BytesIO(text), tag=tag, buildargs={"SUITE": suite}, rm=True)
    return tag


def _code() -> bytes:
    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        member.mode = 0o755 if member.isdir() else 0o644
        return None if "__pycache__" in member.name else member

    source, data = Path(slurm_nvl.__file__).parent, io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.add(source, layout.CODE_DIR.name, recursive=False, filter=as_roots)
        archive.add(source, f"{layout.CODE_DIR.name}/{source.name}", filter=as_roots)
    return data.getvalue()


def _named(client: Any, name: str) -> list[Any]:
    return [c for c in client.containers.list(all=True, filters={"name": name}) if c.name == name]


def running(name: str) -> bool:
    with _engine() as client:
        return any(container.status == "running" for container in _named(client, name))


def remove(name: str) -> None:
    with _engine() as client:
        for container in _named(client, name):
            if container.status == "running":
                container.kill()
            container.remove(force=True)


def command_line(name: str, terminal: bool = False) -> list[str]:
    if not (program := shutil.which("docker")):
        raise LabError("this needs the docker command on PATH: install Docker")
    options = ["--interactive", "--tty"] if terminal else ["--interactive"]
    return [program, "exec", *options, name]
