"""Each node's watcher. It reports to the daemon through Slurm, and drains nothing."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from slurm_nvl.agent.checker import UNSENT, Checker
from slurm_nvl.agent.leftovers import Leftovers
from slurm_nvl.agent.presence import Presence
from slurm_nvl.agent.probe_requests import ProbeRequests
from slurm_nvl.agent.relay import Relay
from slurm_nvl.agent.routine import start_routine_checks
from slurm_nvl.agent.step_releaser import release_steps_forever
from slurm_nvl.agent.stopper import Stopper
from slurm_nvl.agent.watchdogs import Watchdogs
from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.files.places import CHECKS_FOLDER, KEPT, STOPPED
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.model.rules import HEALTHY, Signal
from slurm_nvl.model.settings import Config
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.own_job import OwnJob
from slurm_nvl.slurm.rack_mates import RackMates

POLL = 0.1  # seconds between looks at the kernel log and at failed jobs' requests
_RETRY = 1.0
_log = logging.getLogger(__name__)


def watch(
    nodes: Sequence[str],
    config: Config,
    slurm: Backend,
    ready: Callable[[], None] = lambda: None,
    checks_folder: Callable[[str], Path] = lambda node: Path(CHECKS_FOLDER),
    poll: float = POLL,
) -> None:
    """Follow each node's kernel log for ever. A report is sent again until Slurm has it.

    `ready` is called once, when every log is being followed.
    """
    spool = _asked_once(slurm, "SlurmdSpoolDir")
    checkers = [Checker(node, config, slurm, spool) for node in nodes]
    logs = {checker: KernelLog(checker.log_path) for checker in checkers}
    for log in logs.values():
        log.read()  # skip the old lines: the checker reads those, from its own saved position
    unsent = _unsent({checker: [] for checker in checkers})
    _in_background(_confirm_forever, checkers)
    if config.recovery.release_steps:
        _in_background(release_steps_forever, nodes, slurm, spool)
    if not config.daemon.observe_only:  # a watchdog writes its job's Comment
        _in_background(Watchdogs(nodes, config, spool).start_forever)
    requests = []
    for checker in checkers:
        folder, ask_rack = checks_folder(checker.node), partial(RackMates().rack_of, checker.node)
        stopper = Stopper(checker.node, slurm, folder / STOPPED, spool)
        presence = Presence(checker, slurm, stopper, ask_rack, bool(config.recovery.silence))
        _in_background(presence.run_forever)
        _in_background(Leftovers(folder / KEPT).tend_forever)
        try:
            checks = ChecksFolder(str(folder))
            requests.append(ProbeRequests(checks, checker))
            relay = Relay(checks.relay, checker.node, OwnJob(config.daemon.command_timeout))
            _in_background(relay.serve_forever)
        except OSError as error:
            _log.warning("failed jobs cannot ask for a check of %s: %s", checker.node, error)
    if config.health.interval:
        _in_background(start_routine_checks, checkers, config.health.interval, slurm)
    _log.info("watching %s", ", ".join(str(log.path) for log in logs.values()))
    ready()
    while True:
        time.sleep(_RETRY if unsent else poll)
        for each in requests:
            each.serve()
        for checker, log in logs.items():
            with contextlib.suppress(FileError):  # the file is briefly missing during a rotation
                signals = log.read().signals.values()
                if events := [s for s in signals if s.verdict(config.health.rules) != HEALTHY]:
                    unsent[checker] = list({*unsent.get(checker, ()), *events})
        unsent = _unsent(unsent)


def _confirm_forever(checkers: list[Checker]) -> None:
    while True:
        time.sleep(_RETRY)
        for checker in checkers:
            with contextlib.suppress(SlurmError):
                checker.unsaved.confirm()


def _asked_once(slurm: Backend, name: str) -> Callable[[], str]:
    """Return a getter of a Slurm setting, for which only the first thread calls the controller."""
    turn, ask = threading.Lock(), cache(lambda: slurm.setting(name))

    def setting() -> str:
        with turn:
            return ask()

    return setting


def _unsent(events: dict[Checker, list[Signal]]) -> dict[Checker, list[Signal]]:
    """Report each node's events, and return those that Slurm did not get."""
    left = {}
    for checker, signals in events.items():
        if why := checker.report_events(signals).unsent:
            _log.warning(UNSENT, checker.node, why)
            left[checker] = signals
    return left


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
