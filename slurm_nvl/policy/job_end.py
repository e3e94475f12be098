"""What happens at a job's end: one function from the facts to the next move.

A node may have killed the job, and that shows only after a probe. So the job stays RUNNING until
there is a verdict, or failing that its nodes are fenced, or failing that it is revived. The hold,
nvl-srun, the Epilogs and the daemon gather the facts, ask `decide`, make the move, and ask again.

The Epilog imports this on each node of a failed job, so it imports nothing slow.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from slurm_nvl.model.exhaustive import unreachable

# Seconds for which a wait goes on once a node is in trouble. A daemon under cron needs a minute.
EXTENSION = 75

_BRIEF = 3  # seconds: a job that ran less has lost nothing, and there may be thousands like it
_SHORT = 60  # seconds: a job that ran longer is no part of a storm, and was no failed launch
_STORM = 3  # failed jobs on one node within a minute
_LEAST_WAIT = 1  # seconds: a shorter hold is not worth its calls
_BEFORE_TIME_LIMIT = 3  # seconds, so that a hold turns no job into a TIMEOUT
_NEVER = float("inf")


class Stage(Enum):
    """How far Slurm has got with the job."""

    RUNNING = auto()  # its script's TaskEpilog, or its nvl-srun, keeps it so
    COMPLETING = auto()  # the Epilog keeps the next job from this node
    ENDED = auto()  # the daemon sees it FAILED


class Exit(Enum):
    NO_ERROR = auto()  # an Epilog is told the same of a job that Slurm has cancelled or requeued
    FAILED = auto()  # its script or its last step has failed
    NODE_DOWN = auto()  # Slurm has ended it because a node is down
    CHECKPOINTED = auto()  # it has ended after the daemon's signal to checkpoint


class Probe(Enum):
    NOT_ASKED = auto()
    UNDER_WAY = auto()
    OVER = auto()  # it has been answered, or there is no watcher to answer it


class Verdict(Enum):
    """What is known of the job's nodes. In the Epilog, it is about that node alone."""

    UNKNOWN = auto()
    SOUND = auto()
    IN_TROUBLE = auto()  # a node has failed, or may yet turn out to have


class JobEnd(NamedTuple):
    """The facts of a job's end, from which `decide` picks a move. Times are in seconds."""

    stage: Stage
    exit: Exit
    ran_for: float
    restartable: bool = True  # we would restart it: we act, it may be requeued, it is in no loop
    restarted: bool = False  # this is not its first run
    in_an_array: bool = False
    several_nodes: bool = False
    recent_failures: int = 0  # of jobs on this node, within a minute
    probe: Probe = Probe.NOT_ASKED
    verdict: Verdict = Verdict.UNKNOWN
    # While it is RUNNING:
    went_on_for: float = 0  # the script, after its last step had failed
    waited: float = 0  # since the script's end, or the step's under nvl-srun
    time_left: float = _NEVER  # until its time limit
    # It failed because the controller restarted as srun called it. None until that is looked into.
    srun_cut_off: bool | None = False
    # While it is COMPLETING:
    preempted: bool | None = None  # None until Slurm has been asked
    has_task_epilog: bool = False  # the site has ours
    fenced: bool = False  # a fence has been made or waited for


class Move(Enum):
    LET_GO = auto()  # it ends as it would without us
    PROBE = auto()  # ask the watchers to probe its nodes
    ASK_SLURM = auto()  # for the one fact that is missing, which costs a call
    READ_ERRORS = auto()  # for whether its srun was cut off
    WAIT = auto()
    FENCE = auto()  # keep its nodes for it until the daemon has judged them
    CHECK = auto()  # probe this node here and now, and drain it if it has failed
    REQUEUE = auto()


class Decision(NamedTuple):
    move: Move
    seconds: float = _NEVER  # to wait at most, as the clock alone may then change the decision


def decide(end: JobEnd, grace: float) -> Decision:
    """Return the next move. `grace` is recovery.fault_grace."""
    match end.stage:
        case Stage.RUNNING:
            return _while_running(end, grace)
        case Stage.COMPLETING:
            return Decision(_while_completing(end))
        case Stage.ENDED:
            # So short a job has had little or no hold, and no fence, so its verdict comes late.
            revived = end.exit is Exit.FAILED and end.verdict is Verdict.IN_TROUBLE
            return Decision(Move.REQUEUE if revived and end.ran_for <= grace else Move.LET_GO)
        case _:
            return unreachable(end.stage)


def _while_running(end: JobEnd, grace: float) -> Decision:
    """Decide for a RUNNING job. It need only wait, as the daemon requeues it if a node failed."""
    if end.exit is Exit.NO_ERROR or not end.restartable:
        return Decision(Move.LET_GO)
    if end.exit is Exit.CHECKPOINTED:
        return Decision(Move.REQUEUE)
    at_last = {None: Move.READ_ERRORS, True: Move.REQUEUE, False: Move.LET_GO}
    no_fault = Decision(at_last[end.srun_cut_off])
    patience, time_left = _patience(end, grace), end.time_left - _BEFORE_TIME_LIMIT
    if not patience or time_left <= 0:
        return no_fault
    if end.probe is Probe.NOT_ASKED:
        if end.went_on_for < grace or end.verdict is Verdict.IN_TROUBLE:
            return Decision(Move.PROBE)
        # A fault that is found after the grace did not kill that step. One that has been reported
        # already may have, and a daemon under cron has yet to see it.
        unasked = end.verdict is Verdict.UNKNOWN and end.went_on_for < EXTENSION
        return Decision(Move.ASK_SLURM) if unasked else no_fault
    if end.waited < patience:
        return Decision(Move.WAIT, min(patience - end.waited, time_left))
    if end.waited >= patience + EXTENSION:
        return no_fault
    awaits_the_probe = end.probe is Probe.UNDER_WAY and patience >= grace / 2
    if awaits_the_probe or end.verdict is Verdict.IN_TROUBLE:
        return Decision(Move.WAIT, min(patience + EXTENSION - end.waited, time_left))
    return Decision(Move.ASK_SLURM) if end.verdict is Verdict.UNKNOWN else no_fault


def _patience(end: JobEnd, grace: float) -> float:
    """Return for how long a job waits if none of its nodes is in trouble.

    That is no longer than it ran, so that no storm of failures takes more than twice its own time.
    Outside a storm even the shortest gets half of the grace, and a restarted job gets all of it.
    """
    least = grace if end.restarted else 0 if _in_a_storm(end) else grace / 2
    seconds = min(grace, max(end.ran_for, least))
    if seconds < min(_LEAST_WAIT, grace / 2):
        return 0
    return min(seconds, grace - end.went_on_for) if end.went_on_for < grace else seconds


def _while_completing(end: JobEnd) -> Move:
    if _needs_a_fence(end):
        if end.exit is Exit.NO_ERROR and end.preempted is None:
            return Move.ASK_SLURM
        return Move.FENCE
    if end.exit is not Exit.FAILED or end.verdict is Verdict.SOUND:
        return Move.LET_GO
    if end.verdict is Verdict.IN_TROUBLE:
        return Move.CHECK
    if end.probe is Probe.NOT_ASKED:
        return Move.PROBE
    if _in_a_storm(end):
        return Move.LET_GO  # and the watcher probes when it has time
    return Move.WAIT if end.probe is Probe.UNDER_WAY else Move.CHECK


def _needs_a_fence(end: JobEnd) -> bool:
    if end.fenced or end.preempted or not end.several_nodes:
        return False
    if end.exit is Exit.NO_ERROR:  # as after a failed launch, which Slurm requeues
        return end.restarted and end.ran_for <= _SHORT
    if end.exit is not Exit.FAILED:
        return True
    # The fence stands in for a hold. If our TaskEpilog ran, it has either asked for a probe or let
    # a short job go on purpose.
    had_its_hold = end.probe is not Probe.NOT_ASKED or (
        end.has_task_epilog and end.ran_for < _SHORT
    )
    return not (had_its_hold or end.ran_for < _BRIEF or _in_a_storm(end))


def _in_a_storm(end: JobEnd) -> bool:
    one_of_many = end.in_an_array or end.ran_for < _BRIEF
    return end.ran_for < _SHORT and end.recent_failures >= (1 if one_of_many else _STORM)


def told_to_an_epilog(variables: Mapping[str, str]) -> JobEnd:
    """Return the facts that Slurm gives an Epilog, on a node or on the controller."""

    def number(name: str) -> int:
        return int(variables.get(f"SLURM_JOB_{name}") or 0)

    # A wait status. It is 0 if Slurm ended the job, and 1 if that was for a node that is down.
    exit = {0: Exit.NO_ERROR, 1: Exit.NODE_DOWN}.get(number("EXIT_CODE"), Exit.FAILED)
    nodes = variables.get("SLURM_JOB_NODELIST", "")
    return JobEnd(
        Stage.COMPLETING,
        exit,
        ran_for=number("END_TIME") - number("START_TIME"),
        restarted=number("RESTART_COUNT") > 0,
        several_nodes="[" in nodes or "," in nodes or bool(variables.get("SLURM_HET_JOB_ID")),
    )
