"""The daemon's loop. Each pass reads a snapshot, makes a plan, and takes the plan's steps."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_nvl.daemon import fast_path
from slurm_nvl.daemon.alerts import Alerter
from slurm_nvl.daemon.clock import Clock
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.daemon.lock import exclusive
from slurm_nvl.daemon.state import HISTORY_NAME, read_state
from slurm_nvl.daemon.steps import Outcome, Steps
from slurm_nvl.files.state import StateFile, touch
from slurm_nvl.model.actions import Action, Plan, Repair
from slurm_nvl.model.errors import FileError, JournalError, SlurmError
from slurm_nvl.model.history import History
from slurm_nvl.model.incident import Phase
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.policy.recovery import refusals
from slurm_nvl.slurm.backend import Backend

if TYPE_CHECKING:
    from slurm_nvl.daemon.metrics import Exporter

HEARTBEAT_NAME = "heartbeat"

# While a fence is young, Slurm's state is about to change, so passes are this many seconds apart.
_SHORT_INTERVAL = 0.1
_YOUNG = 15
# A run that is about to end may have missed a fence, so the next one waits this long for its turn.
_TURN_WAIT = 2
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    acted: bool = False
    failed: bool = False
    fence_age: float | None = None  # of the youngest fence
    waits: bool = False  # for a fault to settle, an alert to go out, or an incident to end
    next_run: float = math.inf  # when the planners next have something to do

    @property
    def unfinished(self) -> bool:
        return self.acted or self.waits or self.fence_age is not None


class Daemon:
    def __init__(
        self, config: Config, slurm: Backend, journal: Journal | None = None, clock: Clock = time
    ) -> None:
        self._config, self._slurm, self._clock = config, slurm, clock
        self._folder = Path(config.daemon.state_dir)
        self._journal = journal or Journal(self._folder, clock)
        self._history_file = StateFile(self._folder / HISTORY_NAME, History)
        self._history: History | None = None
        self._alerter = Alerter(config.alerts, self._folder)
        self._said: set[str] = set()
        self._next_defrag = 0.0
        self._exporter: Exporter | None = None
        if config.metrics.file or config.metrics.port:
            from slurm_nvl.daemon import metrics  # slow to import, and most runs are short

            self._exporter = metrics.Exporter(config)
        count = self._exporter.count if self._exporter else lambda action, outcome: None
        self._steps = Steps(slurm, self._journal, count, clock)

    def run_forever(self) -> None:
        """Outlasts a controller that is down and a disk that is full."""

        def waiting() -> bool:
            self._say([f"waiting for another run to let go of {self._folder}"])
            return True

        with exclusive(self._folder, waiting):
            self._journal.resume()
            if self._exporter:
                self._exporter.serve()
            while True:
                try:
                    done = self.one_pass()
                except (SlurmError, JournalError, FileError) as error:
                    self._say([str(error)])
                    done = Pass()
                self._sleep_after(done)

    def run_once(self, quietly: bool = False) -> bool:
        """Bring the cluster up to date, and see recoveries through. False if a step failed."""
        turn = time.monotonic() + _TURN_WAIT
        with exclusive(self._folder, lambda: time.monotonic() < turn) as locked:
            if not locked:
                if not quietly:
                    _log.info("another run holds %s and does the work", self._folder)
                return True
            self._journal.resume()
            settings = self._config.recovery
            deadline = self._clock.monotonic() + 2 * (settings.give_up_after + settings.fault_grace)
            done = self.one_pass()
            while done.unfinished and self._clock.monotonic() < deadline:
                self._sleep_after(done)
                try:
                    done = self.one_pass()
                except SlurmError as error:  # a recovery is worth waiting for the controller
                    self._say([str(error)])
                    done = Pass(failed=True, fence_age=done.fence_age)
            return not done.failed

    def preview(self) -> Plan:
        """The next steps, of which none is taken."""
        snapshot, history = read_state(self._config, self._slurm)
        return make_plan(snapshot, self._config, history)

    def begin(self, steps: Iterable[Action]) -> bool:
        """Take steps without the lock, for any run to go on from. False if one was not taken."""
        return all(map(self._steps.take, steps))

    def one_pass(self) -> Pass:
        began = self._clock.monotonic()
        snapshot = self._slurm.snapshot()
        slow_read = self._clock.monotonic() - began > fast_path.SLOW_READ
        history = self._history = self._history or self._history_file.load()
        was_out = history.out
        history.observe(snapshot, self._config.returns)
        plan = self._plan(snapshot, history)
        acted = self._carry_out(plan, history)
        for node in sorted(was_out.keys() ^ history.out.keys()):
            self._journal.observed(node, history.out.get(node, snapshot.now), node in history.out)
        gathering_alert = self._report(snapshot, plan, history)
        done = Pass(acted, self._steps.failing, waits=plan.waits or gathering_alert)
        if plan.stopped:
            return done
        if slow_read:
            fast_path.follow_recoveries(
                snapshot, plan, self._config, self._slurm, self._steps, self._clock
            )
        fences = (*snapshot.reservations.fences.values(), *snapshot.reservations.moves.values())
        return replace(
            done,
            failed=self._steps.failing,
            fence_age=min((snapshot.now - fence.since for fence in fences), default=None),
            waits=done.waits or any(each.phase is not Phase.CLOSING for each in plan.incidents),
            next_run=plan.next_run,
        )

    def _plan(self, snapshot: Snapshot, history: History) -> Plan:
        defragment = self._clock.monotonic() >= self._next_defrag
        plan = make_plan(snapshot, self._config, history, defragment)
        if defragment and not plan.sequences:
            self._next_defrag = self._clock.monotonic() + self._config.defrag.interval
        if self._config.daemon.observe_only:
            plan.notes += [f"observing only, or would {action}" for action in plan.actions]
            plan.stop()
        return plan

    def _carry_out(self, plan: Plan, history: History) -> bool:
        """Whether any step was taken. A step that is not ends its own sequence only."""
        self._steps.forget_all_but(plan.actions)
        acted = False
        for sequence in plan.sequences:
            for action in sequence:
                outcome = self._steps.attempt(action)
                if outcome is Outcome.REFUSED:
                    refusals.record(action, history, int(self._clock.time()))
                if outcome is Outcome.DONE_BEFORE:
                    continue
                if outcome is not Outcome.DONE:
                    break
                acted = True
                if isinstance(action, Repair):
                    history.repaired.append(action.node.name)
        return acted

    def _report(self, snapshot: Snapshot, plan: Plan, history: History) -> bool:
        """Alerts, state files, metrics and the log. True while an alert is being gathered."""
        gathering = False
        try:  # none of these is worth holding a recovery up for
            gathering = self._alerter.update(plan.alerts | plan.news, snapshot.now)
            self._history_file.save(history)
            touch(self._folder / HEARTBEAT_NAME)
            if self._exporter:
                self._exporter.update(snapshot)
        except FileError as error:
            plan.notes.append(str(error))
        self._say([*plan.notes, *plan.alerts.values()])
        return gathering

    def _sleep_after(self, done: Pass) -> None:
        """Until the planners' next run, or sooner: only by reading Slurm is a change noticed."""
        interval = self._config.daemon.poll_interval
        young = done.fence_age is not None and done.fence_age < _YOUNG
        soon = 0 if done.acted or young else done.next_run - self._clock.time()
        self._clock.sleep(min(interval, max(soon, _SHORT_INTERVAL)))

    def _say(self, notes: Iterable[str]) -> None:
        """Log each note when it becomes true, not at every pass."""
        current = set(notes)
        for note in sorted(current - self._said):
            _log.warning("%s", note)
        self._said = current
