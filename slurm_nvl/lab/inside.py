"""Inside a running lab: what `lab fail`, `lab repair` and `lab service` do there."""

from __future__ import annotations

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from slurm_nvl.files import processes
from slurm_nvl.files.places import found_config
from slurm_nvl.lab import gpus, layout, services, units
from slurm_nvl.lab.process import Process
from slurm_nvl.model.errors import LabError, NvlError
from slurm_nvl.slurm.stepd import is_numbered

_XID = "NVRM: Xid (PCI:0018:01:00): 79, pid=4242, name=python3, GPU has fallen off the bus.\n"
_LINK_XID = (
    "NVRM: Xid (PCI:0018:01:00): 149, NETIR_LINK_DOWN  Fatal   XC0 i0 Link 07 (0x0210e5c6 0x0)\n"
)


class _Manager(Protocol):
    """What starts and ends the lab's services and nodes."""

    def running(self, name: str) -> object: ...
    def last_output(self, name: str) -> str: ...
    def start(self, name: str) -> None: ...
    def stop(self, name: str, number: signal.Signals) -> None: ...
    def freeze(self, node: str, number: signal.Signals = ...) -> None: ...
    def power_off(self, node: str) -> None: ...


def _manager() -> _Manager:
    if layout.Spec.load(layout.SPEC_FILE).in_vm:
        return units
    return services


def fail(node: str, how: str) -> None:
    if how == "crash":
        _manager().power_off(node)
    elif how == "hang":
        _manager().freeze(node)
    elif how == "stall":
        _stall(node)
    elif how == "gpu":
        gpus.lose_one(node, layout.Spec.load(layout.SPEC_FILE))
    else:
        with open(layout.kernel_log(node), "a") as log:
            log.write(_XID)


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
        for node in nodes:
            _manager().freeze(node)
        time.sleep(float(seconds))
    finally:
        for node in nodes:
            _manager().freeze(node, signal.SIGCONT)


def fail_switch(*nodes: str) -> None:
    for node in filter(_manager().running, nodes):  # one that has crashed logs nothing
        with open(layout.kernel_log(node), "a") as log:
            log.write(_LINK_XID)


def reboot_rack(*nodes: str) -> None:
    for node in nodes:
        reboot(node)


def repair_rack(*nodes: str) -> None:
    """With a check of each node, which the watcher would otherwise make only at its interval."""
    reboot_rack(*nodes)
    for node in nodes if found_config() else ():
        check = ["slurm-nvl", "health", "check", "--report", "--node", node]
        if _manager() is units:
            check = ["ssh", "-n", node, *check]
        subprocess.run(check, capture_output=True)
    for node in nodes:
        _resume(node)


def reboot(node: str) -> None:
    """Restart a node with a new kernel log and healthy GPUs."""
    if _state(node) in ("allocated", "mixed"):
        # Slurm notices a real reboot by the node's boot time. Lab nodes all have the host's, so
        # the node is set down here to end its jobs.
        _scontrol("update", f"NodeName={node}", "State=DOWN", "Reason=lab repair")
    _manager().power_off(node)
    layout.kernel_log(node).write_text(f"Linux version {os.uname().release} ({time.time()})\n")
    gpus.restore(node, layout.Spec.load(layout.SPEC_FILE))
    _manager().start(node)


def repair(node: str) -> None:
    """Reboot the node and resume it, as an administrator would."""
    reboot(node)
    _resume(node)


def _resume(node: str) -> None:
    deadline = time.monotonic() + 60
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


def watch() -> None:
    """Each node's health watcher. The plain site has them all in one process, to keep it small."""
    from dataclasses import replace

    from slurm_nvl.config import load_config
    from slurm_nvl.files.logs import start_logging
    from slurm_nvl.health.watch import POLL, watch as watch_nodes
    from slurm_nvl.lab.network import LabNetwork
    from slurm_nvl.slurm.commands import connect

    config = load_config()
    if config.health.kernel_log == "/dev/kmsg":  # which is the whole machine's
        health = replace(config.health, kernel_log=str(layout.kernel_log("{node}")))
        config = replace(config, health=health)
    start_logging(config.daemon.log_format)

    def run(nodes: list[str], ready: Callable[[], None]) -> None:
        network, poll = LabNetwork(spec), max(POLL, 0.4 * spec.poll_interval)
        watch_nodes(nodes, config, connect(config), ready, layout.checks_folder, network, poll)

    spec = layout.Spec.load(layout.SPEC_FILE)
    if spec.production:
        _in_a_process_each(spec.nodes, run)
    else:
        run(spec.nodes, layout.WATCHER_READY_FILE.touch)


def _in_a_process_each(
    nodes: list[str], run: Callable[[list[str], Callable[[], None]], None]
) -> None:
    """Forked, so that the package is imported once. They end when this process does."""
    parent_lives, parent = os.pipe()
    all_ready, not_ready = os.pipe()

    def end_with_parent() -> None:
        os.read(parent_lives, 1)
        os._exit(0)

    gc.freeze()  # or each child's first collection would copy every page
    for node in nodes:
        if not os.fork():
            os.close(parent)
            os.setsid()  # Linux shares the CPU out by session, and a real watcher has its own node
            threading.Thread(target=end_with_parent, daemon=True).start()
            run([node], lambda: os.close(not_ready))
    os.close(not_ready)
    os.read(all_ready, 1)
    layout.WATCHER_READY_FILE.touch()
    os.wait()
    raise LabError("a node's watcher has ended")


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except NvlError as error:
        sys.exit(str(error))
