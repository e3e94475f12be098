"""The one table of hints: what a user can say of a job, in a flag, a #NVL line or a variable.

The wrappers, the Lua plugins, the help and docs/reference/hints.md are all made from it, so a new
hint takes one row and its behaviour. The wrappers import this at every start.
"""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """What a hint's value is, by its name in the help."""

    GPUS = "N"
    NODES = "K"
    SWITCH = ""
    SIGNAL = "[B:]SIG"
    DURATION = "DURATION"
    PATTERN = "REGEX"
    PATH = "FILE"
    FOLDER = "DIR"


class Hint(NamedTuple):
    name: str  # without "--nvl-"
    kind: Kind
    help: str
    marked: bool = False  # job_submit.lua records in the job's marks, by this name, that it is on

    @property
    def flag(self) -> str:
        return f"--nvl-{self.name}"

    @property
    def usage(self) -> str:
        return f"{self.flag} {self.kind.value}".rstrip()

    @property
    def variable(self) -> str:
        return f"NVL_{self.name.upper().replace('-', '_')}"

    @property
    def is_text(self) -> bool:
        """Whether its value is read on the script's node (watch.py), and not by the controller."""
        return self.kind in (Kind.DURATION, Kind.PATTERN, Kind.PATH, Kind.FOLDER)


_ROWS = (
    Hint("tp", Kind.GPUS, "GPUs in a tensor-parallel group"),
    Hint("cp", Kind.GPUS, "the context-parallel size"),
    Hint("ep", Kind.GPUS, "the expert-parallel size"),
    Hint("etp", Kind.GPUS, "the tensor-parallel size within an expert"),
    Hint("full-rack", Kind.SWITCH, "use a rack's spares too, and go without their protection"),
    Hint("standby", Kind.NODES, "hold K more nodes in each segment, to swap in for failed ones"),
    Hint("borrow", Kind.SWITCH, "also run on idle spares, and be requeued if one is needed", True),
    Hint("movable", Kind.SWITCH, "agree to be restarted on other nodes, to free a rack", True),
    Hint("signal", Kind.SIGNAL, "the signal that it checkpoints on, if not --signal's; or none"),
    Hint("stall", Kind.DURATION, "restart the job when it hangs: auto, or after such as 5m"),
    Hint("progress", Kind.PATTERN, "only the lines of its output that match this are progress"),
    Hint("heartbeat", Kind.PATH, "a touch of this file is progress; %j is the job's id"),
    Hint("startup", Kind.DURATION, "the time that it may take to get under way"),
    Hint("keep", Kind.FOLDER, "give each node a local folder there, which follows its rank", True),
    Hint("off", Kind.SWITCH, "choose no segment", True),
)
HINTS = {hint.name: hint for hint in _ROWS}

MAX_GPUS = 4096
MAX_STANDBY = 4095
# A signal is one number: its own, plus TO_SCRIPT if it is for the batch script.
SIGNALS = {"none": 0, "hup": 1, "int": 2, "usr1": 10, "usr2": 12, "term": 15, "cont": 18, "urg": 23}
TO_SCRIPT = 100
