"""The Backend over a cluster in memory. It refuses what Slurm 24.11 refuses."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from slurm_nvl.model.closure import Closure
from slurm_nvl.model.errors import JobEnded, JobStarted, SlurmError
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.guard import GUARD, Guard
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.racks import Rack, Topology, cut_to
from slurm_nvl.model.snapshot import (
    BARRED_USER,
    LAST_SPARES,
    PAUSE,
    SHORT,
    SPARES,
    SPARES_LEASE,
    Job,
    Node,
    Reservation,
    Reservations,
    Snapshot,
    pause_comment,
)
from slurm_nvl.model.spans import YEAR
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.slurm.memory.cluster import MemoryCluster, StoredReservation
from slurm_nvl.slurm.reservations import Listed, told_apart


class MemoryBackend:
    def __init__(self, cluster: MemoryCluster) -> None:
        self.cluster = cluster

    # Reading

    def snapshot(self) -> Snapshot:
        cluster, nodes, jobs = self.cluster, self.nodes(), self.jobs()
        for job in [job for job in jobs.values() if job.needs_steps(nodes)]:
            jobs[job.id] = replace(job, steps=self.steps(job))
        return Snapshot(cluster.now, cluster.racks, nodes, jobs, self.reservations())

    def nodes(self) -> dict[str, Node]:
        return self.cluster.listed_nodes()

    def node(self, name: str) -> Node:
        self._require_nodes([name])
        return self.nodes()[name]

    def jobs(self) -> dict[str, Job]:
        return dict(self.cluster.jobs)

    def job(self, job_id: str) -> Job | None:
        return self.cluster.jobs.get(job_id)

    def find(self, name: str) -> Job | None:
        return self.job(name)

    def reservations(self) -> Reservations:
        return told_apart(
            Listed(
                Reservation(name, each.nodes, each.start, each.end, each.maintenance),
                each.user,
                each.overlap,
                each.comment,
            )
            for name, each in self.cluster.reservations.items()
        )

    def topology(self) -> Topology:
        racks = self.cluster.racks
        return Topology(racks, (min(len(rack.nodes) for rack in racks),))

    def blockless_partitions(self) -> set[str]:
        return set()

    def racks(self, nodes: Collection[str]) -> tuple[Rack, ...]:
        return cut_to(self.cluster.racks, nodes)

    def settings(self) -> dict[str, str]:
        return {
            "SelectType": "select/cons_tres",
            "TopologyPlugin": "topology/block",
            "SlurmdTimeout": "300 sec",
            "BOOT_TIME": str(int(self.cluster.started)),
        }

    def setting(self, name: str) -> str:
        return self.settings().get(name, "")

    def step_nodes(self, job_id: int, step: int) -> tuple[str, ...]:
        """Return a step's nodes. Here a running job has one step, over all of its nodes."""
        job = self.job(str(job_id))
        return tuple(sorted(job.nodes)) if job and job.on_nodes and step == 0 else ()

    def steps(self, job: Job) -> tuple[JobStep, ...]:
        return tuple(self.cluster.steps.get(job.id, ()))

    def launch_order(self) -> list[str]:
        raise SlurmError("no process runs inside a job of a cluster in memory")

    # Changing nodes

    def drain_node(self, name: str, reason: str, comment: str) -> None:
        self._require_nodes([name])
        _require(bool(reason), "a drain needs a reason")
        self.cluster.change_node(name, add={"drain"}, reason=reason, comment=comment)

    def set_node_down(self, name: str, reason: str) -> None:
        self._require_nodes([name])
        _require(bool(reason), "a node that is set down needs a reason")
        self.cluster.change_node(name, add={"down"}, reason=reason)

    def resume_node(self, name: str, comment: str) -> None:
        _require(not self.node(name).in_service, f"{name} is in service")
        self.cluster.change_node(name, remove={"down", "drain"}, reason="", comment=comment)

    def set_node_comment(self, name: str, comment: str) -> None:
        self._require_nodes([name])
        self.cluster.change_node(name, comment=comment)

    def set_weight(self, nodes: Collection[str], weight: int) -> None:
        self._require_nodes(nodes)
        for name in nodes:
            self.cluster.change_node(name, weight=weight)

    # Changing jobs

    def requeue(self, job: Job) -> None:
        current = self._current(job.id)
        if job.on_nodes and not current.on_nodes:
            return
        _require(current.requeueable, f"job {job.id} may not be requeued")
        _require(not current.queued, f"job {job.id} is pending")
        self.cluster.requeue(job.id)

    def release(self, job: Job) -> None:
        if not self._unfinished(job.id).priority:
            self.cluster.change_job(job.id, priority=1, reason="None")

    def update_job(
        self,
        job: Job,
        *,
        marks: Marks | None = None,
        reservation: str | None = None,
        start_at: int = 0,
        priority: int = 0,
        minutes: int = 0,
        least_minutes: int = 0,
        comment: str | None = None,
    ) -> None:
        current, cluster = self._unfinished(job.id), self.cluster
        if reservation:
            allowed = self._reservation(reservation).admits(current.user)
            _require(allowed, f"{current.user} may not use {reservation}")
        # As in Slurm, the fields that come before a refused start time are still set.
        if marks is not None:
            cluster.change_job(job.id, marks=Marks.parse(str(marks)))
        if reservation is not None:
            cluster.change_job(job.id, reservation=reservation)
        if priority:
            cluster.change_job(job.id, priority=priority)
        if minutes:
            cluster.change_job(job.id, time_limit=60 * minutes)
        if least_minutes:
            cluster.change_job(job.id, least_time=60 * least_minutes)
        if comment is not None:
            cluster.change_job(job.id, died=None, request=None, own_comment=None)
        if start_at:
            if current.on_nodes:
                raise JobStarted(f"job {job.id} has started")
            cluster.start_times[job.id] = start_at
            cluster.change_job(job.id, eligible=start_at)

    def notify(self, job: Job, message: str) -> None:
        _require(self._current(job.id).on_nodes, f"job {job.id} is not running")
        self.cluster.output.setdefault(job.id, []).append(message)

    def signal(self, job: str, name: str, script: bool) -> None:
        if self._current(job).ended:
            raise JobEnded(f"job {job} has ended")
        self.cluster.output.setdefault(job, []).append(f"SIG{name}")

    def end_steps(self, job: Job, steps: Collection[int]) -> None:
        self.cluster.steps[job.id] = [each for each in self.steps(job) if each.number not in steps]

    def shrink(self, job: Job, without: Collection[str]) -> None:
        current = self._unfinished(job.id)
        if current.on_nodes:
            _require(current.batch_host not in without, f"{current.batch_host} runs the script")
            self.cluster.take_out(current, without)

    def cancel(self, job: Job) -> None:
        self.cluster.end_job(job.id, "CANCELLED")

    def submit_test(
        self, nodes: Collection[str], words: Sequence[str], options: Sequence[str]
    ) -> None:
        given = dict(option.partition("=")[::2] for option in options)
        self._reservation(given["--reservation"])
        self.cluster.submit(
            len(nodes),
            user="slurm",
            name=given["--job-name"],
            reservation=given["--reservation"],
            required=frozenset(nodes),
            requeue=False,
        )

    # Changing our reservations

    def create_fence(self, fence: Fence) -> None:
        now = int(self.cluster.now)
        stored = StoredReservation(
            fence.nodes,
            now,
            max(fence.until, now + 1),
            fence.user,
            flex=True,
            overlap=fence.overlap,
            comment=fence.comment,
        )
        self._create(fence.name, stored)

    def update_fence(self, fence: Fence) -> None:
        old, end = self._reservation(fence.name), max(fence.until, int(self.cluster.now) + 1)
        self._store(fence.name, replace(old, nodes=fence.nodes, end=end, comment=fence.comment))

    def delete_fence(self, fence: Fence) -> None:
        self._delete(fence.name)

    def create_guard(self, guard: Guard) -> None:
        now, comment = int(self.cluster.now), guard.comment
        end = max(guard.until, now + 1)
        self._create(
            GUARD, StoredReservation(guard.nodes, now, end, "root", overlap=True, comment=comment)
        )

    def update_guard(self, guard: Guard) -> None:
        old, end = self._reservation(GUARD), max(guard.until, int(self.cluster.now) + 1)
        self._store(GUARD, replace(old, nodes=guard.nodes, end=end, comment=guard.comment))

    def delete_guard(self) -> None:
        self._delete(GUARD)

    def create_spares(self, nodes: Collection[str], name: str = SPARES) -> None:
        now, users = int(self.cluster.now), f"-{BARRED_USER}"
        new = StoredReservation(frozenset(nodes), now, now + SPARES_LEASE, users, overlap=True)
        self._create(name, replace(new, floats_by=SHORT if name == LAST_SPARES else 0))

    def update_spares(self, nodes: Collection[str], name: str = SPARES) -> None:
        end = int(self.cluster.now) + SPARES_LEASE
        self._store(name, replace(self._reservation(name), nodes=frozenset(nodes), end=end))

    def delete_spares(self, name: str = SPARES) -> None:
        self._delete(name)

    def create_closure(self, closure: Closure) -> None:
        now, comment = int(self.cluster.now), closure.comment
        self._create(
            closure.name,
            StoredReservation(
                closure.nodes, now, now + YEAR, "root", maintenance=True, comment=comment
            ),
        )

    def update_closure(self, closure: Closure) -> None:
        old, end = self._reservation(closure.name), int(self.cluster.now) + YEAR
        self._store(
            closure.name, replace(old, nodes=closure.nodes, end=end, comment=closure.comment)
        )

    def delete_closure(self, closure: Closure) -> None:
        self._delete(closure.name)

    def pause(self, why: str) -> None:
        nodes, start = frozenset(self.cluster.nodes), int(self.cluster.now) + 10 * YEAR
        comment = pause_comment(why)
        self._create(
            PAUSE,
            StoredReservation(nodes, start, start + 60, "root", overlap=True, comment=comment),
        )

    def unpause(self) -> None:
        self._delete(PAUSE)

    def reconfigure(self) -> None:
        """Do nothing, as there are no files to read again."""

    def _require_nodes(self, names: Collection[str]) -> None:
        unknown = [name for name in names if name not in self.cluster.nodes]
        _require(not unknown, f"Slurm has no node {', '.join(unknown)}")

    def _current(self, job_id: str) -> Job:
        if job_id not in self.cluster.jobs:
            raise JobEnded(f"Slurm has no job {job_id}")
        return self.cluster.jobs[job_id]

    def _unfinished(self, job_id: str) -> Job:
        if self.cluster.has_finished(self._current(job_id)):
            raise JobEnded(f"job {job_id} has ended")
        return self._current(job_id)

    def _reservation(self, name: str) -> StoredReservation:
        _require(name in self.cluster.reservations, f"Slurm has no reservation {name}")
        return self.cluster.reservations[name]

    def _create(self, name: str, new: StoredReservation) -> None:
        _require(name not in self.cluster.reservations, f"{name} exists already")
        self._store(name, new)

    def _store(self, name: str, new: StoredReservation) -> None:
        _require(bool(new.nodes), "a reservation needs nodes")
        self._require_nodes(new.nodes)
        for other_name, other in self.cluster.reservations.items():
            shareable = other_name == name or any(r.overlap or r.maintenance for r in (new, other))
            at_once = other.start < new.end and new.start < other.end
            if at_once and not shareable and other.nodes & new.nodes:
                raise SlurmError(f"{name} would overlap {other_name}")
        self.cluster.reservations[name] = new

    def _delete(self, name: str) -> None:
        self._reservation(name)
        inside = [job for job in self.cluster.jobs.values() if job.reservation == name]
        _require(all(map(self.cluster.has_finished, inside)), f"{name} is in use")
        del self.cluster.reservations[name]
        for job in inside:
            self.cluster.change_job(job.id, reservation="")


def _require(condition: bool, refusal: str) -> None:
    if not condition:
        raise SlurmError(refusal)
