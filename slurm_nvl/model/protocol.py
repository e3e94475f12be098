"""Every message between the daemon, a node's agent and a job, with its sender and its effect.

docs/internals/protocol.md has them on one page. The rule for all: a message that anyone could forge
may only ask for a look or end a wait. What acts on it first asks Slurm or the hardware.

Three more records carry state, and have modules of their own as they are stored for long: the
daemon's marks on a job (marks.py), a fence (fence.py), and the reason of our drain (snapshot.py).

Hooks import this at a job's end, so it imports nothing slow. Earlier releases have stored or may
send each spelling here, so none may ever change.
"""

import re
from enum import Enum
from typing import NamedTuple

from slurm_nvl.model.causes import Cause, requested_cause

# From a job to the daemon: a first word of the job's Comment, before the owner's own text. Slurm
# lets only the owner and administrators write there, so the word counts for that job alone.


class Died(Enum):
    """What has died in a job that is still RUNNING."""

    SCRIPT = "nvl-exited"
    STEP = "nvl-stopped"  # and nvl-srun or the runner waits to start it again
    # Its work has only just failed, and the script may go on. This blames no node by itself.
    WORK = "nvl-failing"


class Death(NamedTuple):
    """The job's work is lost. From its hold, its nvl-srun or its watchdog.

    It can have the job requeued or swapped for a node that is silent or retiring, where a job that
    works would be left to run.
    """

    run: int  # the start of the run that it is about
    what: Died

    def __str__(self) -> str:
        return f"{self.what.value}={self.run}"


class Notice(Enum):
    """What a job can tell the daemon, with no restart. But for the last, its owner is told."""

    QUIET = "quiet"
    STORAGE = "storage"
    FUTILE = "futile"
    BLIND = "blind"
    # For the report: it has started again from its kept folder. The request's time is the save's.
    RESTORED = "restored"


class JobRequest(NamedTuple):
    """A request for a restart or a notice. From the job's watchdog, or its owner.

    It can have that job restarted or swapped, for the time that it has left, and can mark the node
    as suspect. It drains no node.
    """

    run: int  # the start of the run that it is about
    kind: Cause | Notice
    at: int
    node: str = ""  # the one to go on without

    @property
    def cause(self) -> Cause | None:
        """The cause of the restart that it asks for, or None if it asks only for a notice."""
        return self.kind if isinstance(self.kind, Cause) else None

    def __str__(self) -> str:
        return f"{_REQUEST_WORD}={self.run}:{self.kind.value}:{self.at}:{self.node}"


Tag = Death | JobRequest

_REQUEST_WORD = "nvl-restart"
_DEATHS = {each.value: each for each in Died}
_NOTICES = {each.value: each for each in Notice}


def read_comment(comment: str) -> tuple[Tag | None, str | None]:
    """Return the message in a job's Comment, and the owner's own text behind it.

    That text is None if the first word is not ours. The message is None if it cannot be read.
    """
    first, _, own_text = comment.partition(" ")
    word, equals, value = first.partition("=")
    if not (equals and (word in _DEATHS or word == _REQUEST_WORD)):
        return None, None
    if word in _DEATHS:
        is_a_time = re.fullmatch("[0-9]{1,12}", value)
        return Death(int(value), _DEATHS[word]) if is_a_time else None, own_text
    found = re.fullmatch(r"([0-9]{1,12}):([a-z-]+):([0-9]{1,12}):([\w.-]{0,255})", value)
    if found and (kind := _NOTICES.get(found[2]) or requested_cause(found[2])):
        return JobRequest(int(found[1]), kind, int(found[3]), found[4]), own_text
    return None, own_text


# Between a job and the agent on each of its nodes: files in the node's folder (files/checks.py).


class ProbeRequest(NamedTuple):
    """A request to probe this node. From a job that has failed or stalled, or from the Epilog.

    Any user can send one, and only its name is read. It causes a probe, at most every 3 s.
    """

    job: str
    run: int  # the start of the run, or any other time that makes the name new

    def __str__(self) -> str:
        return f"{self.job}.{self.run}"

    @classmethod
    def named(cls, name: str) -> "ProbeRequest | None":
        found = re.fullmatch(r"([0-9]{1,10})\.([0-9]{1,12})", name)
        return cls(found[1], int(found[2])) if found else None


class ProbeAnswer(NamedTuple):
    """The watcher's answer to a ProbeRequest. Only root can write one.

    It ends the wait of a hold or an Epilog. The Epilog checks and drains a node that has failed.
    """

    failed: bool
    at: float


# From a node's agent to the daemon: a phrase in the node's Comment, beside the site's own text.


class NodeReport(NamedTuple):
    """A node's verdict on itself. Slurm takes it only from root and administrators.

    It can have the node drained within the guardrails, its jobs restarted, or the node returned.
    reports.py has the kinds and the texts.
    """

    kind: str
    text: str

    def __str__(self) -> str:
        return f"[nvl {self.kind}: {self.text}]"


NODE_REPORT = r" ?\[nvl (failed|suspect|clean): ([^\]]*)]"


# Datagrams (files/datagrams.py), which anyone can forge. The daemon listens at daemon.wake_port,
# and each watcher at the port number that its slurmd has for TCP.


class Wake(NamedTuple):
    """Something has changed in Slurm. From any watcher, hook or command, to the daemon.

    The daemon then looks at the nodes, and at the job.
    """

    job: str = ""  # the id of one that has a request in its Comment


class Reminder(NamedTuple):
    """Slurm shows our drain or a report on this node. From the daemon to the node's watcher.

    The watcher's next routine check then asks Slurm, which that of a healthy node does not.
    """


# The roll call, which roll_call.py describes. A forged datagram can only leave a node to Slurm's
# time-out: a node stops its jobs when it lacks answers, and never because it is told to.


class Call(NamedTuple):
    """From the daemon to a node. It renews the node's lease."""

    token: str  # new for each round, so that only a node which was called can answer
    stamp: float  # of the last answer that the daemon has had from it
    # The ids of the jobs that the daemon knows there, if it would restart them all. Otherwise it
    # leaves the node to Slurm, and nothing is to be stopped.
    restartable: tuple[str, ...] | None
    out: bool = False  # it is down, or drained for its silence: it is to ask Slurm about that
    missed: tuple[str, ...] = ()  # rack-mates that it is to try to reach
    dismissed: tuple[str, ...] = ()  # those whose jobs Slurm has ended, and that get no more Pongs


class Present(NamedTuple):
    """A node's answer to the daemon. It keeps the node from being missed."""

    token: str
    node: str  # as it may answer through another interface than the one that was called
    stamp: float
    will_stop: bool  # its jobs, if its lease runs out
    reached: tuple[str, ...] = ()  # rack-mates, within STOPS_WITHIN


class Ping(NamedTuple):
    """From a node that misses the daemon to each of its rack-mates. It asks for a Pong."""

    node: str
    # None once it has stopped its jobs and until it hears an answer. Such a Ping renews no lease,
    # and does not show the node to be in reach, as it may be able to send and not to receive.
    stamp: float | None


class Pong(NamedTuple):
    """A rack-mate's answer. It renews the lease if the daemon, or half of the rack, is in reach."""

    node: str
    stamp: float | None
    unheard_for: float  # seconds since the daemon last heard that rack-mate, as far as it knows


Datagram = Reminder | Call | Present | Ping | Pong


# From a job to the daemon: the end of the name of each step that nvl-srun would start again. It
# decides only whether that job is swapped or requeued for a node that the daemon has judged.
SUPERVISED = "@nvl"
# The names of the steps that we run beside a job's own, each after what it is for.
EVIDENCE_STEP, WARM_UP_STEP = "evidence@nvl", "standbys@nvl"
SCRIPT_STEP, OLD_TASKS_STEP, KEEP_STEP = "script@nvl", "old-tasks@nvl", "keep@nvl"
OUR_STEPS = (EVIDENCE_STEP, WARM_UP_STEP, SCRIPT_STEP, OLD_TASKS_STEP, KEEP_STEP)

# From the runner to the script's srun and nvl-srun: a variable with the job's id, the nodes that
# the script was told of, all of the job's nodes, and 1 if Slurm still counted a killed step. It
# decides only where that job's steps run.
NODES_VARIABLE = "SLURM_NVL_NODES"


class ScriptOrder(NamedTuple):
    """From the runner to the step of a moved script, as a line of JSON in srun's input.

    A byte follows for each signal that the script is to get.
    """

    text: str
    arguments: list[str]
    variables: dict[str, str]
    path: str  # a PATH that has Slurm's commands
    input: str  # the file that the script reads
    gone: list[str]  # the nodes that the job has left so far


# From job_submit.lua to the agent: a variable of each batch job, "0" if it may not be requeued and
# else "1". The owner can change it, and so choose only whether a cut-off node stops its jobs.
REQUEUE_VARIABLE = "SLURM_NVL_REQUEUE"
