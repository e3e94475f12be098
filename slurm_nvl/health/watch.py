"""Each node's watcher. It reports to the daemon through Slurm, and drains nothing."""

from __future__ import annotations

import contextlib
import logging
import random
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from slurm_nvl.files.places import CHECKS_FOLDER, STOPPED
from slurm_nvl.health.checker import UNSENT, Checker
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.presence import Presence
from slurm_nvl.health.requests import Requests
from slurm_nvl.health.steps import release_steps_forever
from slurm_nvl.health.stopper import Stopper
from slurm_nvl.health.watchdogs import Watchdogs
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.model.rules import HEALTHY, Signal
from slurm_nvl.model.settings import Config
from slurm_nvl.policy.hold import in_trouble
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.rack_mates import RackMates

POLL = 0.1  # seconds between looks at the kernel log and at failed jobs' requests
_RETRY = 1.0
_SPREAD = 2.0  # seconds over which the nodes of a failed job ask Slurm about themselves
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
    for checker in checkers if config.recovery.silence else ():
        _in_background(_presence(checker, slurm, checks_folder(checker.node), spool).run_forever)
    requests = {}
    for checker in checkers:
        untroubled = partial(_untroubled, checker.node, config, slurm)
        try:
            requests[checker] = Requests(checks_folder(checker.node), checker, untroubled)
        except OSError as error:
            _log.warning("failed jobs cannot ask for a check of %s: %s", checker.node, error)

    def doubt(checker: Checker) -> None:
        if checker in requests:
            requests[checker].doubt()

    if config.health.interval:
        _in_background(_start_checks, checkers, config.health.interval, slurm, doubt)
    _log.info("watching %s", ", ".join(str(log.path) for log in logs.values()))
    ready()
    while True:
        time.sleep(_RETRY if unsent else poll)
        for each in requests.values():
            each.serve()
        for checker, log in logs.items():
            with contextlib.suppress(FileError):  # the file is briefly missing during a rotation
                signals = log.read().signals.values()
                if events := [s for s in signals if s.verdict(config.health.rules) != HEALTHY]:
                    unsent[checker] = list({*unsent.get(checker, ()), *events})
        reported, unsent = unsent, _unsent(unsent)
        for checker in reported:
            doubt(checker)


def _presence(checker: Checker, slurm: Backend, folder: Path, spool: Callable[[], str]) -> Presence:
    node = checker.node
    stopper, ask_rack = Stopper(node, slurm, folder / STOPPED, spool), RackMates().rack_of
    return Presence(
        node, slurm, stopper, partial(ask_rack, node), lambda: not checker.check(True).unsent
    )


def _confirm_forever(checkers: list[Checker]) -> None:
    while True:
        time.sleep(_RETRY)
        for checker in checkers:
            with contextlib.suppress(SlurmError):
                checker.unsaved.confirm()


def _asked_once(slurm: Backend, name: str) -> Callable[[], str]:
    """For several threads, of which only the first calls the controller."""
    turn, ask = threading.Lock(), cache(lambda: slurm.setting(name))

    def setting() -> str:
        with turn:
            return ask()

    return setting


def _untroubled(node: str, config: Config, slurm: Backend) -> bool:
    time.sleep(random.uniform(0, _SPREAD))
    try:
        return not in_trouble([slurm.node(node)], config)
    except SlurmError:
        return False


def _start_checks(
    checkers: list[Checker], interval: float, slurm: Backend, doubt: Callable[[Checker], None]
) -> None:
    """Each rack has its own moment in the interval, which spreads the calls to the controller."""
    racks = None
    while racks is None:
        time.sleep(random.uniform(0, interval / 10))  # all watchers may have been started together
        with contextlib.suppress(SlurmError):
            racks = {node: rack.name for rack in slurm.topology().blocks for node in rack.nodes}
    for checker in checkers:
        phase = zlib.crc32(racks.get(checker.node, "").encode()) / 2**32
        _in_background(_check_forever, checker, interval, phase, doubt)


def _unsent(events: dict[Checker, list[Signal]]) -> dict[Checker, list[Signal]]:
    """Reports them, and gives those that Slurm did not get."""
    left = {}
    for checker, signals in events.items():
        if why := checker.report_events(signals).unsent:
            _log.warning(UNSENT, checker.node, why)
            left[checker] = signals
    return left


def _check_forever(
    checker: Checker,
    interval: float,
    phase: float = 0,
    doubt: Callable[[Checker], None] = lambda checker: None,
) -> None:
    """A rack's nodes probe together, so that a fault which they share is seen as one."""
    urgent = False  # Slurm has not been told of a fault, which cannot wait for the next interval
    while True:
        time.sleep(_RETRY if urgent else interval - (time.time() - phase * interval) % interval)
        try:
            checked = checker.check(report=True)
            why, urgent = checked.unsent, bool(checked.unsent) and checked.needs_drain
            if checked.verdict != HEALTHY:
                doubt(checker)
        except Exception as error:  # the log is still followed, and the next check may do better
            why, urgent = repr(error), False
        if why:
            _log.warning(UNSENT, checker.node, why)


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
