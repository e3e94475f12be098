"""One node's check: probes and kernel log in, a verdict out, and that sent to the daemon."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_nvl.agent.local_jobs import LocalJobs
from slurm_nvl.agent.unsaved import UnsavedReport
from slurm_nvl.files.lock import locked_folder
from slurm_nvl.files.programs import Result
from slurm_nvl.files.state import StateFile
from slurm_nvl.files.text import file_errors
from slurm_nvl.health.kernel_log import KernelLog
from slurm_nvl.health.probes import Baseline, imex_is_stopped, run_probes, signals_in
from slurm_nvl.health.spool import spool_signals
from slurm_nvl.health.xid import withdrawn_by
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.model.outcomes import verdict_for
from slurm_nvl.model.reports import (
    CLEAN,
    ONLY_CUT_OFF,
    SLOW_PROBES,
    accused_at,
    asks_for_a_drain,
    clean_checks,
    is_on_record,
    out_for_silence,
    report_in,
    with_report,
    without_report,
)
from slurm_nvl.model.rules import (
    FAILED,
    HEALTHY,
    RETIRING,
    SUSPECT,
    Signal,
    reconciled,
    worst_outcome,
)
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Node
from slurm_nvl.slurm.backend import Backend

UNSENT = "could not report on %s, and will try again: %s"  # for the log: the node, and why

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_SUSPECT_FOR = 86_400  # seconds for which an event that only makes the node suspect still counts
_TURN_WAIT = 30
_SLOW = 3  # seconds
_log = logging.getLogger(__name__)


@dataclass
class Record(Baseline):
    """What a node keeps from one check to the next."""

    boot: str = ""  # the boot's id; empty before the first check here
    position: str = ""  # in the kernel log
    events: dict[str, str] = field(default_factory=dict)  # from that log, by signal
    last_event: int = 0
    delivered: bool = False  # Slurm has been told that the node failed, or retires for an event

    def forget(self) -> None:
        """Drop all findings, after a reboot or a repair. The place in the kernel log is kept."""
        vars(self).update(vars(Record(boot=self.boot, position=self.position)))


@dataclass(frozen=True)
class Checked:
    verdict: str
    cause: str
    signals: list[Signal]
    unsent: str = ""  # why Slurm could not be told
    retiring: bool = False  # then the verdict is suspect

    @classmethod
    def of(cls, signals: list[Signal], site_rules: Mapping[str, str], unsent: str = "") -> Checked:
        outcome, cause = worst_outcome(signals, site_rules)
        return cls(verdict_for(outcome), cause, signals, unsent, outcome == RETIRING)

    @property
    def needs_drain(self) -> bool:
        return self.verdict == FAILED or self.retiring


class Checker:
    def __init__(
        self, node: str, config: Config, slurm: Backend, spool: Callable[[], str] = str
    ) -> None:
        """`spool` returns SlurmdSpoolDir, if that folder is to be checked too."""
        self.node, self._config, self._slurm = node, config, slurm
        self.log_path = Path(config.health.kernel_log.replace("{node}", node))
        self._file = StateFile(Path(config.health.state_dir, node, "state.json"), Record)
        self._spool, self._made_at = spool, time.time()
        self.unsaved = UnsavedReport(node, self._slurm)
        self._jobs = LocalJobs(node, slurm, spool)
        self._partitions: frozenset[str] | None = None  # as Slurm last showed them
        self._must_ask = True  # Slurm may show our drain, or a report, that a check has to follow

    def check(self, report: bool) -> Checked:
        """Probe the node, and return the verdict. Without `report`, nothing is changed anywhere."""
        return self._assess(run_probes(self.node, self._config.health), (), report)

    def check_routinely(self) -> Checked:
        """Probe and report. A healthy node with nothing on record in Slurm makes no call."""
        results = run_probes(self.node, self._config.health)
        return self._assess(results, (), report=True, ask=self._must_ask)

    def remind(self) -> None:
        """Have the next routine check ask Slurm about this node."""
        self._must_ask = True

    def check_after_failure(self) -> Checked:
        """Probe and report. A healthy node makes no call, as failed jobs can come in storms."""
        slow, began = threading.Timer(_SLOW, self._report_slow_probes), time.monotonic()
        slow.start()
        try:
            results = run_probes(self.node, self._config.health)
        finally:
            slow.cancel()
            slow.join()
        was_slow = time.monotonic() - began >= _SLOW
        shapes = self._config.partitions.values() or [self._config.rack]
        count = max(shape.gpus_per_node for shape in shapes)
        with self._record(keep=False) as record:
            signals = list(signals_in(results, self._config.health, record, count, busy=True))
        signals += spool_signals(self.node, self._spool)
        if not was_slow and worst_outcome(signals, self._config.health.rules)[0] == HEALTHY:
            return Checked(HEALTHY, "", signals)
        return self._assess(results, (), report=True)

    def _report_slow_probes(self) -> None:
        """Report that the probes are slow, so a failed job waits. A lost GPU often hangs them."""
        with contextlib.suppress(SlurmError):
            node = self._slurm.node(self.node)
            self._tell(node, Record(), SUSPECT, SLOW_PROBES, whole=False)

    def report_events(self, events: Iterable[Signal]) -> Checked:
        """Report on the kernel log alone, which is quick."""
        return self._assess(None, events, report=True)

    def report_findings(self, signals: list[Signal]) -> Checked:
        """Report on signals from elsewhere, and on nothing else."""
        rules = self._config.health.rules
        outcome, cause = worst_outcome(signals, rules)
        try:
            self._tell(self._slurm.node(self.node), Record(), outcome, cause, whole=False)
        except SlurmError as error:
            return Checked.of(signals, rules, str(error))
        return Checked.of(signals, rules)

    def reset(self) -> None:
        """Forget what the kernel has logged so far, after a repair."""
        with self._turn():
            record = self._file.load()
            self._read_log(record)
            record.forget()
            self._file.save(record)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        folder, deadline = self._file.path.parent, time.monotonic() + _TURN_WAIT
        with contextlib.ExitStack() as stack:
            with file_errors(folder, "use"):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                locked = stack.enter_context(
                    locked_folder(folder, lambda: time.monotonic() < deadline)
                )
            if not locked:
                raise FileError(folder, "another health check has had it locked for too long")
            yield

    @contextlib.contextmanager
    def _record(self, keep: bool) -> Iterator[Record]:
        """Yield the record, and save it if `keep`. A full disk must leave no fault unreported."""
        record = Record()
        with contextlib.ExitStack() as stack:
            try:
                if keep:
                    stack.enter_context(self._turn())
                record = self._file.load() if keep else self._file.peek()
            except (FileError, OSError, ValueError) as error:
                _log.log(logging.WARNING if keep else logging.DEBUG, "no saved state: %s", error)
                keep = False
            yield record
            try:
                if keep:
                    self._file.save(record)
            except FileError as error:
                _log.warning("%s", error)

    def _assess(
        self,
        results: dict[str, Result] | None,
        events: Iterable[Signal],
        report: bool,
        ask: bool = True,
    ) -> Checked:
        """Judge the node. Without `ask`, Slurm is called only if it has a fault, or had one."""
        with self._record(report) as record:
            node, unsent, events = None, "", list(events)
            if (ask and results is not None) or events or record.delivered:
                try:
                    self.unsaved.confirm()
                    node = self._slurm.node(self.node)
                    self._partitions = node.partitions
                except SlurmError as error:
                    unsent = str(error)
            had_failed = record.delivered
            if node and had_failed and node.in_service and not asks_for_a_drain(node.comment):
                record.forget()  # someone has resumed it
            signals = self._read_log(record, events)
            if results is not None:
                if had_failed and not record.delivered:  # the probes may predate its repair
                    results = run_probes(self.node, self._config.health)
                signals += self._probed(results, node, record)
                signals += spool_signals(self.node, self._spool)
            signals = reconciled(signals)
            outcome, cause = worst_outcome(signals, self._config.health.rules)
            if report and not unsent and (node or outcome != HEALTHY):
                try:
                    node = node or self._slurm.node(self.node)
                    self._tell(node, record, outcome, cause, whole=results is not None)
                except SlurmError as error:
                    unsent = str(error)
            return Checked.of(signals, self._config.health.rules, unsent if report else "")

    def _probed(
        self, results: dict[str, Result], node: Node | None, record: Record
    ) -> Iterator[Signal]:
        known = self._partitions
        shapes = {self._config.rack} if known is None else self._config.shapes_of(known)
        count = min((shape.gpus_per_node for shape in shapes), default=None)
        needs_imex = imex_is_stopped(results) and (not node or node.busy)
        spans = self._jobs.span_nodes() if needs_imex else None
        busy = node.busy if node else spans is not None
        return signals_in(results, self._config.health, record, count, busy, spans)

    def _read_log(self, record: Record, events: Iterable[Signal] = ()) -> list[Signal]:
        rules, now = self._config.health.rules, int(time.time())
        first, boot = not record.boot, _BOOT_ID.read_text().strip()
        if boot != record.boot:
            record.forget()
            # The kernel numbers its records anew. A file goes on, and shows the boot itself.
            in_a_file = ":" in record.position
            record.boot, record.position = boot, record.position if in_a_file else ""
        if now - record.last_event > _SUSPECT_FOR:
            record.events = self._events_with(record, RETIRING, FAILED)
        new, once = list(events), []
        with contextlib.closing(KernelLog(self.log_path, record.position)) as log:
            try:
                reading = log.read()
            except FileError as error:
                once.append(Signal("unreadable-kernel-log", str(error)))
            else:
                record.position = log.position
                if reading.rebooted:
                    record.forget()
                for name in withdrawn_by(reading.signals):
                    record.events.pop(name, None)
                    new = [event for event in new if event.name != name]
                found = [
                    each for each in reading.signals.values() if each.verdict(rules) != HEALTHY
                ]
                # Nothing tells whether there was a repair between these and the first check.
                new += [Signal(f"old-{name}", text) for name, text in found] if first else found
        if new:
            record.events, record.last_event = record.events | dict(new), now
        return [*(Signal(*event) for event in record.events.items()), *once]

    def _events_with(self, record: Record, *outcomes: str) -> dict[str, str]:
        events, rules = record.events.items(), self._config.health.rules
        return {
            name: text for name, text in events if Signal(name, text).outcome(rules) in outcomes
        }

    def _tell(self, node: Node, record: Record, outcome: str, cause: str, whole: bool) -> None:
        comment = self._comment(node, record, outcome, cause, whole)
        if comment != node.comment:
            self._slurm.set_node_comment(self.node, comment)
            self.unsaved.told(comment)
            _log.info("reported %s on %s", cause or "a clean check", self.node)
        self._must_ask = self._partitions is None or is_on_record(replace(node, comment=comment))
        told = outcome == FAILED or bool(self._events_with(record, RETIRING))
        record.delivered = told or (record.delivered and not node.in_service)

    def _comment(self, node: Node, record: Record, outcome: str, cause: str, whole: bool) -> str:
        plain = without_report(node.comment)
        if outcome == FAILED:
            # What was delivered may only have been that the node retires.
            told = record.delivered and not self._events_with(record, RETIRING)
            known = not node.retiring and (node.drained_by_us or (told and not node.in_service))
            kept = node.comment if report_in(node.comment) else plain
            return kept if known else with_report(plain, cause)
        worse = report_in(node.comment) if outcome == RETIRING else asks_for_a_drain(node.comment)
        if not whole and (outcome == HEALTHY or worse):
            return node.comment  # the log alone cannot clear what a probe has found
        if outcome == RETIRING:
            return plain if node.drained_by_us else with_report(plain, cause, RETIRING)
        if outcome == SUSPECT:
            return with_report(plain, cause, SUSPECT)
        if node.in_service and time.time() < accused_at(node.comment) + _SUSPECT_FOR:
            return node.comment
        if out_for_silence(node) and self._made_at < node.since:  # so it has not crashed
            return with_report(plain, ONLY_CUT_OFF, CLEAN)
        count = min(clean_checks(node.comment) + 1, self._config.returns.clean_checks)
        return with_report(plain, str(count), CLEAN) if node.drained_by_us else plain
