"""All that slurm-nvl asks of Slurm, in its own terms.

Every implementation passes the same tests, in tests/contract. A call that fails raises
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
from slurm_nvl.model.snapshot import SPARES, Job, Node, Reservations, Snapshot
from slurm_nvl.model.swaps import JobStep

EXTERN_STEP = 0xFFFFFFFC  # the number of the step that every job has under PrologFlags=Contain


class Backend(Protocol):
    # Reading

    def snapshot(self) -> Snapshot:
        """Return the whole cluster. Nodes that look free are never seen without their fence."""

    def nodes(self) -> dict[str, Node]:
        """Return every node that is in a partition, by name."""

    def node(self, name: str) -> Node:
        """Return one node. An unknown name is an error."""

    def jobs(self) -> dict[str, Job]:
        """Return the jobs by id, including those that have ended but that Slurm still lists."""

    def job(self, job_id: str) -> Job | None:
        """Return the job with this id, or None if Slurm does not know it, or no longer does."""

    def find(self, name: str) -> Job | None:
        """Return a job by any name that a user has for it, such as 7_2 or 7+1, or None."""

    def reservations(self) -> Reservations:
        """Return our reservations and the site's."""

    def topology(self) -> Topology:
        """Return the default topology's blocks, or else those that the partitions use."""

    def blockless_partitions(self) -> set[str]:
        """Return the partitions whose own topology has no blocks."""

    def racks(self, nodes: Collection[str]) -> tuple[Rack, ...]:
        """Return the blocks, each reduced to those of its nodes that are in `nodes`."""

    def settings(self) -> dict[str, str]:
        """Return the settings that the controller runs with, by the keys of slurm.conf."""

    def setting(self, name: str) -> str:
        """Return one of the controller's settings, or "" if it has no such key."""

    def step_nodes(self, job_id: int, step: int) -> tuple[str, ...]:
        """Return a step's nodes in the order of their ranks, or () for an unknown step."""

    def steps(self, job: Job) -> tuple[JobStep, ...]:
        """Return the job's steps that srun has started, and that have not ended on all nodes."""

    def launch_order(self) -> list[str]:
        """Return the node of each task that a plain srun starts. Call it inside a job."""

    # Changing nodes

    def drain_node(self, name: str, reason: str, comment: str) -> None:
        """Drain a node and set its comment. Its jobs run on, and it gets no new ones."""

    def set_node_down(self, name: str, reason: str) -> None:
        """Set a node DOWN. Slurm stops waiting for it, and requeues or ends its running jobs."""

    def resume_node(self, name: str, comment: str) -> None:
        """Resume a node. Refused if it is in service. Slurm 24.11 may leave its reason set."""

    def set_node_comment(self, name: str, comment: str) -> None:
        """Replace a node's whole comment."""

    def set_weight(self, nodes: Collection[str], weight: int) -> None:
        """Set the nodes' scheduling weight. Slurm may forget it when it reads its files again."""

    # Changing jobs

    def requeue(self, job: Job) -> None:
        """Requeue a job. If `job` is on its nodes but has really ended since, do nothing."""

    def release(self, job: Job) -> None:
        """End Slurm's hold on a job, as 'scontrol release' does."""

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
        """Signal the batch script's own process, or else the steps' tasks. May raise JobEnded."""

    def end_steps(self, job: Job, steps: Collection[int]) -> None:
        """Kill those of the steps that still run. A batch script's processes then get SIGURG."""

    def shrink(self, job: Job, without: Collection[str]) -> None:
        """Take nodes out of a running job. Refused for the node of its script."""

    def cancel(self, job: Job) -> None:
        """Cancel a job, as its owner would."""

    def submit_test(
        self, nodes: Collection[str], words: Sequence[str], options: Sequence[str]
    ) -> None:
        """Submit a job that takes these nodes whole and runs `words`. `options` are sbatch's."""

    # Changing our reservations

    def create_fence(self, fence: Fence) -> None:
        """Create a job's fence. Refused if it has one, or if it may not overlap a reservation."""

    def update_fence(self, fence: Fence) -> None:
        """Set a fence's nodes, end and comment. Refused if there is none, or for an overlap."""

    def delete_fence(self, fence: Fence) -> None:
        """Delete a fence. Refused while a job that has not ended is in it."""

    def create_guard(self, guard: Guard) -> None:
        """Keep jobs from starting on the guard's nodes, reserved or not. Refused if it exists."""

    def update_guard(self, guard: Guard) -> None:
        """Set the guard's nodes, end and jobs. Refused if there is none."""

    def delete_guard(self) -> None:
        """Delete the guard. Refused if there is none."""

    def create_spares(self, nodes: Collection[str], name: str = SPARES) -> None:
        """Reserve these nodes: as SPARES for the jobs that we let in, or as LAST_SPARES."""

    def update_spares(self, nodes: Collection[str], name: str = SPARES) -> None:
        """Replace the nodes, and renew the reservation."""

    def delete_spares(self, name: str = SPARES) -> None:
        """Delete a reservation of spares. Refused while a job that has not ended is in it."""

    def create_closure(self, closure: Closure) -> None:
        """Close a rack: for a year no job starts there, not even from another reservation."""

    def update_closure(self, closure: Closure) -> None:
        """Set a closure's nodes and comment, and renew its year. Refused if there is none."""

    def delete_closure(self, closure: Closure) -> None:
        """Open a closed rack. Refused if it is not closed."""

    def pause(self, why: str) -> None:
        """Record a pause, where every node sees it and only administrators can change it."""

    def unpause(self) -> None:
        """End the pause. Refused if there is none."""

    # The controller

    def reconfigure(self) -> None:
        """Have the controller read its files again."""


def controller_start(slurm: Backend) -> int:
    """Return when the controller started, in seconds since the epoch, or 0 if it does not say."""
    started = slurm.setting("BOOT_TIME")
    return int(started) if started.isdigit() else 0
