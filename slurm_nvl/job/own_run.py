"""A run of a job that has standbys, as the runner and nvl-srun see it from inside.

They judge no node. They leave those that the daemon has listed in the job's marks, and those that
Slurm has taken away.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Protocol, TypeVar

from slurm_nvl.config import load_config
from slurm_nvl.job.cut_off import step_never_started
from slurm_nvl.job.launch import old_tasks_end
from slurm_nvl.job.variables import seen_by_the_script
from slurm_nvl.job.verdict import POLL, Over, VerdictWait, drop_owners_settings
from slurm_nvl.model.errors import NoAnswer, NvlError, SlurmError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.reports import out_for_silence
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.policy.job_end import EXTENSION
from slurm_nvl.policy.swaps.lineup import Lineup
from slurm_nvl.slurm.own_job import OwnJob

# In seconds:
SLOW_POLL = 15  # between looks at the job, for when no SIGURG comes
_CONTROLLER_AWAY = 600  # for which the controller is waited for
_DAEMON_LOOKS = 15  # within which a daemon that runs has seen a node go down
_RETRY = 2  # before a step that a new controller has refused is tried again
_TIME_OUT_LAG = 75  # past a time limit. Slurm looks for such jobs every 30 s
_Answer = TypeVar("_Answer")


class Sleeper(Protocol):
    ending: int  # the signal that has told this process to end, if any has

    def sleep(self, seconds: float) -> None:
        """Sleep, unless the daemon's SIGURG cuts that short."""


class OwnRun:
    def __init__(self, variables: Mapping[str, str], sleeper: Sleeper, speaker: str) -> None:
        """Read the job that these variables belong to. `speaker` begins each message."""
        self._sleeper, self._speaker, self._variables = sleeper, speaker, variables
        self.config = load_config()
        drop_owners_settings()
        self.slurm = OwnJob(self.config.daemon.command_timeout, self.config.daemon.wake_port)
        job_id = variables["SLURM_JOB_ID"]
        self.job = _answered(lambda: self.slurm.job(job_id)) or Job(job_id, "UNKNOWN", "", ())
        self._began, seen = self.job.started, seen_by_the_script(variables)
        held = seen.held if seen else expand(variables.get("SLURM_JOB_NODELIST", ""))
        self._origin = self.job.ran_on.union(held)
        self._lineup: Lineup | None = None

    @property
    def lineup(self) -> Lineup:
        """Its ranks as of the last look. Raises NvlError if some of its nodes can have none."""
        if not self._lineup:
            racks = _answered(lambda: self.slurm.racks(self._origin))
            lineup = Lineup(racks, self._origin, self.job.marks, self.job.shunned)
            if len(lineup.working) + len(lineup.standbys) != len(self._origin):
                raise NvlError("some of this job's nodes are in no rack: use nvl-srun --nvl-off")
            self._lineup = lineup
        self._lineup.drop(self.gone)
        return self._lineup

    @property
    def ranks(self) -> list[int]:
        """The lineup's ranks, in the order in which the script was told of their nodes."""
        seen, lineup = seen_by_the_script(self._variables), self.lineup
        if seen and lineup.rank_of.keys() >= set(seen.working):
            return [lineup.rank_of[node] for node in seen.working]
        return list(range(len(lineup.working)))

    @property
    def gone(self) -> list[str]:
        """The nodes that it has left or must leave, in order."""
        job = self.job
        return [*job.swaps.left, *job.swaps.leaving, *sorted(self._origin - job.nodes)]

    @property
    def goes_on(self) -> bool:
        same_run = self.job.on_nodes and self.job.started == self._began
        return same_run and not self._sleeper.ending

    def say(self, message: str) -> None:
        print(f"{self._speaker}: {message}", file=sys.stderr, flush=True)

    def look(self) -> bool:
        """Read the job anew, and return False on an error."""
        try:
            self.job = self.slurm.job(self.job.id) or replace(self.job, state="UNKNOWN")
        except SlurmError:
            return False
        return True

    def look_patiently(self) -> None:
        deadline = time.monotonic() + _CONTROLLER_AWAY
        while not (self.look() or self._sleeper.ending or time.monotonic() > deadline):
            self._sleeper.sleep(POLL)

    def must_leave(self, nodes: Collection[str]) -> bool:
        """Return whether work on these nodes is to stop now, with no more time to checkpoint."""
        swaps, hit = self.job.swaps, set(nodes).intersection(self.gone)
        checkpointing = hit <= set(swaps.leaving) and not 0 < swaps.ends <= time.time()
        return bool(hit) and not checkpointing and self.goes_on

    def is_worth_another_try(self, launched: float, errors_before: int) -> bool:
        """Return True, after a pause, if a controller that has just started has refused a step."""
        if not step_never_started(self.job, self.slurm, launched, errors_before):
            return False
        self.say("the controller has only just started, so this is tried again")
        self._sleeper.sleep(_RETRY)
        self.look_patiently()
        return self.goes_on

    def ended_for_a_node(self, failed: bool, nodes: Collection[str], ran_for: float | None) -> bool:
        """Return whether work on these nodes ended because of one, and so is to run again.

        Work that has failed waits for a verdict on the nodes, unless `ran_for` is None.
        """

        def is_hit() -> bool:
            return not set(nodes).isdisjoint(self.gone if failed else self.job.swaps.told)

        def look() -> list[Job]:
            self.look()
            if is_hit() or not self.goes_on:
                raise Over
            return [self.job]

        if failed and ran_for is not None and self.goes_on and not is_hit():
            wait = VerdictWait(Died.STEP, self.slurm, self.config)
            with contextlib.suppress(Over):
                for seconds in wait.for_a_step(self.job, ran_for, look):
                    self._sleeper.sleep(seconds)
        self._sleeper.sleep(0)
        return self.goes_on and is_hit()

    def has_lost_touch_with(self, nodes: Collection[str]) -> bool:
        """Return whether one of these has left and does not answer, so that its step cannot end."""
        with contextlib.suppress(SlurmError):
            left = map(self.slurm.node, set(nodes).intersection(self.gone))
            return any(node.silent or node.lost or out_for_silence(node) for node in left)
        return False

    def await_cut_off_nodes(self, nodes: Collection[str]) -> bool:
        """Wait while one of these nodes may be cut off and working. False if the run is over.

        The daemon lists such nodes. Where Slurm has taken one away, it first needs time to look.
        """
        began = time.monotonic()
        while self.goes_on:
            job, waited = self.job, time.monotonic() - began
            unjudged = set(nodes).difference(job.nodes, job.swaps.left, job.swaps.leaving)
            longest = _CONTROLLER_AWAY if job.swaps.awaits else _DAEMON_LOOKS if unjudged else 0
            if waited >= longest:
                break
            self._sleeper.sleep(POLL)
            self.look()
        return self.goes_on

    def steps(self) -> tuple[JobStep, ...]:
        return _answered(lambda: self.slurm.steps(self.job))

    def old_tasks_end(self, steps: Collection[JobStep]) -> bool:
        """Wait until these killed steps have no task left on the nodes that the job stays on."""
        staying = sorted({node for step in steps for node in step.nodes}.difference(self.gone))
        if not staying:
            return True
        spool = _answered(lambda: self.slurm.setting("SlurmdSpoolDir"))
        return old_tasks_end(staying, [step.number for step in steps], spool, self._variables)

    def await_the_time_out(self) -> None:
        """Past the job's time limit, let Slurm end it: it is then a TIMEOUT, and not FAILED.

        Slurm refuses a new step from that second on, and so the one that follows a swap.
        """
        self._wait_while(lambda: 0 < self.job.finished <= time.time() + 1, _TIME_OUT_LAG)

    def give_up(self, said: str) -> int:
        """Wait for the daemon to requeue the job in its racks, or else do it as Slurm would."""
        if not self.job.requeueable:
            raise NvlError(f"{said}: submit the job again")
        self.say(f"{said}, so the job is to be requeued")
        self._wait_while(lambda: True, EXTENSION)
        if self.goes_on:
            _answered(lambda: self.slurm.requeue(self.job))
        return -self._sleeper.ending or 1

    def _wait_while(self, holds: Callable[[], bool], longest: float) -> None:
        deadline = time.monotonic() + longest
        while self.goes_on and holds() and time.monotonic() < deadline:
            self._sleeper.sleep(POLL)
            self.look()


def _answered(ask: Callable[[], _Answer]) -> _Answer:
    deadline = time.monotonic() + _CONTROLLER_AWAY
    while time.monotonic() < deadline:
        with contextlib.suppress(NoAnswer):
            return ask()
        time.sleep(POLL)
    return ask()
