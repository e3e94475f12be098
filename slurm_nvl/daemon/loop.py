"""Snapshot, plan, journal, act; and again."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_nvl.daemon.alerts import Alerter
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.daemon.lock import exclusive
from slurm_nvl.daemon.state import HISTORY_NAME, read_state
from slurm_nvl.daemon.steps import Steps
from slurm_nvl.files.state import StateFile, touch
from slurm_nvl.model.actions import Action, Plan, Repair, SetFence
from slurm_nvl.model.errors import FileError, JournalError, SlurmError
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.plan import make_plan, plan_starts
from slurm_nvl.slurm.backend import Backend

if TYPE_CHECKING:
    from slurm_nvl.daemon.metrics import Exporter

HEARTBEAT_NAME = "heartbeat"

_BRISK = 0.1  # seconds between passes while a fence is young
_YOUNG = 15
_SLOW_READ = 0.25
_HURRIED = 4  # seconds for which the rest of the cluster may go unseen
_MOST_HURRIED = 3  # fences
# A run that is about to end may have missed a fence, so the next one waits this long for its turn.
_TURN_WAIT = 2
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    acted: bool = False
    failed: bool = False
    fence_age: float | None = None  # of the youngest fence
    waits: bool = False  # for a fault to settle, or an alert to go out

    @property
    def unfinished(self) -> bool:
        return self.acted or self.waits or self.fence_age is not None


class Daemon:
    def __init__(self, config: Config, slurm: Backend, journal: Journal | None = None) -> None:
        self._config, self._slurm = config, slurm
        self._folder = Path(config.daemon.state_dir)
        self._journal = journal or Journal(self._folder)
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
        self._steps = Steps(slurm, self._journal, count)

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
                self._pause(done)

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
            deadline = time.monotonic() + 2 * (settings.give_up_after + settings.fault_grace)
            done = self.one_pass()
            while done.unfinished and time.monotonic() < deadline:
                self._pause(done)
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
        """Take steps that any run goes on from, even beside one. False if one was not taken."""
        return all(map(self._steps.take, steps))

    def one_pass(self) -> Pass:
        began = time.monotonic()
        snapshot = self._slurm.snapshot()
        reading = time.monotonic() - began
        history = self._history = self._history or self._history_file.load()
        was_out = history.out
        history.observe(snapshot, self._config.returns)
        defragment = time.monotonic() >= self._next_defrag
        plan = make_plan(snapshot, self._config, history, defragment)
        if defragment and not plan.sequences:
            self._next_defrag = time.monotonic() + self._config.defrag.interval
        if self._config.daemon.observe_only:
            plan.notes += [f"observing only, or would {action}" for action in plan.actions]
            plan.stop()
        self._steps.forget_all_but(plan.actions)
        acted = False
        for sequence in plan.sequences:
            for action in sequence:
                if not self._steps.take(action):
                    break
                acted = True
                history.repaired += [action.node.name] if isinstance(action, Repair) else []
        for node in sorted(was_out.keys() ^ history.out.keys()):
            self._journal.observed(node, history.out.get(node, snapshot.now), node in history.out)
        waits = plan.waits
        try:  # none of these is worth holding a recovery up for
            waits |= self._alerter.update(plan.alerts | plan.news, snapshot.now)
            self._history_file.save(history)
            touch(self._folder / HEARTBEAT_NAME)
            if self._exporter:
                self._exporter.update(snapshot)
        except FileError as error:
            plan.notes.append(str(error))
        self._say([*plan.notes, *plan.alerts.values()])
        held = snapshot.reservations
        fences = () if plan.stopped else (*held.fences.values(), *held.moves.values())
        age = min((snapshot.now - fence.since for fence in fences), default=None)
        if reading > _SLOW_READ and not plan.stopped:
            self._hurry(snapshot, plan)
        return Pass(acted, self._steps.failing, age, waits)

    def _hurry(self, snapshot: Snapshot, plan: Plan) -> None:
        """Where reading everything is slow, look only at young recoveries until they start."""
        made = {step.fence.job: step.fence for step in plan.actions if isinstance(step, SetFence)}
        fences = {**snapshot.reservations.fences, **made}.values()
        young = any(fence.cause and snapshot.now - fence.since < _HURRIED for fence in fences)
        deadline = time.monotonic() + _HURRIED
        while young and len(fences) <= _MOST_HURRIED and time.monotonic() < deadline:
            fresh = self._slurm.refreshed(snapshot, fences)
            same = {f.name: f.nodes for f in fresh.reservations.fences.values()} == {
                fence.name: fence.nodes for fence in fences
            }
            steps = plan_starts(fresh, self._config) if same else None
            if steps is None or not self.begin(steps):
                return
            time.sleep(_BRISK)

    def _pause(self, done: Pass) -> None:
        interval = self._config.daemon.poll_interval
        brisk = done.acted or (done.fence_age is not None and done.fence_age < _YOUNG)
        time.sleep(min(interval, _BRISK) if brisk else interval)

    def _say(self, notes: Iterable[str]) -> None:
        """Log each note when it becomes true, not at every pass."""
        current = set(notes)
        for note in sorted(current - self._said):
            _log.warning("%s", note)
        self._said = current
