"""Inside a lab: the service that runs the nodes' health watchers.

On the production site each runs on its node. The other sites have them all in this one process,
to stay small.
"""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from slurm_nvl.agent.watcher import POLL, watch
from slurm_nvl.config import load_config
from slurm_nvl.files.logs import start_logging
from slurm_nvl.lab import layout, services
from slurm_nvl.lab.process import Process
from slurm_nvl.model.errors import LabError, NvlError
from slurm_nvl.slurm.commands import connect

_Watch = Callable[[list[str], Callable[[], None]], None]  # given nodes, and what to call when ready
_LIBC = ctypes.CDLL(None, use_errno=True)  # os.setns needs Python 3.12


def _join(namespace: int) -> None:
    if _LIBC.setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot enter the node")
    os.close(namespace)


def _namespace(pid: int, kind: str) -> int:
    return os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)


def _move_into(init: Process) -> None:
    """Take a node's network, host name and mounts."""
    for namespace in [_namespace(init.pid, kind) for kind in ("net", "uts", "mnt")]:
        _join(namespace)


class _OnEachNode:
    """Keeps a watcher on each node that is up. They end when this process does.

    They are forked, since starting Python for each node would take longer than the rest of a boot.
    """

    def __init__(self, nodes: list[str], run: _Watch) -> None:
        self._nodes, self._run = nodes, run
        self._inits: dict[str, Process] = {}  # of the boot in which each node last got a watcher
        self._service_lives, self._lifeline = os.pipe()

    def serve_forever(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, [services.NODE_IS_BACK])
        gc.freeze()  # or each child's first collection would copy every page
        self._start_missing()
        for node in self._inits:
            while services.is_awake(node) and not services.watcher_ready_file(node).exists():
                if not services.running(services.watcher_of(node)):
                    raise LabError(f"the watcher of {node} has ended")
                time.sleep(0.02)
        layout.WATCHER_READY_FILE.touch()
        while True:
            signal.sigwait([services.NODE_IS_BACK])
            self._start_missing()

    def _start_missing(self) -> None:
        for node in filter(services.is_awake, self._nodes):
            known = self._inits.get(node)
            if not (known and known.alive) and (init := services.booted_init(node)):
                self._inits[node] = init
                try:
                    self._start(node, init)
                except OSError as error:  # it may have crashed meanwhile
                    print(f"{node} gets no watcher: {error}", file=sys.stderr)

    def _start(self, node: str, init: Process) -> None:
        """Fork twice, so that the node's init adopts the watcher."""
        services.watcher_ready_file(node).unlink(missing_ok=True)
        _join(_namespace(init.pid, "pid"))  # which applies to children only
        recorded, unrecorded = os.pipe()
        try:
            if not (child := os.fork()):
                try:
                    if not os.fork():
                        self._be_watcher(node, init, unrecorded)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        finally:
            os.close(unrecorded)
            os.read(recorded, 1)
            os.close(recorded)

    def _be_watcher(self, node: str, init: Process, unrecorded: int) -> None:
        os.close(self._lifeline)
        os.setsid()  # Linux shares the CPU out by session, and a real watcher has its own node
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [services.NODE_IS_BACK])
        services.record(services.watcher_of(node), int(os.readlink("/proc/self")))  # the lab's id
        os.close(unrecorded)
        _move_into(init)
        threading.Thread(target=self._end_with_service, daemon=True).start()
        self._run([node], services.watcher_ready_file(node).touch)

    def _end_with_service(self) -> None:
        os.read(self._service_lives, 1)
        os._exit(0)


def main() -> None:
    spec, config = layout.Spec.load(layout.SPEC_FILE), load_config()
    if config.health.kernel_log == "/dev/kmsg":  # which is the whole machine's
        health = replace(config.health, kernel_log=str(layout.kernel_log("{node}")))
        config = replace(config, health=health)
    start_logging(config.daemon.log_format)
    poll = max(POLL, 0.4 * spec.poll_interval)

    def run(nodes: list[str], ready: Callable[[], None]) -> None:
        watch(nodes, config, connect(config), ready, layout.checks_folder, poll=poll)

    if spec.production:
        _OnEachNode(spec.nodes, run).serve_forever()
    run(spec.nodes, layout.WATCHER_READY_FILE.touch)


if __name__ == "__main__":
    try:
        main()
    except NvlError as error:
        sys.exit(str(error))
