"""Inside a virtual machine: what `services` does in other labs, done through systemd."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Sequence

from slurm_nvl.lab import layout
from slurm_nvl.model.errors import LabError

NODE_UNIT = "lab-node@{}.service"
_UNITS = {"munged": "munge", "slurmctld": "slurmctld", "daemon": "slurm-nvl"}


def _systemctl(name: str, *words: str) -> list[subprocess.CompletedProcess[str]]:
    """Run systemctl on a service or a node. The watcher is a unit of each node that is up."""
    if name == "watcher":
        nodes = filter(running, layout.Spec.load(layout.SPEC_FILE).nodes)
        lines = [["ssh", "-n", node, "systemctl", *words, "slurm-nvl-watch"] for node in nodes]
    else:
        lines = [["systemctl", *words, _UNITS.get(name) or NODE_UNIT.format(name)]]
    return [subprocess.run(line, capture_output=True, text=True) for line in lines]


def _systemctl_or_fail(name: str, *words: str) -> None:
    for done in _systemctl(name, *words):
        if done.returncode:
            raise LabError(f"{' '.join(done.args)} failed: {done.stderr.strip()}")


def running(name: str) -> bool:
    shown = _systemctl(name, "show", "--property=ActiveState,FreezerState")
    wanted = {"ActiveState=active", "FreezerState=running"}
    return any(set(done.stdout.split()) == wanted for done in shown)


def last_output(name: str) -> str:
    return "".join(done.stdout for done in _systemctl(name, "status", "--lines=8"))


def start(name: str) -> None:
    _systemctl_or_fail(name, "start")


def stop(name: str, number: signal.Signals) -> None:
    if number == signal.SIGKILL:
        _systemctl(name, "kill", "--signal=KILL")  # which fails if it does not run
    _systemctl_or_fail(name, "stop")


def freeze(nodes: Sequence[str]) -> None:
    for node in nodes:
        _systemctl(node, "freeze")  # unless it is off


def thaw(nodes: Sequence[str]) -> None:
    for node in nodes:
        _systemctl(node, "thaw")


def power_off(node: str) -> None:
    _systemctl(node, "kill", "--signal=KILL")
    thaw([node])  # systemd stops no frozen unit
    _systemctl_or_fail(node, "stop")
