"""nvl-srun in a job that has standbys: run a step on the working nodes, and again after a swap.

It judges no node. It leaves those that the daemon has listed in the job's marks, and those that
Slurm has taken away. While its step runs it sleeps, until srun ends or the daemon wakes it.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from slurm_nvl.config import load_config
from slurm_nvl.files.places import failed_step_mark
from slurm_nvl.job.cut_off import errors_so_far, step_never_started
from slurm_nvl.job.launch import Launcher, StepRequest
from slurm_nvl.job.srun import Signals, Srun
from slurm_nvl.job.step_input import StepInput
from slurm_nvl.job.verdict import POLL, Over, VerdictWait, drop_owners_settings
from slurm_nvl.model.errors import NoAnswer, NvlError, SlurmError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.policy.job_end import EXTENSION
from slurm_nvl.policy.swaps.lineup import Lineup
from slurm_nvl.slurm.own_job import OwnJob

_SLOW_POLL = 15  # seconds between looks at the job, for when no SIGURG comes
_PATIENCE, _LONGEST_END = 1, 5  # seconds for srun to end by itself, and to end at all
_RETRY = 2  # seconds before a step that a new controller has refused is tried again
_CONTROLLER_AWAY = 600  # seconds for which the controller is waited for
_INTERRUPT_LASTS = 40  # seconds that srun may take to end after SIGINT
_DAEMON_LOOKS = 15  # seconds within which a daemon that runs has seen a node go down
_TIME_OUT_LAG = 75  # seconds past a time limit. Slurm looks for such jobs every 30 s
_Answer = TypeVar("_Answer")


def supervise(asked: Callable[[], StepRequest], environment: Mapping[str, str]) -> int | None:
    """Run the step, and return srun's code. None if the job has no standbys, and nothing ran."""
    config = load_config()
    drop_owners_settings()
    slurm = OwnJob(config.daemon.command_timeout, config.daemon.wake_port)
    job = _answered(lambda: slurm.job(environment["SLURM_JOB_ID"]))
    if not (job and job.marks.standby):
        return None
    return _Supervisor(job, slurm, config, asked(), environment).run()


def _answered(ask: Callable[[], _Answer]) -> _Answer:
    deadline = time.monotonic() + _CONTROLLER_AWAY
    while time.monotonic() < deadline:
        with contextlib.suppress(NoAnswer):
            return ask()
        time.sleep(POLL)
    return ask()


def _say(message: str) -> None:
    print(f"nvl-srun: {message}", file=sys.stderr, flush=True)


class _Supervisor:
    def __init__(
        self,
        job: Job,
        slurm: OwnJob,
        config: Config,
        request: StepRequest,
        environment: Mapping[str, str],
    ) -> None:
        self._job, self._slurm, self._config = job, slurm, config
        self._began = job.started
        self._origin = job.ran_on.union(expand(environment.get("SLURM_JOB_NODELIST", "")))
        racks = _answered(lambda: slurm.racks(self._origin))
        self._lineup = Lineup(racks, self._origin, job.marks, job.shunned)
        if len(self._lineup.working) + len(self._lineup.standbys) != len(self._origin):
            raise NvlError("some of this job's nodes are in no rack: run it with --nvl-off")
        self._nodes, self._each = request.shape(len(self._lineup.working), job.marks.tasks)
        self._input = StepInput(request.reads_input)
        # What a script has streamed to the step is gone, and only a requeue brings it again.
        self._repeats = not (job.batch and self._input.is_a_stream)
        self._launcher, self._signals = Launcher(request, environment, self._repeats), Signals()
        self._mark = failed_step_mark(job.id, environment.get("SLURM_RESTART_COUNT", "0"))

    def run(self) -> int:
        """Run the step. Until it succeeds, a file tells the script's TaskEpilog that it has not."""
        if self._job.batch:
            with contextlib.suppress(OSError):
                os.close(os.open(self._mark, os.O_CREAT | os.O_EXCL, 0o600))
        code = self._run_attempts()
        with contextlib.suppress(OSError):
            if code:
                os.utime(self._mark, follow_symlinks=False)
            else:
                os.unlink(self._mark)
        return code

    def _run_attempts(self) -> int:
        self._lineup.drop(self._gone)
        attempt = 0
        while True:
            nodes = self._lineup.working[: self._nodes]
            if unreplaced := set(nodes).intersection(self._lineup.unreplaced):
                return self._give_up(
                    f"{fold(unreplaced)} failed, and no standby is left in its rack"
                )
            launched, errors_before = time.time(), errors_so_far()
            srun = Srun(*self._launcher.step(nodes, self._each, attempt), self._signals)
            if not attempt:
                self._warm_standbys_up()
            began = time.monotonic()
            code = self._see_through(srun, nodes)
            if code == 1 and step_never_started(self._job, self._slurm, launched, errors_before):
                _say("the controller has only just started, so the step is tried again")
                self._signals.sleep(_RETRY)
                self._look_patiently()
                self._lineup.drop(self._gone)
                if self._goes_on:
                    continue
            by_hand = srun.interrupted and time.monotonic() < srun.interrupted + _INTERRUPT_LASTS
            if by_hand or not self._was_for_a_node(code, nodes, time.monotonic() - began):
                if code and attempt and not by_hand:
                    self._await_the_time_out()
                # A program that stops at its signal has not finished, even if it exits with 0.
                return code or int(not set(nodes).isdisjoint(self._job.swaps.told))
            if not self._await_the_old_tasks(nodes):
                return code or 1
            if not self._repeats:
                return self._give_up("a node failed, and the step's input cannot be read again")
            self._lineup.drop(self._gone)
            for rank, (old, new) in enumerate(zip(nodes, self._lineup.working, strict=False)):
                if old != new:
                    _say(f"{new} takes rank {rank} from {old}, and the step starts again")
            self._input.rewind()
            attempt += 1

    @property
    def _gone(self) -> list[str]:
        job = self._job
        return [*job.swaps.left, *job.swaps.leaving, *sorted(self._origin - job.nodes)]

    @property
    def _goes_on(self) -> bool:
        same_run = self._job.on_nodes and self._job.started == self._began
        return same_run and not self._signals.ending

    def _look(self) -> bool:
        """Read the job anew, and return False on an error."""
        try:
            self._job = self._slurm.job(self._job.id) or replace(self._job, state="UNKNOWN")
        except SlurmError:
            return False
        return True

    def _look_patiently(self) -> None:
        deadline = time.monotonic() + _CONTROLLER_AWAY
        while not (self._look() or self._signals.ending or time.monotonic() > deadline):
            self._signals.sleep(POLL)

    def _warm_standbys_up(self) -> None:
        if standbys := self._lineup.standbys:
            words, environment = self._launcher.warm_up(standbys)
            subprocess.Popen(
                words,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _see_through(self, srun: Srun, nodes: Collection[str]) -> int:
        while (code := srun.wait(_SLOW_POLL)) is None:
            # The daemon's SIGURG comes just as the step ends, and a look then would delay us.
            if (code := srun.wait(_PATIENCE)) is not None:
                break
            if self._look() and self._goes_on and self._must_stop(nodes):
                return srun.end(_LONGEST_END) or 1
        return code

    def _must_stop(self, nodes: Collection[str]) -> bool:
        swaps, hit = self._job.swaps, set(nodes).intersection(self._gone)
        checkpointing = hit <= set(swaps.leaving) and not 0 < swaps.ends <= time.time()
        return bool(hit) and not checkpointing

    def _was_for_a_node(self, code: int, nodes: Collection[str], ran_for: float) -> bool:
        """Return whether the step ended because of a node, and so is to run again."""
        self._look_patiently()

        def is_hit() -> bool:
            return not set(nodes).isdisjoint(self._gone if code else self._job.swaps.told)

        if code and self._goes_on and not is_hit():

            def look() -> list[Job]:
                self._look()
                if is_hit() or not self._goes_on:
                    raise Over
                return [self._job]

            wait = VerdictWait(Died.STEP, self._slurm, self._config)
            with contextlib.suppress(Over):
                for seconds in wait.for_a_step(self._job, ran_for, look):
                    self._signals.sleep(seconds)
        self._signals.sleep(0)
        return self._goes_on and is_hit()

    def _await_the_old_tasks(self, nodes: Collection[str]) -> bool:
        """Wait while a node of the last step may be cut off and working. False if the run is over.

        The daemon lists such nodes. Where Slurm has taken one away, it first needs time to look.
        """
        began, awaited = time.monotonic(), set[str]()
        while self._goes_on:
            job, waited = self._job, time.monotonic() - began
            awaited.update(job.swaps.awaits)
            unjudged = set(nodes).difference(job.nodes, job.swaps.left, job.swaps.leaving)
            longest = _CONTROLLER_AWAY if job.swaps.awaits else _DAEMON_LOOKS if unjudged else 0
            if waited >= longest:
                break
            self._signals.sleep(POLL)
            self._look()
        if awaited.difference(self._gone):  # it is back, and Slurm only now ends its old tasks
            until = time.monotonic() + _PATIENCE + _LONGEST_END
            while self._goes_on and time.monotonic() < until:
                self._signals.sleep(POLL)
                self._look()
        return self._goes_on

    def _await_the_time_out(self) -> None:
        """Past the job's time limit, let Slurm end it: it is then a TIMEOUT, and not FAILED.

        Slurm refuses a new step from that second on, and so the one that follows a swap.
        """
        deadline = time.monotonic() + _TIME_OUT_LAG
        while self._goes_on and 0 < self._job.finished <= time.time() + 1:
            if time.monotonic() > deadline:
                return
            self._signals.sleep(_RETRY)
            self._look()

    def _give_up(self, said: str) -> int:
        """Wait for the daemon to requeue the job in its racks, or else do it as Slurm would."""
        if not self._job.requeueable:
            raise NvlError(f"{said}: submit the job again")
        _say(f"{said}, so the job is to be requeued")
        deadline = time.monotonic() + EXTENSION
        while self._goes_on and time.monotonic() < deadline:
            self._signals.sleep(POLL)
            self._look()
        if self._goes_on:
            _answered(lambda: self._slurm.requeue(self._job))
        return -self._signals.ending or 1
