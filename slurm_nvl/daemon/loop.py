"""The daemon's loop. Each pass reads a snapshot, makes a plan, and takes the plan's steps."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_nvl.daemon.alerts import Alerter
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.daemon.lease import Lease, Superseded
from slurm_nvl.daemon.lock import exclusive
from slurm_nvl.daemon.lookout import Lookout
from slurm_nvl.daemon.records import Recorder
from slurm_nvl.daemon.silences import NoRollCall, Silences
from slurm_nvl.daemon.state import HistoryFile, read_state
from slurm_nvl.daemon.steps import Outcome, Steps
from slurm_nvl.daemon.wakeups import NoWakeUps, WakeUps
from slurm_nvl.files.state import touch
from slurm_nvl.model.actions import Action, EndSteps, Plan, Repair, SetSpares
from slurm_nvl.model.clock import Clock
from slurm_nvl.model.errors import FileError, JournalError, SlurmError
from slurm_nvl.model.history import History
from slurm_nvl.model.incident import Phase
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Snapshot
from slurm_nvl.policy.drains import proofs
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.policy.recovery import lost_steps, refusals
from slurm_nvl.slurm.backend import Backend, controller_start

if TYPE_CHECKING:
    from slurm_nvl.daemon.metrics import Exporter

HEARTBEAT_NAME = "heartbeat"

# While a fence is young, Slurm's state is about to change, so passes are this many seconds apart.
_SHORT_INTERVAL = 0.1
_YOUNG = 15
_CRON_PERIOD = 60
# A run that is about to end may have missed a fence, so the next one waits this long for its turn.
_TURN_WAIT = 2
_ROUTINE = (
    *(ReasonCode.SPARES_OFFERED, ReasonCode.OFFER_OVER, ReasonCode.STANDBYS_NOTED),
    *(ReasonCode.QUIET, ReasonCode.STORAGE_WAIT, ReasonCode.RESTARTS_FUTILE),
    *(ReasonCode.NOT_WATCHED, ReasonCode.REQUEST_OVER, ReasonCode.TEST_DUE, ReasonCode.TEST_OVER),
    *(ReasonCode.PROGRESS_MADE, ReasonCode.STEERING, ReasonCode.WAIT_OVER),
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    acted: bool = False
    failed: bool = False
    fence_age: float | None = None  # of the youngest fence
    waits: bool = False  # for a fault to settle, an alert to go out, or an incident to end
    next_run: float = math.inf  # when the planners next have something to do
    routine: bool = True  # it tried no step but those that a healthy cluster needs
    ended_steps: bool = False  # so nothing is due until their supervisor has started the next

    @property
    def unfinished(self) -> bool:
        return self.acted or self.waits or self.fence_age is not None

    @property
    def calm(self) -> bool:
        """Whether all that is under way can wait for the slow poll."""
        return self.routine and not self.waits and self.fence_age is None


class Daemon:
    def __init__(
        self,
        config: Config,
        backend: Backend,
        clock: Clock = time,
        *,
        journal: Journal | None = None,
        lease: Lease | None = None,
        listen: Callable[[], WakeUps] | None = None,
        call_the_roll: Callable[[], Silences] = NoRollCall,
        remind: Callable[[Snapshot], None] = lambda snapshot: None,
    ) -> None:
        """`lease` is for a site with backup controllers, and `listen` opens the wake-up port.

        Only a daemon that runs for ever listens, or calls the roll. `remind` is given each
        snapshot, for the watchers' reminders.
        """
        self._call_the_roll, self._remind = call_the_roll, remind
        self._roll_call: Silences = NoRollCall()
        self._config, self._slurm, self._clock = config, backend, clock
        self._lease, self._listen = lease, listen or (lambda: NoWakeUps(clock))
        self._folder = Path(config.daemon.state_dir)
        self._journal = journal or Journal(self._folder, clock)
        self._history_file = HistoryFile(self._folder, lease.folder if lease else None)
        self._history: History | None = None
        self._recorder = Recorder(self._folder, config)
        self._alerter = Alerter(config.alerts, self._folder)
        self._said: set[str] = set()
        self._next_defrag = 0.0
        self._exporter: Exporter | None = None
        if config.metrics.file or config.metrics.port:
            from slurm_nvl.daemon import metrics  # slow to import, and most runs are short

            self._exporter = metrics.Exporter(config)
        count = self._exporter.count if self._exporter else lambda action, outcome: None
        self._steps = Steps(backend, self._journal, count, clock)

    def run_forever(self) -> None:
        """Make passes for ever, even through a controller that is down or a disk that is full."""

        def waiting() -> bool:
            self._say([f"waiting for another daemon to unlock {self._folder}"])
            return True

        with exclusive(self._folder, waiting):
            if not self._lease:
                self._journal.resume()
            if self._exporter:
                self._exporter.serve()
            settings = self._config.daemon
            self._roll_call = roll_call = self._call_the_roll()
            lookout = Lookout(
                settings, self._slurm, self._listen(), self._clock, roll_call.silences
            )
            while True:
                lookout.forget_wake_ups()
                try:
                    (snapshot, done), passes = self._pass(), 1
                    # A move is planned only in a pass with no other step, and those may never stop.
                    if done.calm and done.acted and self._looks_for_moves():
                        (snapshot, done), passes = self._pass(), 2
                    if done.calm:
                        lookout.wait(snapshot, passes * self._idle_interval(), self._keep_lease)
                    elif done.acted:
                        self._sleep_after(done)
                    else:  # a new fault need not wait for the poll
                        lookout.wait(snapshot, self._pause_after(done), self._keep_lease)
                except SlurmError as error:
                    self._say([str(error)])
                    self._sleep_after(Pass())
                except Superseded as error:
                    self._stand_by(error)
                    self._clock.sleep(settings.glance_interval)
                except (JournalError, FileError) as error:
                    self._say([str(error)])
                    self._clock.sleep(settings.idle_interval)

    def run_once(self, quietly: bool = False) -> bool:
        """Bring the cluster up to date, and see recoveries through. False if a step failed."""
        turn = time.monotonic() + _TURN_WAIT
        with exclusive(self._folder, lambda: time.monotonic() < turn) as locked:
            if not locked:
                if not quietly:
                    _log.info("another daemon has locked %s, and does the work", self._folder)
                return True
            try:
                if self._lease:  # which stays with one machine from each of its runs to the next
                    self._lease.require_free(patience=_CRON_PERIOD)
                else:
                    self._journal.resume()
                return self._run_until_finished()
            except Superseded as error:
                self._stand_by(error, quietly=True)  # or cron would log it every minute
                return True

    def _run_until_finished(self) -> bool:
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
        """Return the next plan, and take none of its steps."""
        snapshot, history = read_state(self._config, self._slurm)
        return make_plan(snapshot, self._config, history)

    def begin(self, steps: Iterable[Action]) -> bool:
        """Take steps without the lock, for any run to go on from. False if one was not taken."""
        return all(map(self._steps.take, steps))

    def one_pass(self) -> Pass:
        return self._pass()[1]

    def _pass(self) -> tuple[Snapshot, Pass]:
        if self._lease:
            self._lease.require_free()
        snapshot = self._slurm.snapshot()
        # Only after a read, so that a daemon which cannot reach Slurm leaves the lease to another.
        if self._lease and not self._lease.take():
            self._history = None
            self._journal.resume()
        self._roll_call.follow(snapshot)
        snapshot = replace(
            snapshot, silences=self._roll_call.silences(), risks=self._recorder.risks
        )
        if self._history is None:  # a run under cron may have no other pass
            self._recorder.load_risks(snapshot)
            snapshot = replace(snapshot, risks=self._recorder.risks)
        history = self._history = self._history or self._history_file.load()
        started = partial(controller_start, self._slurm)
        if lost := lost_steps.take_lost_steps(snapshot, self._config, history, started):
            # Before the history sees this snapshot, in which a failed node seems to have returned.
            acted, _ = self._carry_out(Plan([(step,) for step in lost]), snapshot, history)
            return snapshot, Pass(acted, waits=True, routine=False)
        was_out = history.out
        history.observe(snapshot, self._config.returns)
        proofs.observe(snapshot, self._config, history)
        plan = self._plan(snapshot, history)
        acted, routine = self._carry_out(plan, snapshot, history)
        self._remind(snapshot)
        self._recorder.observe(snapshot, plan, self._slurm, self._roll_call.unanswered())
        self._journal.follow(was_out, history.out, snapshot.nodes, snapshot.now)
        gathering_alert = self._report(snapshot, plan, history)
        done = Pass(
            acted, self._steps.failing, waits=plan.waits or gathering_alert, routine=routine
        )
        if plan.stopped:
            return snapshot, done
        fences = (*snapshot.reservations.fences.values(), *snapshot.reservations.moves.values())
        unsettled = any(each.phase is not Phase.CLOSING for each in plan.incidents)
        return snapshot, replace(
            done,
            failed=self._steps.failing,
            fence_age=min((snapshot.now - fence.since for fence in fences), default=None),
            waits=done.waits or unsettled,
            next_run=plan.next_run,
            ended_steps=any(isinstance(action, EndSteps) for action in plan.actions),
        )

    def _idle_interval(self) -> float:
        daemon, defrag = self._config.daemon, self._config.defrag
        idle = min(daemon.idle_interval, defrag.interval if defrag.enabled else math.inf)
        return max(idle, daemon.poll_interval)

    def _looks_for_moves(self) -> bool:
        return self._config.defrag.enabled and self._clock.monotonic() >= self._next_defrag

    def _plan(self, snapshot: Snapshot, history: History) -> Plan:
        defragment = self._looks_for_moves()
        plan = make_plan(snapshot, self._config, history, defragment)
        if defragment and not plan.sequences:
            self._next_defrag = self._clock.monotonic() + self._config.defrag.interval
        if self._config.daemon.observe_only:
            plan.notes += [f"observing only, or would {action}" for action in plan.actions]
            plan.stop()
        return plan

    def _carry_out(self, plan: Plan, snapshot: Snapshot, history: History) -> tuple[bool, bool]:
        """Take the steps, and return Pass.acted and Pass.routine. A failure ends its sequence."""
        self._steps.forget_all_but(plan.actions)
        acted, routine = False, True
        for sequence in plan.sequences:
            for action in sequence:
                self._keep_lease()
                outcome = self._steps.attempt(action)
                if outcome is not Outcome.NOT_DUE and not _is_routine(action):
                    routine = False
                if outcome is Outcome.REFUSED:
                    refusals.record(action, history, int(self._clock.time()))
                if outcome is Outcome.DONE_BEFORE:
                    continue
                if outcome is not Outcome.DONE:
                    break
                acted = True
                if lost_steps.record(action, plan, snapshot, history):
                    with contextlib.suppress(FileError):  # which the pass's own save will report
                        self._history_file.save(history)
                if isinstance(action, Repair):
                    history.repaired.append(action.node.name)
        return acted, routine

    def _keep_lease(self) -> None:
        if self._lease:
            self._lease.keep()

    def _stand_by(self, why: Superseded, quietly: bool = False) -> None:
        if not quietly:
            self._say([str(why)])
        with contextlib.suppress(FileError):
            touch(self._folder / HEARTBEAT_NAME)

    def _report(self, snapshot: Snapshot, plan: Plan, history: History) -> bool:
        """Write alerts, state, metrics and the log. Return whether an alert is being gathered."""
        gathering = False
        plan.alerts |= self._recorder.alerts
        try:  # none of these is worth delaying a recovery for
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
        self._clock.sleep(self._pause_after(done))

    def _pause_after(self, done: Pass) -> float:
        """Return the seconds until the next pass, as what is under way sends no wake-ups."""
        interval = self._config.daemon.poll_interval
        young = done.fence_age is not None and done.fence_age < _YOUNG
        follows_up = young or (done.acted and not done.ended_steps)
        soon = 0 if follows_up else done.next_run - self._clock.time()
        return min(interval, max(soon, _SHORT_INTERVAL))

    def _say(self, notes: Iterable[str]) -> None:
        """Log each note when it becomes true, not at every pass."""
        current = set(notes)
        for note in sorted(current - self._said):
            _log.warning("%s", note)
        self._said = current


def _is_routine(action: Action) -> bool:
    return action.code in _ROUTINE or isinstance(action, SetSpares)
