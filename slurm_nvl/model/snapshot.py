"""The cluster at one moment: all that a planner knows."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from slurm_nvl.model.closure import Closure
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.guard import Guard
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Died, JobRequest
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.silence import Silence
from slurm_nvl.model.swaps import JobStep, Swaps

SPARES = "nvl-spares"  # the reservation that admits only the jobs that we put in it
# The one whose start is always SHORT seconds away, so that any job which ends by then may use it.
LAST_SPARES, SHORT = "nvl-last-spares", 15 * 60
HEAVY = 10_000_000  # what policy/spares/steering.py adds to a weight. Slurm reads only 24 bits
SPARES_LEASE = 365 * 86_400  # seconds: even Slurm's "infinite" is a year
# A reservation needs an access list. For the spares, "everyone but root" is valid at every site.
BARRED_USER = "root"
PAUSE = "nvl-paused"
# Three tags that are stored in Slurm, so their wording must never change:
TRIPPED = "the breaker has tripped"  # starts the comment of a pause that the breaker made
REASON_PREFIX = "nvl: "  # starts the reason of a node that we drained
# Likewise, while its jobs may finish. Earlier releases take this for maintenance, and restart none.
RETIRING_PREFIX = "nvl-retiring: "
UNREADABLE = "?"  # in place of a list of nodes that a job names

QUEUED = ("PENDING", "REQUEUED", "EXPEDITING", "REQUEUE_HOLD")

# Slurm's own words for states and reasons. The planners ask the properties below instead.
_OUT_OF_SERVICE = {"down", "drain", "fail", "future", "error", "invalid_reg"}
_UNRELIABLE = {"not_responding", "reboot_requested", "reboot_issued"}
_UNHEALTHY = _OUT_OF_SERVICE | _UNRELIABLE
_WAITING_FOR_NODES = (
    *("None", "Priority", "Resources", "Reserv", "ReqNodeNotAvail", "Nodes req"),
    # How 26.05 says "Resources" when the block plugin is what finds no room.
    *("No suitable topology", "Insufficient resources in topology", "Weight-based selection"),
    *("No available nodes in topology", "Required nodes lack"),
)
_LOST = "Not responding"
_LAUNCH_FAULTS = ("Prolog error", "batch job complete failure", "SlurmdSpoolDir is full")
_SECOND_RUN = "Duplicate jobid"
_LAUNCH_HOLD = "launch failed requeued held"
_REQUEUE_HOLD = "job requeued in held state"
_REQUEUE_LIMIT = ("launch failure limit exceeded", "JobHoldMaxRequeue")
_LIMITS = ("QOS", "Assoc", "Max", "JobArrayTaskLimit", "Licenses")
_PLAIN_CONSTRAINT = re.compile(r"[\w.&,-]*|[\w.|-]*")


def pause_comment(why: str) -> str:
    """Return as much of `why` as is safe in a reservation's comment."""
    return re.sub(r"[^\w .,:;()/-]", " ", why)[:200]


@dataclass(frozen=True)
class Node:
    name: str
    states: frozenset[str] = frozenset({"idle"})  # Slurm's base state and flags, in lower case
    partitions: frozenset[str] = frozenset()
    reason: str = ""
    comment: str = ""
    since: int = 0  # when it got its reason
    features: frozenset[str] = frozenset()
    weight: int = 1

    @property
    def own_weight(self) -> int:
        """Its weight as the site has set it."""
        return self.weight - HEAVY if 0 <= self.weight - HEAVY < HEAVY // 10 else self.weight

    @property
    def drained_by_us(self) -> bool:
        return "drain" in self.states and self.reason.startswith((REASON_PREFIX, RETIRING_PREFIX))

    @property
    def retiring(self) -> bool:
        """Whether we have drained it, and leave its jobs to finish."""
        return "drain" in self.states and self.reason.startswith(RETIRING_PREFIX)

    @property
    def failed(self) -> bool:
        if "drain" in self.states and self.reason.startswith(REASON_PREFIX):
            return True
        # Slurm also sets a node down for the length of a reboot that someone has asked for.
        return "down" in self.states and "reboot_issued" not in self.states

    @property
    def busy(self) -> bool:
        """Whether it has a job, even if Slurm does not show us which."""
        return not self.states.isdisjoint(("allocated", "mixed"))

    @property
    def reserved(self) -> bool:
        """Whether it is in an active reservation, even if Slurm does not show us which."""
        return not self.states.isdisjoint(("reserved", "maintenance"))

    @property
    def asleep(self) -> bool:
        """Whether power saving has switched it off, so that a job would wait for it to boot."""
        return not self.states.isdisjoint(("powered_down", "powering_down"))

    @property
    def lost(self) -> bool:
        """Whether Slurm set it down for not answering. It may be answering again by now."""
        return self.reason == _LOST

    @property
    def failed_to_launch(self) -> bool:
        """Whether Slurm drained it because it could not start a job."""
        # Slurm 24.11 leaves the reason on a busy node that is resumed.
        return not self.in_service and self.reason.startswith(_LAUNCH_FAULTS)

    @property
    def refused_a_second_run(self) -> bool:
        """Whether Slurm drained it for saying that it already had the job it was to start."""
        return "drain" in self.states and "down" not in self.states and self.reason == _SECOND_RUN

    @property
    def silent(self) -> bool:
        return "not_responding" in self.states

    @property
    def unheard(self) -> bool:
        """Whether a controller that has just started has yet to hear from it: not a fault."""
        return "unknown" in self.states

    @property
    def reliable(self) -> bool:
        return self.states.isdisjoint(_UNRELIABLE) and not self.unheard

    @property
    def in_service(self) -> bool:
        return self.states.isdisjoint(_OUT_OF_SERVICE)

    @property
    def healthy(self) -> bool:
        """Whether it is in service, and Slurm knows of nothing to keep it from starting a job."""
        return self.states.isdisjoint(_UNHEALTHY)

    @property
    def completing(self) -> bool:
        return "completing" in self.states

    @property
    def has_lost_its_jobs(self) -> bool:
        """Whether Slurm has ended all of its jobs, even if the node does not know that."""
        return "down" in self.states or (self.completing and not self.busy)

    @property
    def passed_over(self) -> bool:
        """Whether Slurm gives it no job just now, and would start a job fenced on it elsewhere."""
        return self.completing or self.unheard


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    user: str
    partitions: tuple[str, ...]
    nodes: frozenset[str] = frozenset()  # while COMPLETING, only those that still are
    size: int = 0
    priority: int = 1
    reason: str = "None"
    qos: str = ""
    reservation: str = ""
    batch: bool = True
    requeue: bool = True
    submitted: int = 0  # a requeue sets it anew
    time_limit: float = math.inf  # seconds
    required: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    array_task: str = ""  # such as 7_2
    het_leader: str = ""
    marks: Marks = field(default_factory=Marks)
    troubled: bool = False  # it has an exit code, or has been requeued
    started: int = 0  # while it waits: Slurm's estimate, if it has one
    constraint: str = ""
    name: str = ""
    account: str = ""
    licenses: str = ""
    dependency: str = ""  # the part that has not been met yet
    eligible: int = 0  # when it could first start, or will
    finished: int = 0  # of a job that has ended: when
    deadline: int = 0
    least_time: float = 0  # --time-min, in seconds
    batch_host: str = ""
    preempted: bool = False
    died: Died | None = None  # by its own word, in its present run
    own_comment: str | None = None  # its Comment without a tag, if it has one from any run
    steps: tuple[JobStep, ...] = ()  # read only where `needs_steps` says so
    later_tasks: tuple[str, ...] = ()  # the handles of its array's tasks that wait under its id
    request: JobRequest | None = None  # about its present run
    may_resize: bool = True  # it can lose a node and run on, with no harm to Slurm or its array

    @property
    def array(self) -> str:
        return self.array_task.partition("_")[0]

    @property
    def exited(self) -> bool:
        """Whether it says that its script has ended, or work that would run again after a swap."""
        return self.died in (Died.SCRIPT, Died.STEP)

    @property
    def failing(self) -> bool:
        """Whether it has exited, or says that its work has only just failed."""
        return self.died is not None

    @property
    def lost_its_script(self) -> bool:
        """Whether its script's node is down. Slurm leaves a --no-kill job RUNNING then."""
        running = self.state == "RUNNING" and self.batch
        return running and bool(self.batch_host) and self.batch_host not in self.nodes

    @property
    def ran_on(self) -> frozenset[str]:
        """A running job's nodes, with a batch host that Slurm has taken away or a swap's nodes."""
        nodes = self.nodes | self.swaps.origin if self.marks.standby else self.nodes
        return nodes | {self.batch_host} if self.lost_its_script else nodes

    @property
    def has_standbys(self) -> bool:
        """Whether it is running, and started with standbys."""
        return self.state == "RUNNING" and 0 < self.marks.standby < self.marks.segment

    @property
    def reruns_its_script(self) -> bool:
        """Whether its script runs again after a swap. --no-requeue says that it must not."""
        return self.marks.runner and self.requeueable

    @property
    def swaps(self) -> Swaps:
        """The swaps of its present run."""
        return self.marks.swaps if self.marks.swaps.began == self.started else Swaps()

    @property
    def shunned(self) -> frozenset[str]:
        """The lemons that are to be its standbys. A list that came too near its start is void."""
        return self.marks.shun if self.marks.shun_at < self.started - 1 else frozenset()

    @property
    def lost_nodes(self) -> frozenset[str]:
        """The nodes that Slurm has taken from its present run, less those of finished swaps."""
        if self.has_standbys or self.lost_its_script:
            return self.ran_on.difference(self.nodes, self.swaps.left)
        return frozenset()

    def needs_steps(self, nodes: Mapping[str, Node]) -> bool:
        """Whether a swap may be due. Only then are its steps worth the call that reads them."""
        if not self.has_standbys:
            return False
        own = filter(None, map(nodes.get, self.nodes.difference(self.swaps.left)))
        troubled = any(not node.healthy or "[nvl " in node.comment for node in own)
        under_way = self.swaps.leaving or self.lost_nodes or self.request
        return troubled or bool(under_way) or not self.swaps.began

    @property
    def handle(self) -> str:
        """Its name in commands. The plain id of an array's last task means the whole array."""
        return self.array_task or self.id

    @property
    def on_nodes(self) -> bool:
        return self.state in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING")

    @property
    def queued(self) -> bool:
        return self.state in QUEUED

    @property
    def ended(self) -> bool:
        """Whether it has ended or is ending. Slurm then takes no reservation or start time."""
        return not (self.on_nodes or self.queued)

    @property
    def held_on_purpose(self) -> bool:
        """Whether a person put it on hold, and not Slurm after a failed launch or run."""
        reason = self.reason.replace("_", " ")
        by_slurm = reason == _LAUNCH_HOLD or (self.marks.expedite and reason == _REQUEUE_HOLD)
        return self.priority == 0 and not by_slurm

    @property
    def at_requeue_limit(self) -> bool:
        """Whether Slurm holds it because more launches have failed than MaxBatchRequeue allows."""
        return self.priority == 0 and self.reason.replace("_", " ").startswith(_REQUEUE_LIMIT)

    @property
    def held_for_its_launch(self) -> bool:
        """Whether Slurm has requeued it and holds it, because a node could not start it."""
        failed_once = self.priority == 0 and self.reason.replace("_", " ") == _LAUNCH_HOLD
        return self.queued and (failed_once or self.at_requeue_limit)

    @property
    def in_prolog(self) -> bool:
        """Whether its script has yet to begin, though Slurm calls it RUNNING."""
        return self.reason == "Prolog"

    @property
    def waits_on_limit(self) -> bool:
        return self.state == "PENDING" and self.priority > 0 and self.reason.startswith(_LIMITS)

    def competes_with(self, other: Job) -> bool:
        """Whether this waiting job may be able to start once `other` frees its share of a limit.

        Slurm names the kind of limit and not whose it is, so this errs towards yes.
        """
        if self.state != "PENDING" or not self.priority or self.id == other.id:
            return False
        reason, same_user = self.reason, self.user == other.user
        if reason == "JobArrayTaskLimit":
            return self.array == other.array
        if reason == "Licenses":
            return bool(other.licenses)
        if reason == "None":  # the scheduler has not looked at it yet
            return same_user and bool(self.account or self.array)
        if not self.waits_on_limit or re.search("PerJob|PerNode|Min(?!ut)|Invalid|NotAll", reason):
            return False
        if "PerUser" in reason or reason.startswith("AssocMax"):
            return same_user
        if "PerAccount" in reason:
            return self.account == other.account
        if reason.startswith("QOS"):  # a partition can have a QOS too
            return self.qos == other.qos or not set(self.partitions).isdisjoint(other.partitions)
        return True  # any two accounts may have a parent in common

    @property
    def waits_for_nodes(self) -> bool:
        """Whether it waits for room, and not for a hold, dependency, start time or limit."""
        wanting = self.reason.startswith(_WAITING_FOR_NODES)
        return self.state == "PENDING" and self.priority > 0 and wanting

    @property
    def rank(self) -> tuple[int, int]:
        """A sort key that puts the highest priority first, and then the lowest id."""
        return -self.priority, int(self.id)

    @property
    def due(self) -> float:
        """When the time limit of a running job ends."""
        return self.started + self.time_limit

    @property
    def requeueable(self) -> bool:
        """Whether it can be requeued alone, which a heterogeneous job's component cannot."""
        return self.batch and self.requeue and not self.het_leader

    def named_by(self, partitions: Collection[str], qos: Collection[str]) -> bool:
        """Whether its QOS is in `qos`, or every partition it may run in is in `partitions`."""
        return self.qos in qos or (bool(partitions) and set(self.partitions) <= set(partitions))

    @property
    def plainly_constrained(self) -> bool:
        """Whether `suits` is exact. It is not for counts, brackets or mixed operators."""
        plain = not self.constraint or _PLAIN_CONSTRAINT.fullmatch(self.constraint)
        return bool(plain) and UNREADABLE not in self.excluded

    def suits(self, node: Node) -> bool:
        """Whether it may run on the node, by its partitions, --exclude and plain --constraint."""
        if node.partitions.isdisjoint(self.partitions) or node.name in self.excluded:
            return False
        if not (self.constraint and self.plainly_constrained):
            return True
        found = (feature in node.features for feature in re.split("[&,|]", self.constraint))
        return any(found) if "|" in self.constraint else all(found)


@dataclass(frozen=True)
class Reservation:
    name: str
    nodes: frozenset[str]
    start: int
    end: int
    maintenance: bool = False
    whole_nodes: bool = True  # and not some of their cores


@dataclass(frozen=True)
class Reservations:
    """Slurm's reservations, sorted into our several kinds and the site's."""

    spares: Reservation | None = None
    fences: Mapping[str, Fence] = field(default_factory=dict)  # by job id
    foreign: Mapping[str, Reservation] = field(default_factory=dict)
    pause: str | None = None  # why all action is stopped, if it is
    moves: Mapping[str, Fence] = field(default_factory=dict)  # a defragmentation's fences
    # By rack. Each is among `foreign` too, as no job may use its nodes.
    closed: Mapping[str, Closure] = field(default_factory=dict)
    guard: Guard | None = None
    last_spares: frozenset[str] = frozenset()

    @property
    def tripped(self) -> bool:
        return (self.pause or "").startswith(TRIPPED)

    @property
    def closed_spares(self) -> frozenset[str]:
        return self.spares.nodes if self.spares else frozenset()

    @cached_property
    def spare_nodes(self) -> frozenset[str]:
        return self.closed_spares | self.last_spares

    @property
    def guarded_nodes(self) -> frozenset[str]:
        return self.guard.nodes if self.guard else frozenset()

    def home_of(self, job: Job) -> str:
        """The site's reservations that the job belongs to and that still exist, as Slurm's list."""
        names = (job.marks.home or job.reservation).split(",")
        return ",".join(name for name in names if name in self.foreign)

    def site_nodes(self, start: float, end: float, but: str = "") -> set[str]:
        """Return the whole nodes that the site has reserved at some time in this span."""
        left_out = but.split(",")  # names of reservations
        return {
            node
            for other in self.foreign.values()
            if other.whole_nodes and other.name not in left_out
            if other.start <= end and other.end > start
            for node in other.nodes
        }

    @property
    def partly_reserved(self) -> set[str]:
        """Nodes of which the site has reserved some cores."""
        return {n for other in self.foreign.values() if not other.whole_nodes for n in other.nodes}


@dataclass(frozen=True)
class Snapshot:
    now: float
    racks: tuple[Rack, ...]
    nodes: Mapping[str, Node]
    jobs: Mapping[str, Job]
    reservations: Reservations = field(default_factory=Reservations)
    hidden: tuple[str, ...] = ()  # what Slurm may have left out for this user, in words
    silences: Mapping[str, Silence] = field(default_factory=dict)  # by the daemon's roll call
    risks: Mapping[str, float] = field(default_factory=dict)  # by node: see policy/lemons.py
    untested: frozenset[str] = frozenset()  # see policy/drains/proofs.py
    packs_single_nodes: bool = True  # Slurm gives a one-node job the fullest rack that has room

    @cached_property
    def rack_of(self) -> dict[str, Rack]:
        return {node: rack for rack in self.racks for node in rack.nodes}

    def partitions_of(self, nodes: Iterable[str]) -> set[str]:
        return {name for node in nodes for name in self.nodes[node].partitions}

    @cached_property
    def occupants(self) -> dict[str, list[Job]]:
        """The jobs on each node that has any."""
        found: dict[str, list[Job]] = {}
        for job in self.jobs.values():
            for node in job.nodes if job.on_nodes else ():
                found.setdefault(node, []).append(job)
        return found
