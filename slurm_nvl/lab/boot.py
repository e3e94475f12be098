"""Inside a new lab: sets the machine up, starts Slurm, and then keeps the lab alive.

Each line on standard output is a progress message for `lab up`; the last is READY.
"""

from __future__ import annotations

import compileall
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from slurm_nvl.daemon.loop import HEARTBEAT_NAME
from slurm_nvl.files.places import CHECKS_FOLDER
from slurm_nvl.files.text import write_text
from slurm_nvl.lab import gpus, layout, network, production, services, site_build, slurmconf
from slurm_nvl.model.errors import LabError, NvlError
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.racks import Topology
from slurm_nvl.model.settings import Config
from slurm_nvl.site.hooks import shipped
from slurm_nvl.topology.render import render_conf

HEARTBEAT = Path(Config().daemon.state_dir, HEARTBEAT_NAME)  # there after the daemon's first pass
READY = "READY"
_BOOT_LIMIT = 120
_CONFIG = """
topology:
  inventory: {}
  remote_shell: srun --quiet --no-allocate -w {{node}}
health:
  kernel_log: {}
"""
_PROGRAMS = {
    "slurm-nvl": ("slurm_nvl.cli.main", "main"),
    "nvl-sbatch": ("slurm_nvl.submit.wrapper", "main"),
    "nvl-salloc": ("slurm_nvl.submit.wrapper", "salloc"),
    "nvl-srun": ("slurm_nvl.submit.wrapper", "srun"),
}


def say(message: str) -> None:
    print(message, flush=True)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def _folder(path: str | Path, owner: str, mode: int = 0o755) -> None:
    Path(path).mkdir(parents=True, exist_ok=True)
    shutil.chown(path, owner, owner)
    os.chmod(path, mode)


def _append(path: str, line: str) -> None:
    with open(path, "a") as file:
        print(line, file=file)


def _set_up_machine(spec: layout.Spec) -> None:
    socket.sethostname(layout.CONTROLLER)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With 127.0.0.1 alone the resolver thinks that there is no IPv4, and lookups fail.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    if spec.production:
        network.build(spec)
        layout.SCRATCH.mkdir(exist_ok=True)
    add_users_and_folders(spec)
    Path("/etc/munge/munge.key").write_bytes(os.urandom(128))


def add_users_and_folders(spec: layout.Spec) -> None:
    hosts = dict.fromkeys(["localhost", layout.CONTROLLER, *spec.nodes], "127.0.0.1")
    if spec.production:
        hosts |= network.addresses(spec)
    Path("/etc/hosts").write_text("".join(f"{at} {name}\n" for name, at in hosts.items()))
    with contextlib.suppress(OSError):  # in a container it is a mount, and lists no server
        Path("/etc/resolv.conf").unlink()
    users = production.ACCOUNTS if spec.production else [layout.USER]
    for number, user in enumerate(users, layout.USER_ID):
        _append("/etc/passwd", f"{user}:x:{number}:{number}::/home/{user}:/bin/bash")
        _append("/etc/group", f"{user}:x:{number}:")
        _folder(f"/home/{user}", user)
    for path in ("/run/munge", "/var/lib/munge", "/var/log/munge"):
        _folder(path, "munge")
    _folder(layout.LOG_DIR, "slurm")
    _folder("/var/spool/slurmctld", "slurm")
    _folder(CHECKS_FOLDER, "root")
    for node in (*spec.nodes, *spec.cpu_nodes):
        _folder(f"/var/spool/slurmd/{node}", "root")
        _folder(layout.checks_folder(node), "root")
        layout.kernel_log(node).parent.mkdir(exist_ok=True)
        layout.kernel_log(node).touch()
    Path("/usr/local/bin").mkdir(exist_ok=True)
    gpus.install(spec)


def _install_package(code: Path) -> None:
    compileall.compile_dir(code, quiet=1)
    packages = Path("/usr/local/lib/python{}.{}/dist-packages".format(*sys.version_info))
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "slurm-nvl.pth").write_text(f"{code}\n")
    if folders := site_build.python_folders():
        (packages / "site-build.pth").write_text("".join(f"{path}\n" for path in folders))
    for name, (module, function) in _PROGRAMS.items():
        # As pip writes it. Worker processes import the script, and must not run it.
        script = f"#!/usr/bin/python3\nfrom {module} import {function}\n\n"
        script += f'if __name__ == "__main__":\n    {function}()\n'
        write_text(Path("/usr/local/bin", name), script, 0o755)


def _set_site_up(spec: layout.Spec) -> list[str]:
    """Run `slurm-nvl init` as an administrator would, and return the lines that it prints."""
    _folder(Config().daemon.state_dir, "slurm", 0o700)
    inventory = spec.slurm_dir / "inventory.csv"
    rows = [f"{node},{rack.name}\n" for rack in spec.inventory.racks for node in rack.nodes]
    write_text(inventory, "".join(["node,rack\n", *rows]))
    config = shipped("nvl.yaml")
    config = re.sub(r"nodes: \d+", f"nodes: {spec.shape.nodes}", config, count=1)
    config = re.sub(r"spares: \d+", f"spares: {spec.shape.spares}", config, count=1)
    if spec.in_vm:  # whose nodes have ssh and a /dev/kmsg each
        config += f"\ntopology:\n  inventory: {inventory}\n"
    else:
        config += _CONFIG.format(inventory, layout.kernel_log("{node}"))
    if spec.poll_interval:
        config += f"daemon: {{poll_interval: {spec.poll_interval}}}\n"
    command = ["slurm-nvl", "init"]
    if spec.production:
        config += f"partitions: [{', '.join(production.GPU_PARTITIONS)}]\n"
        command.append("--edit-slurm-conf")
    write_text(spec.slurm_dir / "nvl.yaml", config)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"slurm-nvl init failed: {done.stderr}")
    return done.stdout.splitlines()


def _write_slurms_files(spec: layout.Spec, extra_lines: list[str]) -> None:
    for name, text in slurmconf.files(spec, extra_lines).items():
        write_text(spec.slurm_dir / name, text)


def configure(spec: layout.Spec) -> None:
    if not (spec.in_vm and spec.stock):  # where installing it is the administrator's first step
        _install_package(spec.code_dir)
    spec.slurm_dir.mkdir(parents=True, exist_ok=True)
    os.environ.update(spec.variables)
    scripts = {slurmconf.SWEEPER_NAME: slurmconf.SWEEPER}
    if spec.production:
        scripts |= production.scripts()
        _folder(production.SITE_LOG, "root", 0o1777)
    for name, text in scripts.items():
        write_text(spec.slurm_dir / name, text, 0o755)
    if spec.stock:
        topology = render_conf(Topology(spec.inventory.racks, (spec.rack_size,)))
        write_text(spec.slurm_dir / "topology.conf", topology)
        _write_slurms_files(spec, ["TopologyPlugin=topology/block"])
    else:
        _write_slurms_files(spec, [])
        if lines := _set_site_up(spec):
            _write_slurms_files(spec, lines)


def administer(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"{' '.join(command)} failed: {done.stderr or done.stdout}")


def _start(names: list[str], ready: Callable[[], bool]) -> None:
    for name in names:
        services.start(name)
    began = time.monotonic()
    while not ready():
        dead = [name for name in names if not services.running(name)]
        if dead or time.monotonic() > began + _BOOT_LIMIT:
            name = (dead or names)[0]
            raise LabError(f"{name} did not start. {services.last_output(name)}")
        # On a busy machine the looks would take as much CPU as the start itself.
        time.sleep(min(0.05 + (time.monotonic() - began) / 4, 1))


def _start_accounting(spec: layout.Spec) -> None:
    say("Starting mariadb and slurmdbd")
    for path in ("/var/lib/mysql", "/var/lib/mariadb", "/run/mysqld"):
        _folder(path, "mysql")
    # It has no network, and would spend most of its start on making a key.
    write_text(Path("/etc/mysql/conf.d/lab.cnf"), "[client-server]\nskip-ssl\n")
    install = ["mariadb-install-db", "--user=mysql", "--skip-test-db", *services.SMALL_DATABASE]
    subprocess.run(install, check=True, capture_output=True)
    _start(["mariadb"], lambda: "alive" in _output("mariadb-admin", "ping"))
    # slurmdbd would make it, but then fails on a connection that MariaDB's client has reset.
    subprocess.run(["mariadb", "-e", "CREATE DATABASE slurm_acct_db"], check=True)
    write_text(spec.slurm_dir / "slurmdbd.conf", slurmconf.SLURMDBD_CONF, 0o600)
    shutil.chown(spec.slurm_dir / "slurmdbd.conf", "slurm")
    _start(["slurmdbd"], lambda: "normal" in _output("sacctmgr", "-n", "show", "qos"))


def _boot(spec: layout.Spec) -> None:
    say("Configuring Slurm")
    if spec.slurm_from:
        site_build.offer_libraries()
        site_build.check_libraries(spec)
    _set_up_machine(spec)
    configure(spec)
    say("Starting munged and slurmctld")
    _start(["munged"], lambda: bool(_output("munge", "-n")))
    if spec.has_slurmdbd:
        _start_accounting(spec)
    for line in production.sacctmgr_commands(spec) if spec.production else ():
        administer("sacctmgr", "--immediate", *line.split())
    _start(["slurmctld"], lambda: "is UP" in _output("scontrol", "ping"))
    nodes = [*spec.nodes, *spec.cpu_nodes]
    say(f"Starting {len(nodes)} slurmd")
    states = "sinfo", "-h", "-o", "%T", "-n", fold(nodes)
    _start(nodes, lambda: set(_output(*states).split()) == {"idle"})
    for line in production.reservations(spec) if spec.production else ():
        administer("scontrol", "create", *line.split())
    if not spec.stock:
        say("Starting the health watcher and the daemon")
        _start(["watcher"], layout.WATCHER_READY_FILE.exists)
        _start(["daemon"], HEARTBEAT.exists)


def main() -> None:
    """Boot the lab and keep it alive. In a container, the spec is the argument."""
    if sys.argv[1:]:
        layout.RUN_DIR.mkdir()
        layout.SPEC_FILE.write_text(sys.argv[1])
    try:
        _boot(layout.Spec.load(layout.SPEC_FILE))
    except NvlError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # services that end leave no zombie
    say(READY)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
