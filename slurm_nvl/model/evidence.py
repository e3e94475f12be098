"""What is seen on the nodes of a job that has gone quiet."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Task(NamedTuple):
    """One process of a job's step."""

    pid: int
    name: str
    step: str
    rank: str  # the launcher's RANK, else Slurm's after an "s"
    age: float  # seconds
    cpu_time: float
    spins: bool = False  # it was running at every look
    stopped: bool = False
    stuck_in: str = ""  # the kernel function, if a thread could not be interrupted at any look
    waits_in: str = ""  # the kernel function in which its main thread was most often asleep


class Activity(NamedTuple):
    """What a node has done over some seconds. The first three are rates."""

    network: int = 0  # bytes, of the whole node
    storage: int = 0  # bytes that the job's processes have read and written
    page_faults: int = 0  # of those that are busy
    busy_processes: int = 0
    busy_gpus: int = 0
    gpu_memory: int = 0  # the percent of the time for which the busiest GPU has used it
    collectives: bool = False  # NCCL's counts of operations have changed


class OutputFile(NamedTuple):
    path: str  # as its writer sees it
    inode: int


@dataclass
class Evidence:
    tasks: dict[str, list[Task]] = field(default_factory=dict)  # by each node that answered
    names: dict[str, list[str]] = field(default_factory=dict)  # its host name and addresses
    unanswered: list[str] = field(default_factory=list)  # nodes on which job/look.py did not finish
    suspects: dict[str, str] = field(default_factory=dict)  # by node: what its probes report
    ras: str = ""  # NCCL's own report
    errors: str = ""  # the standard error of the step that ran job/look.py
    activity: dict[str, Activity | None] = field(default_factory=dict)  # by each node of the job
    outputs: list[OutputFile] = field(default_factory=list)  # of the tasks

    @property
    def activities(self) -> list[Activity | None]:
        """That of each node, but for a single one on which no program starts any more."""
        stuck = self.unanswered if len(self.unanswered) == 1 < len(self.activity) else []
        return [activity for node, activity in self.activity.items() if node not in stuck]

    @property
    def youngest_step(self) -> float | None:
        """The age in seconds of the youngest step, or None if no task was seen."""
        ages: dict[str, float] = {}
        for task in (task for tasks in self.tasks.values() for task in tasks):
            ages[task.step] = max(task.age, ages.get(task.step, 0))
        return min(ages.values(), default=None)
