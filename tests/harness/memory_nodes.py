"""The compute nodes of a site in memory, with the product's own hold, roll call and step's wait.

Only what would touch a machine is played here: the network, the probes and the tasks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Generator, Sequence
from functools import partial
from typing import Any, cast

from harness.memory import Site
from slurm_nvl.job.hold import Hold
from slurm_nvl.job.verdict import Over, VerdictWait
from slurm_nvl.model.protocol import SUPERVISED, Death, Died, Tag
from slurm_nvl.model.roll_call import INTERVAL
from slurm_nvl.model.snapshot import Job
from slurm_nvl.policy.drains.contact import Contact
from slurm_nvl.policy.drains.roll import Roll, standings
from slurm_nvl.policy.job_end import Exit, JobEnd, Stage
from slurm_nvl.policy.swaps.lineup import Lineup
from slurm_nvl.slurm.memory import MemoryBackend
from slurm_nvl.slurm.own_job import OwnJob

_TICK = 0.25  # seconds
_PROBE_TIME = 1  # seconds
_Pauses = Generator[float, None, Any]


class _JobsSlurm(MemoryBackend):
    """What OwnJob adds to the back end."""

    def __init__(self, nodes: Nodes) -> None:
        super().__init__(nodes.site.cluster)
        self._nodes = nodes

    def components(self, job_id: str) -> list[Job]:
        return [self.cluster.jobs[job_id]]

    def tag(self, job: Job, tag: Tag) -> str:
        assert isinstance(tag, Death)
        self.cluster.change_job(job.id, died=tag.what, request=None, own_comment="")
        self._nodes.site.wake()
        return ""

    def ping(self, job: Job) -> None:
        for name in job.nodes & self._nodes.cut:
            self.cluster.change_node(name, add={"not_responding"})

    def controller_started(self) -> int:
        return int(self.cluster.started)

    def errors_file(self, job: Job) -> str:
        return ""

    def heir_of(self, job: Job, session: int, since: float) -> str:
        return ""


class _Delivery:
    """A request for probes. Each node that it reaches reports a broken GPU a second later."""

    def __init__(self, nodes: Nodes, slurm: OwnJob, jobs: Sequence[Job]) -> None:
        self._nodes, self._names = nodes, jobs[0].nodes
        self._answered_at = nodes.now + _PROBE_TIME
        nodes.probes_due.update(dict.fromkeys(self._names - nodes.cut, self._answered_at))

    @property
    def unreached(self) -> frozenset[str]:
        return self._names & self._nodes.cut

    @property
    def delivered(self) -> bool:
        return not self.unreached

    @property
    def unsettled(self) -> bool:
        return not self.delivered

    @property
    def still_probing(self) -> bool:
        return self._nodes.now <= self._answered_at

    def renew(self) -> None:
        pass

    def withdraw(self) -> None:
        pass


class _Run:
    """One run of a job's script."""

    def __init__(self, job: Job, site: Site) -> None:
        self.started, self.host = job.started, job.batch_host or min(job.nodes)
        self.origin = job.nodes
        self.lineup = Lineup(site.cluster.racks, job.nodes, job.marks) if job.has_standbys else None
        self.step: frozenset[str] | None = None  # the nodes of its latest step
        self.step_lives = False
        self.pauses: _Pauses | None = None  # while it waits for a verdict
        self.holds, self.wakes_at = False, 0.0


class Nodes:
    def __init__(self, site: Site) -> None:
        self.site, self._cluster = site, site.cluster
        self.cut: set[str] = set()  # from everything. Their tasks go on
        self.broken: set[str] = set()  # which only a probe finds
        self.probes_due: dict[str, float] = {}
        self.runs: dict[str, _Run] = {}  # by job
        self.stopped: set[str] = set()  # cut off, and their jobs are stopped
        self.overlaps: list[str] = []  # each start of a step beside an earlier one's tasks
        self._left_working: dict[str, set[str]] = {}  # by job: cut-off nodes of its earlier steps
        self._slurm = cast(OwnJob, _JobsSlurm(self))
        self._send = cast(Any, partial(_Delivery, self))
        self._roll = Roll(site.config.guardrails.drains_per_rack)
        self._contacts: dict[str, Contact] = {}
        for rack in site.cluster.racks:
            for name in rack.nodes:
                self._contacts[name] = Contact(name, partial(self._all_would_restart, name))
                self._contacts[name].mates = [mate for mate in rack.nodes if mate != name]
        self._ticked = float(int(self.now))
        site.silences = self._roll.silences  # type: ignore[method-assign]

    @property
    def now(self) -> float:
        return self._cluster.now

    def catch_up(self) -> None:
        """Do what the nodes would have done since the last call."""
        while self._ticked + _TICK <= self.now:
            self._ticked += _TICK
            if self._ticked % INTERVAL == 0:
                self._call_the_roll(self._ticked)
            self._keep_leases(self._ticked)
        for name in [name for name, due in self.probes_due.items() if due <= self.now]:
            del self.probes_due[name]
            if name in self.broken - self.cut and self._cluster.nodes[name].in_service:
                self.site.report(name, "3 of 4 GPUs are present")
        for job in list(self._cluster.jobs.values()):
            self._follow(job)

    def kill_the_work(self, job: Job) -> None:
        """Its step dies, as of a bug or a broken GPU. The script then fails, or nvl-srun waits."""
        run = self.runs[job.id]
        run.step_lives = False
        self._cluster.steps.pop(job.id, None)
        if not run.lineup:
            return self._fail_the_script(job, run)
        wait = VerdictWait(Died.STEP, self._slurm, self.site.config, self._send, self._cluster)
        run.pauses = wait.for_a_step(job, self.now - job.started, partial(self._look, job.id, run))
        return None

    def reconnect(self, name: str) -> None:
        self.cut.discard(name)
        self.stopped.discard(name)
        self._cluster.change_node(name, remove={"not_responding"})
        for nodes in self._left_working.values():
            nodes.discard(name)  # its watcher kills what is left

    # Jobs

    def _follow(self, job: Job) -> None:
        run = self.runs.get(job.id)
        if run and (not job.on_nodes or job.started != run.started):
            self._leave_step(job.id, self.runs.pop(job.id))
            run = None
        if job.state == "COMPLETING":
            self._slurm.ping(job)
        if not job.on_nodes:
            return
        run = self.runs[job.id] = run or _Run(job, self.site)
        if run.host in self.cut:
            return
        if run.step_lives and not self._cluster.steps.get(job.id):
            run.step_lives = False  # the daemon or Slurm has ended it
        if run.pauses and run.wakes_at <= self.now:
            self._go_on_waiting(job, run, run.pauses)
        if not (run.pauses or run.step_lives or run.holds):
            self._start_step(self._cluster.jobs[job.id], run)

    def _go_on_waiting(self, job: Job, run: _Run, pauses: _Pauses) -> None:
        with contextlib.suppress(StopIteration, Over):
            run.wakes_at = self.now + next(pauses)
            return
        run.pauses, job = None, self._cluster.jobs[job.id]
        if run.holds and job.on_nodes:
            self._cluster.end_job(job.id, "FAILED")
        elif not (run.holds or self._is_hit(job, run)):
            self._fail_the_script(job, run)

    def _fail_the_script(self, job: Job, run: _Run) -> None:
        hold = Hold(job.id, run.host, self._slurm, self.site.config, self._send, self._cluster)
        end = JobEnd(Stage.RUNNING, Exit.FAILED, self.now - job.started)
        run.pauses, run.holds = hold.pauses(end), True

    def _look(self, job_id: str, run: _Run) -> list[Job]:
        if self._is_hit(job := self._cluster.jobs[job_id], run):
            raise Over
        return [job]

    def _gone(self, job: Job, run: _Run) -> list[str]:
        return [*job.swaps.left, *job.swaps.leaving, *sorted(run.origin - job.nodes)]

    def _is_hit(self, job: Job, run: _Run) -> bool:
        return not (run.step or frozenset()).isdisjoint(self._gone(job, run))

    def _start_step(self, job: Job, run: _Run) -> None:
        nodes: Collection[str] = job.nodes
        if run.lineup:
            run.lineup.drop(self._gone(job, run))
            if job.swaps.awaits or run.lineup.unreplaced or job.lost_its_script:
                return
            nodes = run.lineup.working
        self._leave_step(job.id, run)
        if working := self._left_working.get(job.id, set()) - self.stopped:
            self.overlaps.append(f"job {job.id} starts at {self.now} beside {sorted(working)}")
        run.step, run.step_lives = frozenset(nodes), True
        self._cluster.start_step(job.id, SUPERVISED if run.lineup else "train", nodes)

    def _leave_step(self, job_id: str, run: _Run) -> None:
        self._left_working.setdefault(job_id, set()).update(self.cut.intersection(run.step or ()))

    # The roll call

    def _all_would_restart(self, name: str, listed: Collection[str]) -> bool:
        jobs = self._cluster.jobs.values()
        return all(job.requeue for job in jobs if job.on_nodes and name in job.nodes)

    def _call_the_roll(self, now: float) -> None:
        standing = standings(self.site.slurm.snapshot(), self.site.config)
        for name, call in self._roll.calls(standing, str(now), now).items():
            if name not in self.cut:
                self._roll.take_answer(self._contacts[name].answer_call(call, now), now)
        self._roll.silences()

    def _keep_leases(self, now: float) -> None:
        for name, contact in self._contacts.items():
            ping = contact.ping(now)
            if contact.must_stop(now):
                self.stopped.add(name)
            for mate in set(contact.mates) - self.cut if name not in self.cut else ():
                if ping and (pong := self._contacts[mate].answer_ping(ping, now)):
                    contact.take_pong(pong, now)
