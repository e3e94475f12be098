"""The daemon and the Epilog's fence on a cluster in memory, where they can be killed at will."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from slurm_nvl.agent.fence import fence_job
from slurm_nvl.daemon.journal import Journal, Step
from slurm_nvl.daemon.lease import Lease
from slurm_nvl.daemon.loop import Daemon
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import NvlError, SlurmError
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import JobRequest, Notice
from slurm_nvl.model.racks import numbered_racks
from slurm_nvl.model.reports import with_report
from slurm_nvl.model.roll_call import STOPS_WITHIN
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.model.silence import Silence
from slurm_nvl.model.snapshot import Job, Snapshot
from slurm_nvl.policy.job_end import Move, decide, told_to_an_epilog
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.memory import MemoryBackend, MemoryCluster

SHAPE = Shape(nodes=6, spares=2)
WRITES = (
    *("drain_node", "set_node_down", "resume_node", "set_node_comment"),
    *("requeue", "release", "update_job", "notify", "signal", "end_steps", "shrink", "cancel"),
    *("create_fence", "update_fence", "delete_fence"),
    *("create_spares", "update_spares", "delete_spares", "pause"),
    *("create_closure", "delete_closure", "create_guard", "update_guard", "delete_guard"),
)


class Killed(BaseException):
    """Ends a daemon as SIGKILL would: no code of ours catches it."""


class _TimeIsUp(BaseException):
    pass


class Site:
    """Three racks of 6 nodes with slices of 4, which keeps a pass quick."""

    def __init__(self, folder: Path, config: Config | None = None) -> None:
        config = config or Config()
        daemon = replace(config.daemon, state_dir=str(folder))
        self.config = replace(config, rack=SHAPE, daemon=daemon)
        self.cluster = MemoryCluster(numbered_racks(3, SHAPE.nodes))
        self.cluster.epilog = self._epilog
        self.slurm = MemoryBackend(self.cluster)
        self.refusing: set[str] = set()  # names of the back end's methods
        self.at_each_write: Callable[[], None] = lambda: None  # both before and after it
        self.at_each_sleep: Callable[[], None] = lambda: None
        self.loses_wake_ups = False
        self.silent: dict[str, tuple[float, bool]] = {}  # since when, and if it stops its jobs
        self._named: set[str] = set()
        self._woken = False
        self._until = 0.0

    def start(self, size: int, segment: int = 0, **fields: Any) -> Job:
        fields.setdefault("marks", Marks(segment or min(size, SHAPE.slice)))
        number = self.cluster.submit(size, **fields)
        self.cluster.sleep(1)
        return self.job(number)

    def job(self, number: str) -> Job:
        return self.cluster.jobs[number]

    def report(self, node: str, fault: str = "Xid 79") -> None:
        """As the node's watcher does."""
        self.slurm.set_node_comment(node, with_report(self.cluster.nodes[node].comment, fault))
        self.wake()

    def ask(self, job: Job, kind: Cause | Notice, node: str = "") -> None:
        """As its watchdog or its owner does."""
        request = JobRequest(job.started, kind, int(self.cluster.now), node)
        self.cluster.change_job(job.id, request=request, own_comment="")
        self._named.add(job.id)
        self.wake()

    def wake(self) -> None:
        self._woken = not self.loses_wake_ups

    def daemon(self, lease: Lease | None = None) -> Daemon:
        slurm = self._backend(self.at_each_write)
        return Daemon(
            self.config,
            slurm,
            clock=self,
            lease=lease,
            listen=lambda: self,
            call_the_roll=lambda: self,
        )

    def run_for(self, seconds: float, lease: Lease | None = None) -> None:
        """A resident daemon, which is stopped after so long. It may raise Killed before that."""
        self._until = self.cluster.now + seconds
        try:
            with contextlib.suppress(_TimeIsUp):
                self.daemon(lease).run_forever()
        finally:
            self._until = 0

    def steps(self) -> list[Step]:
        return Journal(Path(self.config.daemon.state_dir)).steps()

    # The daemon's clock

    def time(self) -> float:
        return self.cluster.now

    def monotonic(self) -> float:
        return self.cluster.now

    def sleep(self, seconds: float, /) -> None:
        self.at_each_sleep()
        if 0 < self._until <= self.cluster.now:
            raise _TimeIsUp
        self.cluster.sleep(seconds)

    # The daemon's wake-ups

    def wait(self, seconds: float) -> bool:
        end = self.cluster.now + seconds
        while not self._woken and self.cluster.now < end:
            self.sleep(min(0.5, end - self.cluster.now))
        woken, self._woken = self._woken, False
        return woken

    def named_jobs(self) -> set[str]:
        named, self._named = self._named, set()
        return named

    # The daemon's roll call

    def follow(self, snapshot: Snapshot) -> None:
        pass

    def silences(self) -> dict[str, Silence]:
        now = self.cluster.now
        found = {}
        for name, (at, stops) in self.silent.items():
            stopped = stops and now >= at + STOPS_WITHIN
            found[name] = Silence(now - at, stopped, may_work=stops and not stopped)
        return found

    def unanswered(self) -> dict[str, float]:
        return {name: at for name, (at, _) in self.silent.items()}

    def _epilog(self, variables: Mapping[str, str]) -> None:
        """As for a job that has run for long, and that no TaskEpilog has held."""
        end = told_to_an_epilog(variables)._replace(ran_for=3600)
        if decide(end, self.config.recovery.fault_grace).move is Move.FENCE:
            with contextlib.suppress(NvlError):
                fence_job(variables, self.config, self._backend(lambda: None), self.cluster)
                self.wake()

    def _backend(self, at_each_write: Callable[[], None]) -> Backend:
        return cast(Backend, _Unreliable(self.slurm, self.refusing, at_each_write))


class _Unreliable:
    def __init__(
        self, slurm: Backend, refusing: set[str], at_each_write: Callable[[], None]
    ) -> None:
        self._slurm, self._refusing, self._at_each_write = slurm, refusing, at_each_write

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._slurm, name)

        def write(*arguments: Any, **named: Any) -> None:
            self._at_each_write()
            if name in self._refusing:
                raise SlurmError(f"{name} is refused")
            method(*arguments, **named)
            self._at_each_write()

        return write if name in WRITES else method
