"""Each node's watcher. It reports to the daemon through Slurm, and drains nothing."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from slurm_nvl.files.places import CHECKS_FOLDER
from slurm_nvl.health.checker import UNSENT, Checker
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.requests import Requests
from slurm_nvl.health.steps import release_steps_forever
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.rules import FAILED, HEALTHY, Signal
from slurm_nvl.model.settings import Config
from slurm_nvl.slurm.backend import Backend

_POLL = 0.1
_RETRY = 1.0
_log = logging.getLogger(__name__)


def watch(
    nodes: Sequence[str],
    config: Config,
    slurm: Backend,
    ready: Callable[[], None] = lambda: None,
    checks_folder: Callable[[str], Path] = lambda node: Path(CHECKS_FOLDER),
) -> None:
    """Follow each node's kernel log for ever. A report is sent again until Slurm has it.

    `ready` is called once, when every log is being followed.
    """
    checkers = [Checker(node, config, slurm) for node in nodes]
    logs = {checker: KernelLog(checker.log_path) for checker in checkers}
    for log in logs.values():
        log.read()  # skip the old lines: the checker reads those, from its own saved position
    unsent = _unsent({checker: [] for checker in checkers})
    if config.recovery.release_steps:
        _in_background(release_steps_forever, nodes, slurm)
    for checker in checkers if config.health.interval else ():
        _in_background(_check_forever, checker, config.health.interval)
    requests = []
    for checker in checkers:
        try:
            requests.append(Requests(checks_folder(checker.node), checker))
        except OSError as error:
            _log.warning("failed jobs cannot ask for a check of %s: %s", checker.node, error)
    _log.info("watching %s", ", ".join(str(log.path) for log in logs.values()))
    ready()
    while True:
        time.sleep(_RETRY if unsent else _POLL)
        for each in requests:
            each.serve()
        for checker, log in logs.items():
            with contextlib.suppress(FileError):  # the file is briefly missing during a rotation
                signals = log.read().signals.values()
                if events := [s for s in signals if s.verdict(config.health.rules) != HEALTHY]:
                    unsent[checker] = list({*unsent.get(checker, ()), *events})
        unsent = _unsent(unsent)


def _unsent(events: dict[Checker, list[Signal]]) -> dict[Checker, list[Signal]]:
    """Reports them, and gives those that Slurm did not get."""
    left = {}
    for checker, signals in events.items():
        if why := checker.report_events(signals).unsent:
            _log.warning(UNSENT, checker.node, why)
            left[checker] = signals
    return left


def _check_forever(checker: Checker, interval: float) -> None:
    """Probe at whole multiples of the interval, so that a rack's nodes all probe together."""
    urgent = False  # Slurm has not been told of a fault, which cannot wait for the next interval
    while True:
        time.sleep(_RETRY if urgent else interval - time.time() % interval)
        try:
            checked = checker.check(report=True)
            why, urgent = checked.unsent, bool(checked.unsent) and checked.verdict == FAILED
        except Exception as error:  # the log is still followed, and the next check may do better
            why, urgent = repr(error), False
        if why:
            _log.warning(UNSENT, checker.node, why)


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
