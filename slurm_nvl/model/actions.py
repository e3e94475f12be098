"""What planners can ask for. Each action is safe to repeat, and reads as a line of the log."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from slurm_nvl.model.closure import Closure
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.guard import Guard
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.incident import Incident
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import report_in
from slurm_nvl.model.snapshot import HEAVY, SPARES, Job, Node


@dataclass(frozen=True, kw_only=True)
class _Explained:
    """Why an action is asked for. Two actions that do the same are equal, whatever the reason."""

    code: ReasonCode = field(default=ReasonCode.UNSTATED, compare=False)
    incident: Incident | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Drain(_Explained):
    node: Node
    reason: str

    def __str__(self) -> str:
        said = f"drain {self.node.name} ({self.reason})"
        if self.code is ReasonCode.NODE_RETIRING:
            return f"{said}, and let its jobs finish"
        if self.code is ReasonCode.NODE_RETIRED:
            return f"{said}, as no job works there any more"
        return said


@dataclass(frozen=True)
class SetDown(_Explained):
    node: Node

    def __str__(self) -> str:
        return f"set {self.node.name} down, as it has failed and does not let go of its job"


@dataclass(frozen=True)
class ClearReport(_Explained):
    node: Node

    def __str__(self) -> str:
        said = f"clear the fault report of {self.node.name}, which is already out of service"
        return said if self.node.drained_by_us else f"{said}: {report_in(self.node.comment)}"


@dataclass(frozen=True)
class Accuse(_Explained):
    node: Node
    text: str

    def __str__(self) -> str:
        return f"mark {self.node.name} suspect ({self.text}), and leave it in service"


@dataclass(frozen=True)
class Resume(_Explained):
    node: Node

    def __str__(self) -> str:
        if self.code is ReasonCode.LAUNCH_FAILED:
            return f"return {self.node.name} to service, as it only took a new run for the old one"
        return f"return {self.node.name} to service, as its checks are clean"


@dataclass(frozen=True)
class Repair(_Explained):
    node: Node
    command: str

    def __str__(self) -> str:
        return f"run the repair command for {self.node.name}"


@dataclass(frozen=True)
class StartTest(_Explained):
    node: Node
    nodes: frozenset[str]  # with any rack-mate
    command: str
    options: tuple[str, ...]  # sbatch's

    def __str__(self) -> str:
        mates = self.nodes - {self.node.name}
        return f"test {self.node.name}" + (f", with {fold(mates)}" if mates else "")


@dataclass(frozen=True)
class DropTest(_Explained):
    job: Job
    why: str

    def __str__(self) -> str:
        return f"cancel job {self.job.handle}, which tests a node: {self.why}"


@dataclass(frozen=True)
class Trip(_Explained):
    why: str

    def __str__(self) -> str:
        return f"trip the breaker: {self.why}"


@dataclass(frozen=True)
class CloseRack(_Explained):
    closure: Closure

    def __str__(self) -> str:
        return f"close rack {self.closure.rack}: {self.closure.why}"


@dataclass(frozen=True)
class OpenRack(_Explained):
    closure: Closure

    def __str__(self) -> str:
        return f"open rack {self.closure.rack}, as none of its nodes reports a fault"


@dataclass(frozen=True)
class SetFence(_Explained):
    fence: Fence
    new: bool

    def __str__(self) -> str:
        return f"fence {fold(self.fence.nodes)} for job {self.fence.job}"


@dataclass(frozen=True)
class DropFence(_Explained):
    fence: Fence
    job: Job | None
    why: str

    def __str__(self) -> str:
        return f"remove the fence of job {self.fence.job}: {self.why}"


@dataclass(frozen=True)
class SetGuard(_Explained):
    guard: Guard
    new: bool

    def __str__(self) -> str:
        jobs = ", ".join(sorted(self.guard.jobs))
        return f"start no job on {fold(self.guard.nodes)}, so that job {jobs} keeps its quota"


@dataclass(frozen=True)
class DropGuard(_Explained):
    guard: Guard

    def __str__(self) -> str:
        return f"let jobs start again, which waited for job {', '.join(sorted(self.guard.jobs))}"


@dataclass(frozen=True)
class SetSpares(_Explained):
    nodes: frozenset[str]
    new: bool
    reservation: str = SPARES

    def __str__(self) -> str:
        said = f"hold {fold(self.nodes) or 'no nodes'} as spares"
        return said if self.reservation == SPARES else f"{said} that short jobs may use"


@dataclass(frozen=True)
class SetWeight(_Explained):
    nodes: frozenset[str]
    weight: int

    def __str__(self) -> str:
        when = "last" if self.weight >= HEAVY else "as usual"
        return f"have small jobs take {fold(self.nodes)} {when}, with a weight of {self.weight}"


@dataclass(frozen=True)
class Requeue(_Explained):
    job: Job
    why: str

    def __str__(self) -> str:
        return f"requeue job {self.job.handle}: {self.why}"


@dataclass(frozen=True)
class Release(_Explained):
    job: Job

    def __str__(self) -> str:
        return f"release job {self.job.handle}, which Slurm held when its launch failed"


@dataclass(frozen=True)
class Assign(_Explained):
    """Set a job's reservation and marks, in one update."""

    job: Job
    reservation: str
    marks: Marks
    start_at: int = 0  # 0 leaves it as it is
    priority: int = 0  # likewise
    minutes: int = 0  # its time limit; likewise

    def __str__(self) -> str:
        if self.marks.warned != self.job.marks.warned or self.marks.leave > self.job.marks.leave:
            return f"mark job {self.job.handle}: {self.marks.note}"
        if self.marks.shun != self.job.marks.shun:
            return (
                f"mark job {self.job.handle}: its standbys are to be any of {fold(self.marks.shun)}"
            )
        verb = "start" if self.start_at else "put"
        said = f"{verb} job {self.job.handle} in {self.reservation or 'no reservation'}"
        return f"{said}, with a time limit of {self.minutes} min" if self.minutes else said


@dataclass(frozen=True)
class Postpone(_Explained):
    job: Job
    until: int

    def __str__(self) -> str:
        return f"keep job {self.job.handle} from starting before its fence is ready"


@dataclass(frozen=True)
class SetLeastTime(_Explained):
    job: Job
    minutes: int

    def __str__(self) -> str:
        return f"let job {self.job.handle} make do with {self.minutes} min, to meet its deadline"


@dataclass(frozen=True)
class RestorePriority(_Explained):
    job: Job
    priority: int
    drift: float = 0.01  # the share by which age and fair share may have moved it since

    def __str__(self) -> str:
        return f"give job {self.job.handle} its own priority back"


@dataclass(frozen=True)
class RestoreComment(_Explained):
    job: Job

    def __str__(self) -> str:
        return f"give job {self.job.handle} its own comment back"


@dataclass(frozen=True)
class Tell(_Explained):
    job: Job
    message: str

    def __str__(self) -> str:
        return f"tell the owner of job {self.job.handle}: {self.message}"


@dataclass(frozen=True)
class Warn(_Explained):
    job: Job
    signal: str
    to: str  # one of settings.SIGNAL_TARGETS

    def __str__(self) -> str:
        name = f"signal {self.signal}" if self.signal.isdigit() else f"SIG{self.signal}"
        return f"send {name} to job {self.job.handle}, so that it checkpoints"


@dataclass(frozen=True)
class Mark(_Explained):
    """Set a running job's marks, and nothing else."""

    job: Job
    marks: Marks
    what: str

    def __str__(self) -> str:
        return f"mark job {self.job.handle}: {self.what}"


@dataclass(frozen=True)
class EndSteps(_Explained):
    """Kill these steps, and wake the job's supervisor."""

    job: Job
    steps: tuple[int, ...]

    def __str__(self) -> str:
        if not self.steps:
            return f"wake the supervisor of job {self.job.handle}"
        numbers = ", ".join(map(str, self.steps))
        return f"end step {numbers} of job {self.job.handle}, for its supervisor to start again"


@dataclass(frozen=True)
class GiveBack(_Explained):
    job: Job
    nodes: frozenset[str]

    def __str__(self) -> str:
        return f"take {fold(self.nodes)} out of job {self.job.handle}, which runs on"


@dataclass(frozen=True)
class Cancel(_Explained):
    job: Job

    def __str__(self) -> str:
        return f"cancel job {self.job.handle}, whose script has died with {self.job.batch_host}"


Action = (
    Drain
    | SetDown
    | ClearReport
    | Resume
    | Repair
    | Trip
    | CloseRack
    | OpenRack
    | SetFence
    | DropFence
    | SetSpares
    | SetWeight
    | Requeue
    | Release
    | Assign
    | Tell
    | Warn
    | SetGuard
    | DropGuard
    | Postpone
    | SetLeastTime
    | RestorePriority
    | RestoreComment
    | Mark
    | EndSteps
    | GiveBack
    | Cancel
    | Accuse
    | StartTest
    | DropTest
)


def unknown_action(action: NoReturn) -> NoReturn:
    """Raise, in the last case of a match, so that mypy names any action that has no case."""
    raise TypeError(f"{action!r} is not an action that slurm-nvl knows")


class Subject(NamedTuple):
    """What an action is about. The journal and the log can be searched by it."""

    job: str = ""  # its handle
    nodes: frozenset[str] = frozenset()  # those acted on, and those that its incident blames
    serves: str = ""  # the job for whose sake it is done, if that is another one


def subject_of(action: Action) -> Subject:
    match action:
        case Drain() | SetDown() | ClearReport() | Resume() | Repair() | Accuse():
            return Subject(nodes=frozenset({action.node.name}))
        case SetSpares() | StartTest():
            return Subject(nodes=action.nodes)
        case CloseRack() | OpenRack():
            return Subject(nodes=action.closure.nodes)
        case Trip() | SetWeight():  # the latter would fill every node's history
            return Subject()
        case SetFence():
            return _about_job(action.fence.job, action.fence.nodes, action.incident)
        case DropFence():
            job_id = action.job.handle if action.job else action.fence.job
            return _about_job(job_id, frozenset(), action.incident)
        case SetGuard() | DropGuard():
            return _about_job(min(action.guard.jobs, default=""), frozenset(), action.incident)
        case (
            Requeue()
            | Release()
            | Assign()
            | Tell()
            | Warn()
            | Postpone()
            | SetLeastTime()
            | RestorePriority()
            | RestoreComment()
            | Mark()
            | EndSteps()
            | GiveBack()
            | Cancel()
            | DropTest()
        ):
            return _about_job(action.job.handle, frozenset(), action.incident)
        case _:
            unknown_action(action)


def _about_job(name: str, nodes: frozenset[str], incident: Incident | None) -> Subject:
    """Return the subject of an action on job `name`: a handle, or an id if no more is known."""
    if incident is None:
        return Subject(name, nodes)
    handle = incident.handle if name == incident.job_id else name
    serves = incident.serves if incident.is_move else incident.handle
    return Subject(handle, nodes | incident.failed, "" if serves in (name, handle) else serves)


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
    waits: bool = False  # for a fault to settle or a run to get under way, so a cron run stays
    stopped: bool = False  # by a pause, by the breaker, or because the daemon only observes
    incidents: list[Incident] = field(default_factory=list)
    # When a planner next has something to do, even if nothing in Slurm changes until then.
    next_run: float = math.inf

    def run_again_at(self, time: float, now: float) -> None:
        """Ask for a pass at `time`, unless that has come already: this plan has dealt with it."""
        if now < time < self.next_run:
            self.next_run = time

    def stop(self, *instead: Action) -> None:
        self.sequences, self.waits, self.stopped = [], False, True
        self.add(*instead)

    def add(self, *actions: Action) -> None:
        if actions:
            self.sequences.append(actions)

    def changes(self, job: Job) -> bool:
        """Whether a step is about the job. A second would undo it, as each writes all marks."""
        return any(subject_of(action).job == job.handle for action in self.actions)

    @property
    def actions(self) -> list[Action]:
        return [action for sequence in self.sequences for action in sequence]
