"""Inside a running lab: what `lab fail`, `reconnect`, `repair` and `service` do there."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Protocol

from slurm_nvl.files import processes
from slurm_nvl.files.places import found_config
from slurm_nvl.lab import gpus, layout, network, services, units
from slurm_nvl.lab.process import Process
from slurm_nvl.model.errors import LabError, NvlError
from slurm_nvl.slurm.stepd import is_numbered

# The pid varies, or the log after a repair and a second fault could end exactly as the last did.
_XID = "NVRM: Xid (PCI:0018:01:00): 79, pid={pid}, name=python3, GPU has fallen off the bus.\n"
_LINK_XID = (
    "NVRM: Xid (PCI:0018:01:00): 149, NETIR_LINK_DOWN  Fatal   XC0 i0 Link 07 (0x0210e5c6 0x0)\n"
)


class _Manager(Protocol):
    """What starts and ends the lab's services and nodes."""

    def running(self, name: str) -> object: ...
    def last_output(self, name: str) -> str: ...
    def start(self, name: str) -> None: ...
    def stop(self, name: str, number: signal.Signals) -> None: ...
    def freeze(self, nodes: Sequence[str]) -> None: ...
    def thaw(self, nodes: Sequence[str]) -> None: ...
    def power_off(self, node: str) -> None: ...


def _manager() -> _Manager:
    if layout.Spec.load(layout.SPEC_FILE).in_vm:
        return units
    return services


def fail(node: str, how: str) -> None:
    if how == "crash":
        _manager().power_off(node)
    elif how == "hang":
        _manager().freeze([node])
    elif how == "stall":
        _stall(node)
    elif how == "gpu":
        gpus.lose_one(node, layout.Spec.load(layout.SPEC_FILE))
    else:
        with open(layout.kernel_log(node), "a") as log:
            log.write(_XID.format(pid=os.getpid()))


def _stall(node: str) -> None:
    """Stop the processes of the node's job steps. Its slurmd and any batch script go on."""
    stopped = False
    for pid in processes.all_ids():
        variables = processes.environment_of(pid)
        is_a_task = is_numbered(variables.get("SLURM_STEP_ID", ""))
        if is_a_task and variables.get("SLURMD_NODENAME") == node and (process := Process.of(pid)):
            process.send(signal.SIGSTOP)
            stopped = True
    if not stopped:
        raise LabError(f"no job step runs on {node}: name a node that 'squeue --steps' lists")


def blip(seconds: str, *nodes: str) -> None:
    try:
        _manager().freeze(nodes)
        time.sleep(float(seconds))
    finally:
        _manager().thaw(nodes)


def cut(how: str, *nodes: str) -> None:
    network.cut(nodes, how, layout.Spec.load(layout.SPEC_FILE))


def reconnect(*nodes: str) -> None:
    if (spec := layout.Spec.load(layout.SPEC_FILE)).production:
        network.reconnect(nodes, spec)


def fail_switch(*nodes: str) -> None:
    for node in filter(_manager().running, nodes):  # one that has crashed logs nothing
        with open(layout.kernel_log(node), "a") as log:
            log.write(_LINK_XID)


def reboot_rack(*nodes: str) -> None:
    for node in nodes:
        reboot(node)


def repair_rack(*nodes: str) -> None:
    """Reboot, check and resume the nodes. The watcher would check them only at its interval."""
    reboot_rack(*nodes)
    for node in nodes if found_config() else ():
        check = ["slurm-nvl", "health", "check", "--report", "--node", node]
        if _manager() is units:
            check = ["ssh", "-n", node, *check]
        subprocess.run(check, capture_output=True)
    for node in nodes:
        _resume(node)


def reboot(node: str) -> None:
    """Restart a node with a new kernel log, healthy GPUs and no cut."""
    if _state(node) in ("allocated", "mixed"):
        # Slurm notices a real reboot by the node's boot time. Lab nodes all have the host's, so
        # the node is set down here to end its jobs.
        _scontrol("update", f"NodeName={node}", "State=DOWN", "Reason=lab repair")
    _manager().power_off(node)
    reconnect(node)
    layout.kernel_log(node).write_text(f"Linux version {os.uname().release} ({time.time()})\n")
    gpus.restore(node, layout.Spec.load(layout.SPEC_FILE))
    _manager().start(node)


def repair(node: str) -> None:
    """Reboot the node and resume it, as an administrator would."""
    reboot(node)
    _resume(node)


def _resume(node: str) -> None:
    # Slurm hears it at its next round of pings, which nodes that are cut off can hold up for long.
    deadline = time.monotonic() + 180
    while True:
        _manager().start(node)  # again if it has exited, as a service manager would
        _scontrol("update", f"NodeName={node}", "State=RESUME")
        if _state(node) in ("idle", "reserved", "planned", "allocated", "mixed", "maint"):
            return
        if time.monotonic() > deadline:
            raise LabError(f"{node} is still {_state(node)}. {_manager().last_output(node)}")
        time.sleep(0.1)


def _scontrol(*arguments: str) -> None:
    subprocess.run(["scontrol", *arguments], capture_output=True)


def _state(node: str) -> str:
    command = ["sinfo", "-hN", "-n", node, "-o", "%T"]
    states = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return states[0].rstrip("-") if states else "unknown"


def service(name: str, verb: str) -> None:
    installed = found_config() or _manager().running(name)
    if name in ("daemon", "watcher") and not installed:
        raise LabError(f"a --stock lab has no {name} until 'slurm-nvl init' has run in it")
    if verb != "start":
        _manager().stop(name, signal.SIGKILL if verb == "kill" else signal.SIGTERM)
    if verb in ("start", "restart"):
        _manager().start(name)


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except NvlError as error:
        sys.exit(str(error))
