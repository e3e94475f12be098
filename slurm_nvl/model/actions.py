"""What planners can ask for. Each action is safe to repeat, and reads as a line of the log."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_nvl.model.fence import Fence
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.snapshot import Job, Node


@dataclass(frozen=True)
class Drain:
    node: Node
    reason: str

    def __str__(self) -> str:
        return f"drain {self.node.name} ({self.reason})"


@dataclass(frozen=True)
class SetDown:
    node: Node

    def __str__(self) -> str:
        return f"set {self.node.name} down, as it has failed and does not let go of its job"


@dataclass(frozen=True)
class ClearReport:
    node: Node

    def __str__(self) -> str:
        return f"clear the fault report of {self.node.name}, which is already out of service"


@dataclass(frozen=True)
class Resume:
    node: Node

    def __str__(self) -> str:
        return f"return {self.node.name} to service, as its checks are clean"


@dataclass(frozen=True)
class Repair:
    node: Node
    command: str

    def __str__(self) -> str:
        return f"run the repair command for {self.node.name}"


@dataclass(frozen=True)
class Trip:
    why: str

    def __str__(self) -> str:
        return f"trip the breaker: {self.why}"


@dataclass(frozen=True)
class SetFence:
    fence: Fence
    new: bool

    def __str__(self) -> str:
        return f"fence {fold(self.fence.nodes)} for job {self.fence.job}"


@dataclass(frozen=True)
class DropFence:
    fence: Fence
    job: Job | None
    why: str

    def __str__(self) -> str:
        return f"remove the fence of job {self.fence.job}: {self.why}"


@dataclass(frozen=True)
class SetSpares:
    nodes: frozenset[str]
    new: bool

    def __str__(self) -> str:
        return f"hold {fold(self.nodes) or 'no nodes'} as spares"


@dataclass(frozen=True)
class Requeue:
    job: Job
    why: str

    def __str__(self) -> str:
        return f"requeue job {self.job.handle}: {self.why}"


@dataclass(frozen=True)
class Release:
    job: Job

    def __str__(self) -> str:
        return f"release job {self.job.handle}, which Slurm held when its launch failed"


@dataclass(frozen=True)
class Assign:
    """Set a job's reservation and marks, in one update."""

    job: Job
    reservation: str
    marks: Marks
    start_at: int = 0  # 0 leaves it as it is
    priority: int = 0  # likewise

    def __str__(self) -> str:
        if self.marks.warned != self.job.marks.warned:
            return f"mark job {self.job.handle}: {self.marks.note}"
        verb = "start" if self.start_at else "put"
        return f"{verb} job {self.job.handle} in {self.reservation or 'no reservation'}"


@dataclass(frozen=True)
class Tell:
    job: Job
    message: str

    def __str__(self) -> str:
        return f"tell the owner of job {self.job.handle}: {self.message}"


@dataclass(frozen=True)
class Warn:
    job: Job
    signal: str
    to: str  # one of settings.SIGNAL_TARGETS

    def __str__(self) -> str:
        return f"send SIG{self.signal} to job {self.job.handle}, so that it checkpoints"


Action = (
    Drain
    | SetDown
    | ClearReport
    | Resume
    | Repair
    | Trip
    | SetFence
    | DropFence
    | SetSpares
    | Requeue
    | Release
    | Assign
    | Tell
    | Warn
)


@dataclass
class Plan:
    """Sequences of actions, and what is left undone and why.

    An action that fails ends its own sequence only.
    """

    sequences: list[tuple[Action, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # For the site's alerts, by a key that stays the same for as long as the matter does.
    alerts: dict[str, str] = field(default_factory=dict)
    news: dict[str, str] = field(default_factory=dict)  # likewise, but already in the log
    waits: bool = False  # for a moment, to see what else comes
    stopped: bool = False

    def stop(self, *instead: Action) -> None:
        self.sequences, self.waits, self.stopped = [], False, True
        self.add(*instead)

    def add(self, *actions: Action) -> None:
        if actions:
            self.sequences.append(actions)

    @property
    def actions(self) -> list[Action]:
        return [action for sequence in self.sequences for action in sequence]
