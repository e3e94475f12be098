"""Each node's watcher. It reports to the daemon through Slurm, and drains nothing."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from slurm_nvl.core.errors import SlurmError
from slurm_nvl.core.reports import with_report
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.steps import release_steps_forever
from slurm_nvl.health.xid import fault_in
from slurm_nvl.slurm.client import Client

_POLL = 0.1
_RETRY = 1.0
_log = logging.getLogger(__name__)


def watch_logs(paths: Mapping[str, Path], slurm: Client, release_steps: bool = True) -> None:
    """Follow each node's kernel log for ever. A report is sent again until Slurm has it."""
    logs = {node: KernelLog(path) for node, path in paths.items()}
    if release_steps:
        threading.Thread(
            target=release_steps_forever, args=(list(logs), slurm), daemon=True
        ).start()
    _log.info("watching %s", ", ".join(map(str, paths.values())))
    unsent: dict[str, str] = {}
    while True:
        for node, log in logs.items():
            for fault in filter(None, map(fault_in, log.new_lines())):
                unsent.setdefault(node, fault)
        unsent = {node: fault for node, fault in unsent.items() if not _report(node, fault, slurm)}
        time.sleep(_RETRY if unsent else _POLL)


def _report(node: str, fault: str, slurm: Client) -> bool:
    try:
        comment = with_report(slurm.node(node).comment, fault)
        slurm.control("update", NodeName=node, Comment=comment)
    except SlurmError as error:
        _log.warning("could not report %s on %s, and will try again: %s", fault, node, error)
        return False
    _log.info("reported %s on %s", fault, node)
    return True
