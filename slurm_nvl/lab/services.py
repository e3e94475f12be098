"""Inside a lab: starting and ending its long-running processes. Each node is one of them."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from slurm_nvl.files.places import CHECKS_FOLDER, SHIPPED_FOLDER
from slurm_nvl.lab import layout, network
from slurm_nvl.lab.process import Process
from slurm_nvl.model.errors import LabError

# Name: the user that runs it, and its command.
_SERVICES = {
    "munged": ("munge", ["munged", "--foreground", "--num-threads=4"]),
    # Detached, it outlives a configuration that it rejects, as under systemd. With -D it would die.
    "slurmctld": ("slurm", ["slurmctld"]),
    "daemon": ("slurm", ["slurm-nvl", "daemon"]),
    "watcher": ("root", ["python3", "-m", "slurm_nvl.lab.watchers"]),
}
NAMES = tuple(_SERVICES)
# Tells the watchers' service that a node has booted or thawed. It does no harm if it comes early.
NODE_IS_BACK = signal.SIGURG
# On a cluster no service competes with the jobs of every node. One that is starved here would make
# the nodes take themselves to be cut off.
_SERVICE_NICENESS = -10
_WATCHER_LIMIT = 30  # seconds that a reboot waits for the node's watcher
# Everything in a lab is in memory, and by default MariaDB fills over 100 MB of it as it starts.
SMALL_DATABASE = [
    "--innodb-log-file-size=8M",
    "--innodb-log-buffer-size=2M",
    "--key-buffer-size=1M",
    "--innodb-undo-tablespaces=0",
    "--aria-pagecache-buffer-size=4M",
]
_SERVICES |= {
    "mariadb": ("mysql", ["mariadbd", "--skip-networking", "--skip-grant-tables", *SMALL_DATABASE]),
    "slurmdbd": ("slurm", ["slurmdbd", "-D"]),
}


def _spec() -> layout.Spec:
    return layout.Spec.load(layout.SPEC_FILE)


def _node_command(node: str) -> list[str]:
    """Return a node's command. It has its own process table, so a crash takes its steps too."""
    namespaces = ["unshare", "--pid", "--kill-child", "--mount-proc", "--uts"]
    script = 'hostname "$0" && mount --no-mtab --bind "$1" "$2" && '
    # hwloc's plugins look for devices that no lab node has, at each start of slurmd and of a step.
    slurmd = 'HWLOC_PLUGINS_PATH=/nonexistent exec tini -- slurmd -D -N "$0"'
    spec = _spec()
    if spec.production:
        namespaces.append("--net")
        script += f"{network.plugging_in(node, spec)} && "
        for local in ("/dev/shm", layout.SCRATCH):
            mount = f"mount --no-mtab -t tmpfs -o mode=1777 node {local}"
            if spec.slurm_from:  # whose prefix may be in there, as a few links
                mount = f"(cd {local} && {mount} && cp -RP . {local})"
            script += f"{mount} && "
    if spec.slurm_from:
        # A munged decodes each credential once, and only a build with --enable-multiple-slurmd
        # forgives that. So each node has its own.
        script += "mount --no-mtab -t tmpfs -o mode=755,uid=munge node /run/munge && "
        script += "setpriv --reuid=munge --regid=munge --clear-groups "
        script += "munged --log-file=/run/munge/log --seed-file=/run/munge/seed && "
    if spec.configless:
        for own in (layout.SLURM_DIR, layout.CONFIGLESS_DIR, Path(SHIPPED_FOLDER).parent):
            script += f"mkdir -p {own} && mount --no-mtab -t tmpfs -o mode=755 node {own} && "
        slurmd = f"unset SLURM_CONF && {slurmd} --conf-server lab"
    script += slurmd
    return [*namespaces, "sh", "-c", script, node, str(layout.checks_folder(node)), CHECKS_FOLDER]


def _pid_file(name: str) -> Path:
    return layout.RUN_DIR / f"{name}.pid"


def record(name: str, pid: int) -> None:
    if process := Process.of(pid):
        process.record(_pid_file(name))


def watcher_of(node: str) -> str:
    """Return the name under which the watcher on a production node is recorded."""
    return f"{node}.watcher"


def watcher_ready_file(node: str) -> Path:
    return layout.RUN_DIR / f"{watcher_of(node)}.ready"


def running(name: str) -> Process | None:
    return _controller() if name == "slurmctld" else Process.recorded(_pid_file(name))


def _controller() -> Process | None:
    """Find slurmctld by its own pid file, as it gets a new process id at each reconfigure."""
    with contextlib.suppress(OSError, ValueError):
        process = Process.of(int(layout.CONTROLLER_PID_FILE.read_text().split("\n")[0]))
        if process and process.alive:
            reused = not Path(f"/proc/{process.pid}/comm").read_text().startswith("slurmctld")
            return None if reused else process
    return None


def output_file(name: str) -> Path:
    return layout.LOG_DIR / f"{name}.out"


def last_output(name: str) -> str:
    paths = filter(Path.exists, [output_file(name), layout.LOG_DIR / f"{name}.log"])
    lines = [line for path in paths for line in path.read_text(errors="replace").splitlines()]
    return "\n".join(["Its output ends:", *lines[-8:]])


def start(name: str) -> None:
    """Start a service or a node, unless it runs."""
    if running(name):
        return
    reboots = name not in _SERVICES and _pid_file(name).exists()
    if reboots:
        _forget_last_boot(name)
    user, command = _SERVICES.get(name) or ("root", _node_command(name))
    with open(output_file(name), "a") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            user=user,
            group=user,
            extra_groups=[],
            cwd="/",
            # A service runs the installed package, as on a cluster.
            env={key: text for key, text in os.environ.items() if key != "PYTHONPATH"},
            start_new_session=True,
        )
    if name in _SERVICES:
        with contextlib.suppress(OSError):  # a container may forbid it
            os.setpriority(os.PRIO_PROCESS, child.pid, _SERVICE_NICENESS)
    if name == "slurmctld":
        deadline = time.monotonic() + 30
        while not running(name):
            if time.monotonic() > deadline:
                raise LabError(f"{name} did not start. {last_output(name)}")
            time.sleep(0.02)
    else:
        record(name, child.pid)
    if reboots:
        _wait_for_watcher(name)


def booted_init(node: str) -> Process | None:
    """Return a node's first process, once that has set the node up. None if the node is off."""
    while process := running(node):
        with contextlib.suppress(OSError):
            for init in process.descendants()[:1]:
                if Path(f"/proc/{init.pid}/comm").read_text() == "tini\n":
                    return init
        time.sleep(0.01)
    return None


def _wait_for_watcher(node: str) -> None:
    """Have the node's watcher started, so that it sees a fault that follows at once."""
    spec, service = _spec(), running("watcher")
    if not (service and spec.production and node in spec.nodes):
        return
    service.send(NODE_IS_BACK)
    deadline = time.monotonic() + _WATCHER_LIMIT
    while service.alive and is_awake(node) and time.monotonic() < deadline:
        if watcher_ready_file(node).exists():
            return
        time.sleep(0.02)


def stop(name: str, number: signal.Signals) -> None:
    if process := running(name):
        process.send(number, wait=60)
    for node in _spec().nodes if name == "watcher" else ():
        stop(watcher_of(node), signal.SIGKILL)  # even on a frozen node


def freeze(nodes: Sequence[str]) -> None:
    """Stop every process of these nodes where it stands, with its sockets left open."""
    if (spec := _spec()).production:
        network.cut(nodes, network.FROZEN, spec)
    for node in nodes:
        if process := running(node):
            with open(_frozen(node), "a") as stopped:
                for _ in range(2):  # again, for anything forked meanwhile
                    for member in process.descendants()[1:]:  # [0] is the node's init
                        if not member.stopped:
                            print(member.pid, member.birth, file=stopped, flush=True)
                            member.send(signal.SIGSTOP)


def thaw(nodes: Sequence[str]) -> None:
    """Wake the processes that `freeze` stopped, and none that were stopped before it."""
    if (spec := _spec()).production:
        network.reconnect(nodes, spec, [network.FROZEN])
    for path in map(_frozen, nodes):
        with contextlib.suppress(FileNotFoundError):
            # Children first, so that no parent wakes to find its child stopped.
            for pid, birth in map(str.split, reversed(path.read_text().splitlines())):
                Process(int(pid), birth).send(signal.SIGCONT)
            path.unlink()
    if service := running("watcher"):
        service.send(NODE_IS_BACK)


def _frozen(node: str) -> Path:
    return layout.RUN_DIR / f"{node}.frozen"


def is_awake(node: str) -> bool:
    return bool(running(node)) and not _frozen(node).exists()


def power_off(node: str) -> None:
    if _spec().production:
        network.unplug(node)  # first, or its peers would see its sockets close
    if process := running(node):
        for init in process.descendants()[:1]:
            init.send(signal.SIGKILL, wait=60)
        process.send(signal.SIGKILL, wait=60)
    _forget_last_boot(node)


def _forget_last_boot(node: str) -> None:
    """Remove what a node that has ended leaves outside its own namespaces."""
    _frozen(node).unlink(missing_ok=True)
    if (spec := _spec()).production:
        network.unplug(node)
        network.reconnect([node], spec, [network.FROZEN])
        watcher_ready_file(node).unlink(missing_ok=True)
        for entry in layout.checks_folder(node).iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
