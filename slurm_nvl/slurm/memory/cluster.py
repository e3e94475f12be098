"""What Slurm does by itself, and what users and administrators do to it.

Jobs have whole nodes, and start in order of priority on a tick of one second. There are no arrays,
heterogeneous jobs, limits, dependencies or backfilling. A job or a step runs until it is ended.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.snapshot import Job, Node
from slurm_nvl.model.swaps import JobStep

PARTITION = "gpu"
USER = "researcher"
REQUEUE_DELAY = 120  # seconds

_EPILOG = 1  # seconds that a node takes to end a job


@dataclass
class StoredReservation:
    nodes: frozenset[str]
    start: int
    end: int
    user: str  # who may use it; with a leading "-", everyone else
    flex: bool = False  # its jobs may also use nodes that are in no reservation
    overlap: bool = False  # it may share nodes with others
    maintenance: bool = False
    comment: str = ""
    floats_by: int = 0  # seconds by which its start is always ahead. No job can be put in it then

    def admits(self, user: str) -> bool:
        if self.floats_by:
            return False
        return user != self.user[1:] if self.user.startswith("-") else user == self.user


class _Ending(NamedTuple):
    at: float  # when the epilogs will be through
    state: str  # what the job then becomes
    ran_on: frozenset[str]


class MemoryCluster:
    """A cluster's state. It is also a clock for the daemon: time passes only in `sleep`."""

    def __init__(self, racks: Iterable[Rack], now: float = 1_800_000_000) -> None:
        self.racks, self.now = tuple(racks), now
        self.started = now - 1  # the controller
        partitions = frozenset({PARTITION})
        names = (name for rack in self.racks for name in rack.nodes)
        # Only the states that are set on a node are kept here. The others follow from its jobs.
        self.nodes = {name: Node(name, frozenset(), partitions) for name in names}
        self.jobs: dict[str, Job] = {}
        self.steps: dict[str, list[JobStep]] = {}  # by job
        self.reservations: dict[str, StoredReservation] = {}
        self.start_times: dict[str, float] = {}  # by job: it starts no sooner
        self.output: dict[str, list[str]] = {}  # by job: the messages and signals that it got
        # Stands for EpilogSlurmctld: it gets a job's variables while the job is still COMPLETING.
        self.epilog: Callable[[Mapping[str, str]], None] = lambda variables: None
        self._ending: dict[str, _Ending] = {}
        self._epilogs_due: list[Mapping[str, str]] = []
        self._ids, self._step_numbers = itertools.count(1), itertools.count()

    # The clock

    def time(self) -> float:
        return self.now

    def monotonic(self) -> float:
        return self.now

    def sleep(self, seconds: float, /) -> None:
        end = self.now + seconds
        while (tick := math.floor(self.now) + 1) <= end:
            self.now = tick
            self._tick()
        self.now = end

    # What users and administrators do

    def submit(self, size: int, **fields: Any) -> str:
        """Queue a job of `size` nodes and return its id. `fields` are those of a Job."""
        number = str(next(self._ids))
        job = Job(number, "PENDING", USER, (PARTITION,), size=size, submitted=int(self.now))
        self.jobs[number] = replace(job, **fields)
        return number

    def start_step(self, job_id: str, name: str, nodes: Iterable[str]) -> JobStep:
        step = JobStep(next(self._step_numbers), name, frozenset(nodes))
        self.steps.setdefault(job_id, []).append(step)
        return step

    def end_job(self, job_id: str, state: str) -> None:
        """End a job, by its script's exit (COMPLETED, FAILED) or as CANCELLED."""
        job = self.jobs[job_id]
        if job.on_nodes:
            self._stop(job, state)
        elif state == "CANCELLED" and job_id in self._ending:
            self._ending[job_id] = self._ending[job_id]._replace(state=state)
        elif state == "CANCELLED" and job.queued:
            self.change_job(job_id, state=state)

    def hold(self, job_id: str) -> None:
        self.change_job(job_id, priority=0, reason="JobHeldUser")

    def change_job(self, job_id: str, **fields: Any) -> None:
        self.jobs[job_id] = replace(self.jobs[job_id], **fields)

    def change_node(
        self, name: str, add: Collection[str] = (), remove: Collection[str] = (), **fields: Any
    ) -> None:
        """Add or remove states, such as "not_responding", and set other fields of a Node."""
        node = self.nodes[name]
        if "reason" in fields:
            fields["since"] = int(self.now) if fields["reason"] else 0
        self.nodes[name] = replace(node, states=node.states.union(add).difference(remove), **fields)
        if "down" in add:
            for job in [job for job in self.jobs.values() if job.on_nodes and name in job.nodes]:
                if job.marks.standby and job.may_resize:  # which comes with --no-kill
                    self.take_out(job, {name})
                elif job.requeueable:
                    self.requeue(job.id)
                else:
                    self._stop(job, "NODE_FAIL")

    def requeue(self, job_id: str) -> None:
        job = self.jobs[job_id]
        if job.on_nodes:
            self._stop(job, "PENDING")
        elif job_id in self._ending:
            self._ending[job_id] = self._ending[job_id]._replace(state="PENDING")
        else:
            self.change_job(job_id, state="PENDING", nodes=frozenset())
        self.change_job(job_id, submitted=int(self.now), started=0, troubled=True)
        self.change_job(job_id, reason="BeginTime", eligible=int(self.now) + REQUEUE_DELAY)
        self.start_times[job_id] = self.now + REQUEUE_DELAY

    # What Slurm does by itself

    def listed_nodes(self) -> dict[str, Node]:
        """Return the nodes with all of their states, as Slurm shows them."""
        running = {n for job in self.jobs.values() if job.on_nodes for n in job.nodes}
        ending = {name for job_id in self._ending for name in self.jobs[job_id].nodes}
        found = {}
        for name, node in self.nodes.items():
            states = set(node.states)
            if "down" not in states:
                states.add("allocated" if name in running else "idle")
                if name in ending:
                    states.add("completing")
            found[name] = replace(node, states=frozenset(states))
        return found

    def take_out(self, job: Job, nodes: Collection[str]) -> None:
        """Take nodes out of a job. It runs on, and the steps that used them end."""
        self.change_job(job.id, nodes=job.nodes.difference(nodes))
        self.steps[job.id] = [s for s in self.steps.get(job.id, ()) if s.nodes.isdisjoint(nodes)]

    def has_finished(self, job: Job) -> bool:
        """Whether a job has ended for good, unlike one that is COMPLETING after a requeue."""
        ending = self._ending.get(job.id)
        return job.ended and not (ending and ending.state == "PENDING")

    def _stop(self, job: Job, state: str) -> None:
        failed = state != "COMPLETED"
        self.steps.pop(job.id, None)
        self._ending[job.id] = _Ending(self.now + _EPILOG, state, job.nodes)
        self.change_job(job.id, state="COMPLETING", troubled=job.troubled or failed)
        self._epilogs_due.append(
            {
                "SLURM_JOB_ID": job.id,
                "SLURM_JOB_USER": job.user,
                "SLURM_JOB_NODELIST": fold(job.nodes),
                "SLURM_JOB_RESERVATION": job.reservation,
                "SLURM_JOB_EXIT_CODE": "1" if failed else "0",
            }
            | ({"SLURM_JOB_START_TIME": str(job.started)} if job.marks.standby else {})
        )

    def _tick(self) -> None:
        while self._epilogs_due:
            self.epilog(self._epilogs_due.pop(0))
        for name in [name for name, each in self.reservations.items() if each.end <= self.now]:
            del self.reservations[name]
            for job in [job for job in self.jobs.values() if job.reservation == name]:
                self.change_job(job.id, reservation="")
        for job_id, ending in list(self._ending.items()):
            if ending.at <= self.now:
                self._finish(self.jobs[job_id], ending)
        self._schedule()

    def _finish(self, job: Job, ending: _Ending) -> None:
        """End a job's COMPLETING, unless a node of it is silent and not yet set down."""
        nodes = map(self.nodes.__getitem__, job.nodes)
        if left := frozenset(n.name for n in nodes if n.silent and "down" not in n.states):
            self.change_job(job.id, nodes=left)
            return
        del self._ending[job.id]
        listed = frozenset() if ending.state == "PENDING" else ending.ran_on
        self.change_job(job.id, state=ending.state, nodes=listed)

    def _schedule(self) -> None:
        waiting = [job for job in self.jobs.values() if job.queued and job.priority]
        if not waiting:
            return
        nodes = self.listed_nodes().values()
        free = {n.name for n in nodes if n.healthy and "idle" in n.states and not n.completing}
        for job in sorted(waiting, key=lambda job: job.rank):
            if self.start_times.get(job.id, 0) > self.now:
                self.change_job(job.id, reason="BeginTime")
            elif chosen := self._place(job, free):
                free -= chosen
                started = int(self.now)
                self.change_job(job.id, state="RUNNING", nodes=chosen, started=started)
                # A tag in its Comment is about an earlier run.
                self.change_job(job.id, reason="None", request=None, died=None)
                if job.marks.standby:
                    self.change_job(job.id, batch_host=min(chosen))
            else:
                self.change_job(job.id, reason="Resources")

    def _place(self, job: Job, free: set[str]) -> frozenset[str]:
        """Choose a job's nodes: in its reservation if there is room, else wherever it may go."""
        usable = {name for name in free if job.suits(self.nodes[name])}
        usable &= job.required or usable
        active = [each for each in self.reservations.values() if each.start <= self.now]
        active = [each for each in active if job.time_limit > each.floats_by]
        unreserved = usable.difference(*(each.nodes for each in active))
        own = self.reservations.get(job.reservation)
        if own is None:
            return self._in_segments(job, unreserved)
        repairs = (each.nodes for each in active if each.maintenance and each is not own)
        inside = (usable & own.nodes).difference(*repairs)
        if chosen := self._in_segments(job, inside):
            return chosen
        return self._in_segments(job, inside | unreserved) if own.flex else frozenset()

    def _in_segments(self, job: Job, nodes: set[str]) -> frozenset[str]:
        segment, chosen = job.marks.segment or job.size, list[str]()
        for rack in self.racks:
            room = [name for name in rack.nodes if name in nodes]
            chosen += room[: len(room) - len(room) % segment]
        return frozenset(chosen[: job.size]) if len(chosen) >= job.size else frozenset()
