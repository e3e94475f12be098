"""Inside a lab: starting and ending its long-running processes. Each node is one of them."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import time
from pathlib import Path

from slurm_nvl.files.places import CHECKS_FOLDER, SHIPPED_FOLDER, STOPPED
from slurm_nvl.lab import layout
from slurm_nvl.lab.process import Process
from slurm_nvl.model.errors import LabError

# Name: the user that runs it, and its command.
_SERVICES = {
    "munged": ("munge", ["munged", "--foreground", "--num-threads=4"]),
    # Detached, it outlives a configuration that it rejects, as under systemd. With -D it would die.
    "slurmctld": ("slurm", ["slurmctld"]),
    "daemon": ("slurm", ["slurm-nvl", "daemon"]),
    "watcher": ("root", ["python3", "-m", "slurm_nvl.lab.inside", "watch"]),
}
NAMES = tuple(_SERVICES)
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


def _node_command(node: str) -> list[str]:
    """A node has its own process table, so a crash takes slurmd and its job steps together."""
    namespaces = ["unshare", "--pid", "--kill-child", "--mount-proc", "--uts"]
    script = 'hostname "$0" && mount --no-mtab --bind "$1" "$2" && '
    slurmd = 'exec tini -- slurmd -D -N "$0"'
    spec = layout.Spec.load(layout.SPEC_FILE)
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


def _record(name: str) -> Path:
    return layout.RUN_DIR / f"{name}.pid"


def running(name: str) -> Process | None:
    return _controller() if name == "slurmctld" else Process.recorded(_record(name))


def _controller() -> Process | None:
    """slurmctld gets a new process id at each reconfigure, so it is found by its own pid file."""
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
            start_new_session=True,
        )
    if name == "slurmctld":
        deadline = time.monotonic() + 30
        while not running(name):
            if time.monotonic() > deadline:
                raise LabError(f"{name} did not start. {last_output(name)}")
            time.sleep(0.02)
    elif process := Process.of(child.pid):
        process.record(_record(name))


def stop(name: str, number: signal.Signals) -> None:
    if process := running(name):
        process.send(number, wait=60)


def freeze(node: str, number: signal.Signals = signal.SIGSTOP) -> None:
    """Stop every process of a node where it stands, with its sockets left open. SIGCONT thaws.

    Its watcher runs on and reaches no one, as if the node's cable were pulled. A thaw leaves the
    processes that the watcher has stopped meanwhile to the watcher.
    """
    thaws, stopped = number == signal.SIGCONT, layout.checks_folder(node) / STOPPED
    left = stopped.read_text().split()[1::3] if thaws and stopped.exists() else []
    if process := running(node):
        _frozen(node).touch()
        for _ in range(2):  # again, for anything forked meanwhile
            for member in process.descendants()[1:]:  # [0] is the node's init
                if str(member.pid) not in left:
                    member.send(number)
    if thaws:
        _frozen(node).unlink(missing_ok=True)


def _frozen(node: str) -> Path:
    return layout.RUN_DIR / f"{node}.frozen"


def is_reachable(node: str) -> bool:
    return bool(running(node)) and not _frozen(node).exists()


def power_off(node: str) -> None:
    if process := running(node):
        for init in process.descendants()[:1]:
            init.send(signal.SIGKILL, wait=60)
        process.send(signal.SIGKILL, wait=60)
    _frozen(node).unlink(missing_ok=True)
