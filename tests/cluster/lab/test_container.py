"""The lab on a real container engine: Podman, behind Docker's API, on the lab's own root."""

import signal
import subprocess

import pytest

import docker
from harness.cluster import wait
from pages import ROOT, run_here
from slurm_nvl.lab import container, host, roots
from slurm_nvl.lab.process import Process


@pytest.fixture
def engine(tmp_path_factory):
    """In namespaces of its own, with its files in memory, so that it leaves nothing behind."""
    folder = tmp_path_factory.mktemp("e")
    podman = "podman --cgroup-manager=cgroupfs --events-backend=file --runtime=runc "
    podman += '--root=/run/images system service --time=0 "unix://$0/socket"'
    private = "mount -t tmpfs none /run && mount -t tmpfs none /var/lib && "
    private += "mount -t tmpfs none /dev/shm && exec "
    command = ["setpriv", "--pdeathsig=KILL", "unshare", *host.NAMESPACES, "--kill-child"]
    child = subprocess.Popen([*command, "--mount-proc", "sh", "-c", private + podman, folder])
    keeper = Process.of(child.pid)
    try:
        wait("the engine", (folder / "socket").exists)
        yield f"unix://{folder}/socket"
    finally:
        keeper.send(signal.SIGKILL)
        child.wait()


def test_the_demo_runs_in_a_container(engine, tmp_path):
    client = docker.DockerClient(engine, timeout=300)
    root = roots.ensure_root("24.11", print)
    bulk = "usr/share/doc usr/share/man usr/share/locale var/lib/mysql var/lib/mariadb var/cache"
    bulk += " var/lib/apt usr/*bin/mariadb* usr/bin/aria_* usr/bin/*myisam* usr/lib/*/perl"
    unused = [f"--exclude=./{name}" for name in bulk.split()]  # importing is most of this test
    subprocess.run(["tar", "-C", root, *unused, "-cf", tmp_path / "root.tar", "."], check=True)
    client.api.import_image_from_file(str(tmp_path / "root.tar"), "lab-root")
    (tmp_path / "root.tar").unlink()
    variables = {"DOCKER_HOST": engine, container.IMAGE_VARIABLE: "lab-root"}
    variables |= {host.HOME_VARIABLE: str(tmp_path), "PYTHONPATH": f"{ROOT}/scripts:{ROOT}/tests"}

    said = run_here("python -m drills.demo --runtime docker", ROOT, **variables)

    assert "kept its racks; the rival still waits" in said
    assert (client.containers.list(all=True), list(tmp_path.glob("labs/*"))) == ([], [])
