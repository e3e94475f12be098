"""What is seen on a stalled job's nodes."""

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


@dataclass
class Evidence:
    tasks: dict[str, list[Task]] = field(default_factory=dict)  # by each node that answered
    names: dict[str, list[str]] = field(default_factory=dict)  # its host name and addresses
    unanswered: list[str] = field(default_factory=list)  # nodes on which job/look.py did not finish
    suspects: dict[str, str] = field(default_factory=dict)  # by node: what its probes report
    ras: str = ""  # NCCL's own report
    errors: str = ""  # the standard error of the step that ran job/look.py

    @property
    def youngest_step(self) -> float | None:
        """The age in seconds of the youngest step, or None if no task was seen."""
        ages: dict[str, float] = {}
        for task in (task for tasks in self.tasks.values() for task in tasks):
            ages[task.step] = max(task.age, ages.get(task.step, 0))
        return min(ages.values(), default=None)
