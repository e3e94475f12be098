"""Why a step is taken: a code for programs, and the sentence that is made from it for people."""

from __future__ import annotations

from enum import Enum


class ReasonCode(Enum):
    """The values are stored in the journal and printed as JSON, so none may ever change."""

    UNSTATED = "unstated"

    NODE_FAILED = "node-failed"
    NODE_RETIRING = "node-retiring"
    NODE_RETIRED = "node-retired"
    NODE_STUCK = "node-stuck"
    ALREADY_OUT = "already-out"
    REPAIR_DUE = "repair-due"
    CHECKS_CLEAN = "checks-clean"
    TEST_DUE = "test-due"
    TEST_OVER = "test-over"
    TEST_FAILED = "test-failed"
    RACK_FAILED = "rack-failed"
    CAP_EXCEEDED = "cap-exceeded"

    SPARES_DUE = "spares-due"
    SPARES_OFFERED = "spares-offered"
    OFFER_OVER = "offer-over"
    STEERING = "steering"
    WAIT_OVER = "wait-over"

    JOB_FAILED = "job-failed"
    EVICTED = "evicted"
    RUNNING = "running"
    JOB_STATE = "job-state"
    JOB_UNKNOWN = "job-unknown"
    HELD = "held"
    NO_FAULT = "no-fault"
    INTERACTIVE = "interactive"
    NO_REQUEUE = "no-requeue"
    RESTART_LIMIT = "restart-limit"
    RESTART_TIMED_OUT = "restart-timed-out"
    NOTHING_TO_KEEP = "nothing-to-keep"
    FENCE_REFUSED = "fence-refused"
    REQUEUE_REFUSED = "requeue-refused"
    REQUEUE_LIMIT = "requeue-limit"
    LIMIT_REACHED = "limit-reached"
    SUCCESSOR_RELEASED = "successor-released"
    STATE_LOST = "state-lost"
    QUOTA_AT_RISK = "quota-at-risk"
    QUOTA_SAFE = "quota-safe"
    LAUNCH_FAILED = "launch-failed"
    TIME_USED = "time-used"
    JOB_GREW = "job-grew"
    PROGRESS_MADE = "progress-made"

    STANDBYS_NOTED = "standbys-noted"
    NODE_DOUBTFUL = "node-doubtful"
    SIGNALLED = "signalled"
    STANDBY_LOST = "standby-lost"
    SWAPPED = "swapped"

    STALLED = "stalled"
    STALLED_ON = "stalled-on"
    ASKED = "asked"
    ASKED_WITHOUT = "asked-without"
    ORDERED = "ordered"
    ORDERED_WITHOUT = "ordered-without"
    NODE_NAMED = "node-named"
    QUIET = "quiet"
    STORAGE_WAIT = "storage-wait"
    RESTARTS_FUTILE = "restarts-futile"
    NOT_WATCHED = "not-watched"
    REQUEST_OVER = "request-over"

    EVACUATED = "evacuated"
    NO_ROOM = "no-room"
    NAMES_NODES = "names-nodes"
    NOT_MANAGED = "not-managed"

    ROOM_WANTED = "room-wanted"
    MAKING_ROOM = "making-room"
    STOPPED_AT_SIGNAL = "stopped-at-signal"
    MOVE_OVER = "move-over"
    CALLED_OFF = "called-off"
    RECOVERY_FIRST = "recovery-first"
    WAITING_JOB_STATE = "waiting-job-state"
    NO_LONGER_WAITING = "no-longer-waiting"
    ROOM_UNUSED = "room-unused"
    NOT_MOVABLE = "not-movable"
    MOVER_UNKNOWN = "mover-unknown"
    MOVE_TIMED_OUT = "move-timed-out"
    NODES_TAKEN = "nodes-taken"
    NODES_LOST = "nodes-lost"


# For the codes of incidents. The other actions say all that there is to say by themselves.
_SENTENCES = {
    ReasonCode.NODE_FAILED: "{} failed",
    ReasonCode.NODE_DOUBTFUL: "{} is suspect or retiring",
    ReasonCode.JOB_FAILED: "it ended with an error",
    ReasonCode.EVICTED: "job {} needs its nodes",
    ReasonCode.RUNNING: "it is running",
    ReasonCode.JOB_STATE: "it is {}",
    ReasonCode.JOB_UNKNOWN: "Slurm no longer knows the job",
    ReasonCode.HELD: "it was put on hold",
    ReasonCode.NO_FAULT: "none of its nodes has failed",
    ReasonCode.INTERACTIVE: "it is interactive",
    ReasonCode.NO_REQUEUE: "it may not be requeued",
    ReasonCode.RESTART_LIMIT: "it has reached the limit of {} restarts without progress",
    ReasonCode.LAUNCH_FAILED: "its launch failed",
    ReasonCode.TIME_USED: "less than a minute of its time limit was left",
    ReasonCode.JOB_GREW: "it has since asked for more nodes",
    ReasonCode.RESTART_TIMED_OUT: "it could not restart within {:g} s",
    ReasonCode.NOTHING_TO_KEEP: "it has no nodes to keep",
    ReasonCode.FENCE_REFUSED: "{} failed, and Slurm refuses a fence",
    ReasonCode.REQUEUE_REFUSED: "Slurm refuses to requeue it",
    ReasonCode.REQUEUE_LIMIT: "Slurm holds it after too many failed launches, by MaxBatchRequeue",
    ReasonCode.LIMIT_REACHED: "a limit keeps it from starting: {}",
    ReasonCode.SUCCESSOR_RELEASED: "its end has let job {} go ahead",
    ReasonCode.STALLED: "it stalled",
    ReasonCode.STALLED_ON: "it stalled on {}",
    ReasonCode.ASKED: "its owner asked for a restart",
    ReasonCode.ASKED_WITHOUT: "its owner asked to go on without {}",
    ReasonCode.ORDERED: "an administrator asked for a restart",
    ReasonCode.ORDERED_WITHOUT: "an administrator asked it to go on without {}",
    ReasonCode.EVACUATED: "its rack is being emptied",
    ReasonCode.NO_ROOM: "no other rack has room for it at present",
    ReasonCode.NAMES_NODES: "it asked for those nodes by name",
    ReasonCode.NOT_MANAGED: "slurm-nvl does not manage its partition",
    ReasonCode.QUIET: "it has been quiet for much longer than is usual for it, and may have hung",
    ReasonCode.STORAGE_WAIT: "it shows no progress, and is left to wait for storage",
    ReasonCode.RESTARTS_FUTILE: "it has stalled, and is left so, as restarts bring no progress",
    ReasonCode.NOT_WATCHED: "its progress cannot be watched: 'slurm-nvl why' has the reason",
    ReasonCode.ROOM_WANTED: "room is being made for it",
    ReasonCode.MAKING_ROOM: "it moves to make room for job {}",
    ReasonCode.STOPPED_AT_SIGNAL: "it stopped at the signal for its move",
    ReasonCode.MOVE_OVER: "the move is over",
    ReasonCode.CALLED_OFF: "its move is called off",
    ReasonCode.RECOVERY_FIRST: "a recovery comes first",
    ReasonCode.WAITING_JOB_STATE: "job {} is {}",
    ReasonCode.NO_LONGER_WAITING: "job {} no longer waits for nodes",
    ReasonCode.ROOM_UNUSED: "job {} did not start in time",
    ReasonCode.NOT_MOVABLE: "job {} can no longer be moved",
    ReasonCode.MOVER_UNKNOWN: "the job is gone",
    ReasonCode.MOVE_TIMED_OUT: "it did not start in time",
    ReasonCode.NODES_TAKEN: "{} failed or went to another job",
    ReasonCode.NODES_LOST: "its nodes are lost",
}


class Reason:
    """A code, with the names and numbers that fill the gaps in its sentence."""

    def __init__(self, code: ReasonCode, *details: object) -> None:
        self.code, self.details = code, details

    def __str__(self) -> str:
        return _SENTENCES[self.code].format(*self.details)

    def __repr__(self) -> str:
        return f"Reason{(self.code, *self.details)!r}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reason) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.code, self.details))
