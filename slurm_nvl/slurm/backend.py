"""All that slurm-nvl asks of Slurm, in its own terms.

Every form of it is held to the same tests, in tests/contract. A call that fails raises
SlurmError. The failures that callers act on have subclasses: NoAnswer, JobStarted and JobEnded.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from slurm_nvl.model.closure import Closure
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.guard import Guard
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.racks import Rack, Topology
from slurm_nvl.model.snapshot import Job, Node, Reservations, Snapshot
from slurm_nvl.model.swaps import JobStep

EXTERN_STEP = 0xFFFFFFFC  # the number of the step that every job has under PrologFlags=Contain


class Backend(Protocol):
    # Reading

    def snapshot(self) -> Snapshot:
        """The whole cluster. Nodes that look free are never seen without their fence."""

    def nodes(self) -> dict[str, Node]:
        """Every node that is in a partition, by name."""

    def node(self, name: str) -> Node:
        """An unknown name is an error."""

    def down_nodes(self) -> set[str]:
        """The names of the nodes that are down."""

    def jobs(self) -> dict[str, Job]:
        """By id, with those that have ended but that Slurm still lists."""

    def job(self, job_id: str) -> Job | None:
        """None if Slurm does not know it, or no longer does."""

    def find(self, name: str) -> Job | None:
        """By any name that a user has for it, such as 7_2 or 7+1."""

    def reservations(self) -> Reservations:
        """Ours and the site's."""

    def topology(self) -> Topology:
        """The controller's blocks: its default topology's, or else those that partitions use."""

    def blockless_partitions(self) -> set[str]:
        """Those whose own topology has no blocks."""

    def racks(self, nodes: Collection[str]) -> tuple[Rack, ...]:
        """The blocks, cut to these nodes."""

    def settings(self) -> dict[str, str]:
        """What the controller runs with, by the keys of slurm.conf."""

    def setting(self, name: str) -> str:
        """One of the settings. It is empty if the controller has no such key."""

    def weights(self) -> dict[str, str]:
        """Each node's scheduling weight."""

    def step_nodes(self, job_id: int, step: int) -> tuple[str, ...]:
        """A step's nodes in the order of their ranks, or none if Slurm does not know the step."""

    def steps(self, job: Job) -> tuple[JobStep, ...]:
        """Those that srun has started, and that have not ended on all of their nodes."""

    def launch_order(self) -> list[str]:
        """Inside a job: the node of each task that a plain srun starts."""

    # Changing nodes

    def drain_node(self, name: str, reason: str, comment: str) -> None:
        """Its jobs run on, and it gets no new ones."""

    def set_node_down(self, name: str, reason: str) -> None:
        """Slurm stops waiting for it. Its running jobs are requeued, or else ended."""

    def resume_node(self, name: str, comment: str) -> None:
        """Refused if the node is in service. Slurm 24.11 may leave its reason in place."""

    def set_node_comment(self, name: str, comment: str) -> None:
        """Replaces the whole comment."""

    # Changing jobs

    def requeue(self, job: Job) -> None:
        """If `job` is on its nodes and the real one has ended meanwhile, nothing happens."""

    def release(self, job: Job) -> None:
        """End a hold."""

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
        """Set what is given. An empty reservation takes the job out of the one that it is in.

        `minutes` is its time limit, and `least_minutes` the shortest one that it accepts.
        Raises JobStarted for a start time if the job no longer waits. Slurm 24.11 takes nothing
        for a job that has ended, and raises JobEnded.
        """

    def notify(self, job: Job, message: str) -> None:
        """Write to the output of a running job."""

    def signal(self, job: str, name: str, script: bool) -> None:
        """To the batch script's own process, or else to its steps' tasks. May raise JobEnded."""

    def end_steps(self, job: Job, steps: Collection[int]) -> None:
        """Kill those that still run. A batch script's processes then get SIGURG."""

    def shrink(self, job: Job, without: Collection[str]) -> None:
        """Take nodes out of a running job. Refused for the node of its script."""

    def cancel(self, job: Job) -> None:
        """As its owner would."""

    def submit_test(
        self, nodes: Collection[str], words: Sequence[str], options: Sequence[str]
    ) -> None:
        """A job that has these nodes whole, and runs one command there. `options` are sbatch's."""

    # Changing our reservations

    def create_fence(self, fence: Fence) -> None:
        """Refused if the job has one, or if another reservation that bars overlaps has a node."""

    def update_fence(self, fence: Fence) -> None:
        """Its nodes, its end and its comment. Refused if there is none, or likewise."""

    def delete_fence(self, fence: Fence) -> None:
        """Refused while a job that has not ended is in it."""

    def create_guard(self, guard: Guard) -> None:
        """No job starts on its nodes. It may overlap any reservation. Refused if there is one."""

    def update_guard(self, guard: Guard) -> None:
        """Its nodes, its end and its jobs. Refused if there is none."""

    def delete_guard(self) -> None:
        """Refused if there is none."""

    def create_spares(self, nodes: Collection[str]) -> None:
        """Reserve these nodes, so that only the jobs that we let in can use them."""

    def update_spares(self, nodes: Collection[str]) -> None:
        """Replace the nodes, and renew the reservation."""

    def delete_spares(self) -> None:
        """Refused while a job that has not ended is in the reservation."""

    def create_closure(self, closure: Closure) -> None:
        """For a year, no job starts on its nodes, not even from another reservation."""

    def update_closure(self, closure: Closure) -> None:
        """Its nodes and its comment, and a new year. Refused if there is none."""

    def delete_closure(self, closure: Closure) -> None:
        """Refused if there is none."""

    def pause(self, why: str) -> None:
        """Record a pause, where every node sees it and only administrators can change it."""

    def unpause(self) -> None:
        """Refused if there is no pause."""

    # The controller

    def reconfigure(self) -> None:
        """Have it read its files again."""


def controller_start(slurm: Backend) -> int:
    """Return when the controller started, in seconds since the epoch, or 0 if it does not say."""
    started = slurm.setting("BOOT_TIME")
    return int(started) if started.isdigit() else 0
