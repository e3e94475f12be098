"""Inside a new virtual machine: makes it the controller, and each node a container in it.

A node boots a systemd of its own, and has its own /etc, /var, /run and cgroups. It shares the
software and the homes, as if over NFS. Slurm runs from Debian's units, so a reboot needs nothing
of ours. Each line on standard output is a progress message for `lab up`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.files.text import write_text
from slurm_nvl.lab import boot, gpus, layout, units
from slurm_nvl.model.errors import LabError, NvlError

_BOOT_LIMIT = 600
_FIRST_SSH_PORT = 2200
_NODES_DIR = Path("/var/lib/machines")
_UNITS_DIR = Path("etc/systemd/system")
_SHARED = ("/opt", "/home", "/root", layout.SLURM_DIR, layout.LOG_DIR, gpus.FOLDER)
_BINDS = [
    *(f"--bind={path}" for path in _SHARED),
    *(f"--bind=/dev/null:/dev/nvidia{n}" for n in range(layout.SHAPE.gpus_per_node)),
    f"--bind={layout.kernel_log('%i')}:/dev/kmsg",
    "--bind-ro=/usr",
]
_NODE_UNIT = f"""\
[Unit]
Description=Node %i
After=lab-port.service

[Service]
Environment=SYSTEMD_SECCOMP=0
ExecStart=systemd-nspawn --quiet --boot --keep-unit --register=no --console=passive \\
    --link-journal=no --resolv-conf=off --timezone=off --directory={_NODES_DIR}/%i \\
    --setenv=SYSTEMD_SECCOMP=0 {" ".join(_BINDS)}
# Killed, it leaves a mount, and would refuse to start again. The path depends on systemd's version.
ExecStopPost=-umount --quiet --lazy /run/systemd/nspawn/unix-export/%i
ExecStopPost=-umount --quiet --lazy /run/systemd/nspawn/%i/unix-export
Type=notify
TimeoutSec={_BOOT_LIMIT}
KillMode=mixed
Delegate=yes
DelegateSubgroup=supervisor
TasksMax=infinity
# The status of a node that reboots itself.
RestartForceExitStatus=133
SuccessExitStatus=133

[Install]
WantedBy=multi-user.target
"""


def _lighten_systemd() -> None:
    """Remove the generators and SysV scripts, which slow each boot, reload and `enable`."""
    masks = Path("/etc/systemd/system-generators")
    masks.mkdir(exist_ok=True)
    for generator in Path("/usr/lib/systemd/system-generators").iterdir():
        (masks / generator.name).symlink_to(os.devnull)
    shutil.rmtree("/etc/init.d")


def _set_up_ssh(nodes: list[str]) -> None:
    """Give each node an ssh port of its own, since they share the loopback interface."""
    ports = [f"Host {node}\nPort {port}\n" for port, node in enumerate(nodes, _FIRST_SSH_PORT)]
    key = Path("/etc/ssh/ssh_host_ed25519_key.pub").read_text()
    write_text(Path("/etc/ssh/ssh_known_hosts"), f"* {key}")
    cheapest = "KexAlgorithms curve25519-sha256\n"
    write_text(Path("/etc/ssh/ssh_config.d/lab.conf"), "".join([cheapest, *ports]))


def _make_node(node: str, ssh_port: int) -> None:
    root = _NODES_DIR / node
    for name in ("usr", f"var/spool/slurmd/{node}", "var/spool/cron/crontabs"):
        (root / name).mkdir(parents=True)
    copied = ["/etc", "/bin", "/sbin", "/lib", "/lib64", "/var/lib/munge", "/var/log/munge"]
    boot.administer("cp", "--archive", "--parents", *copied, str(root))
    (root / "etc/os-release").unlink()  # a link into /usr, and is read before that is mounted
    shutil.copy("/etc/os-release", root / "etc")
    (root / "etc/hostname").write_text(f"{node}\n")
    (root / "etc/machine-id").write_text(f"{uuid.uuid4().hex}\n")
    listening = f"[Socket]\nListenStream=\nListenStream=127.0.0.1:{ssh_port}\n"
    (root / _UNITS_DIR / "ssh.socket.d").mkdir()
    (root / _UNITS_DIR / "ssh.socket.d/lab.conf").write_text(listening)
    _enable(root, Path("/usr/lib/systemd/system/slurmd.service"))
    _enable(root, Path("/usr/lib/systemd/system/ssh.socket"))


def _enable(root: Path, unit: Path) -> None:
    (root / _UNITS_DIR / "multi-user.target.wants" / unit.name).symlink_to(unit)


def _install_unit(root: Path, name: str) -> None:
    shutil.copy(layout.SLURM_DIR / "nvl-services" / name, root / _UNITS_DIR)
    _enable(root, "/" / _UNITS_DIR / name)


def _wait_until_idle(nodes: list[str]) -> None:
    deadline = time.monotonic() + _BOOT_LIMIT
    asking = ["sinfo", "-hN", "--states=idle", "--responding", "-o", "%N %T"]
    while True:
        listed = subprocess.run(asking, capture_output=True, text=True).stdout.splitlines()
        late = [node for node in nodes if not {f"{node} idle", f"{node} reserved"} & {*listed}]
        if not late:
            return
        if time.monotonic() > deadline:
            raise LabError(f"{late[0]} did not start. {units.last_output(late[0])}")
        time.sleep(1)


def _wait_for_slurm_nvl(nodes: list[str]) -> None:
    """Wait for each node's watcher, and then for the daemon's first pass."""
    # A watcher makes the folder for requests once it follows its node's kernel log.
    watching = f"until [ -d {ChecksFolder().asked} ]; do sleep 1; done"
    for node in nodes:
        boot.administer("timeout", str(_BOOT_LIMIT), "ssh", "-n", node, watching)
    passed = f"until [ -e {boot.HEARTBEAT} ]; do sleep 1; done"
    boot.administer("timeout", str(_BOOT_LIMIT), "sh", "-c", passed)


def main() -> None:
    os.umask(0o022)
    spec = layout.Spec.load(layout.SPEC_FILE)
    boot.say("Configuring Slurm")
    boot.add_users_and_folders(spec)
    boot.configure(spec)
    _lighten_systemd()
    _set_up_ssh(spec.nodes)
    for port, node in enumerate(spec.nodes, _FIRST_SSH_PORT):
        _make_node(node, port)
    write_text("/" / _UNITS_DIR / units.NODE_UNIT.format(""), _NODE_UNIT)
    started = ["slurmctld", *map(units.NODE_UNIT.format, spec.nodes)]
    if not spec.stock:
        _install_unit(Path("/"), "slurm-nvl.service")
        started.append("slurm-nvl")
        for node in spec.nodes:
            _install_unit(_NODES_DIR / node, "slurm-nvl-watch.service")
    boot.say(f"Starting slurmctld and {len(spec.nodes)} nodes")
    boot.administer("systemctl", "enable", "--no-reload", "--now", *started)
    _wait_until_idle(spec.nodes)
    if not spec.stock:
        boot.say("Waiting for the health watchers and the daemon")
        _wait_for_slurm_nvl(spec.nodes)


if __name__ == "__main__":
    try:
        main()
    except NvlError as error:
        sys.exit(str(error))
