"""A few requests on slurmstepd's local socket, for which Slurm has no command.

The protocol is private to Slurm, so we connect only to releases whose handlers we know.
Every batch job's exit imports this, so it imports little.
"""

from __future__ import annotations

import os
import socket
import struct

from slurm_nvl.slurm.node_release import daemon_pid as daemon_pid, release_of

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on: the batch, extern and interactive steps
BATCH_STEP = 0xFFFFFFFB

_PROTOCOLS = {
    "24.11": 42 << 8,
    "25.05": 43 << 8,
    "25.11": 44 << 8,
    "26.05": 45 << 8,
    "26.11": 46 << 8,
}
# A daemon refuses a greeting that is too old, in the job's output, and takes any that is newer.
_GREETING = max(_PROTOCOLS.values())
_ASK_STATE, _ASK_TASKS, _TELL_COMPLETION, _ASK_RANK = 5, 14, 18, 21
_CANCELLED, _ENDING = 3, 4
_TASK = struct.Struct("=iIi?i")  # its local and global ids, its pid, whether it has ended, and how
_TREE_WIDTH = 7


def child_ranges(rank: int, count: int) -> list[range]:
    """Return, for each child of a rank in a step of `count` nodes, the ranks of its subtree.

    Ranks number a full tree of the least depth in pre-order. A small step has no tree.
    """
    if count < _TREE_WIDTH:
        return []
    size = 1
    while size < count:
        size = size * _TREE_WIDTH + 1
    top = 0
    while top != rank:
        size //= _TREE_WIDTH
        top += 1 + (rank - top - 1) // size * size
    size //= _TREE_WIDTH
    firsts = [rank + 1 + index * size for index in range(_TREE_WIDTH if size else 0)]
    return [range(first, min(first + size, count)) for first in firsts if first < count]


def is_numbered(step: str) -> bool:
    """Whether a SLURM_STEP_ID is that of srun's step. Some releases give a batch script one too."""
    return step.isascii() and step.isdigit() and int(step[:11]) < FIRST_SPECIAL_STEP


def spool_of(node: str, setting: str) -> str:
    """Return the folder of a node's sockets, given the setting SlurmdSpoolDir."""
    return setting.replace("%n", node).replace("%h", socket.gethostname().split(".")[0])


def steps_on(node: str, spool: str) -> list[tuple[int, int, str]]:
    """Return the job, the step and the socket of each step daemon on this node."""
    found = []
    for name in os.listdir(spool) if os.path.isdir(spool) else ():
        # A third number is the component of a heterogeneous job.
        job, step, *_ = f"{name.removeprefix(f'{node}_')}.".split(".")
        if name.startswith(f"{node}_") and job.isdigit() and step.isdigit():
            found.append((int(job), int(step), os.path.join(spool, name)))
    return found


def statuses_at(path: str) -> list[int | None]:
    """Return the statuses of the tasks of the step with this socket, or none once it is over."""
    try:
        with StepDaemon(path) as daemon:
            return daemon.statuses()
    except OSError:
        return []


class StepDaemon:
    """A connection to one step's daemon. Every failure is an OSError."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(0.5)

    def __enter__(self) -> StepDaemon:
        try:
            if (release := release_of(str(self._path))) not in _PROTOCOLS:
                raise OSError(f"the step daemons of Slurm {release} are unknown")
            self._socket.connect(str(self._path))
            if self._ask(_GREETING) not in _PROTOCOLS.values():
                raise OSError("this step daemon is not of the installed release")
        except OSError:
            self._socket.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def is_ending(self) -> bool:
        return self._ask(_ASK_STATE) == _ENDING

    def is_cancelled(self) -> bool:
        """Whether Slurm has told the daemon to end its tasks."""
        return self._ask(_ASK_STATE) == _CANCELLED

    def statuses(self) -> list[int | None]:
        """Return the wait status of each task, or None for one that is still running."""
        tasks = (_TASK.unpack(self._bytes(_TASK.size)) for _ in range(self._ask(_ASK_TASKS)))
        return [status if ended else None for *_, ended, status in tasks]

    def rank(self) -> int:
        return self._ask(_ASK_RANK)

    def report_ended(self, ranks: range, step: int) -> None:
        """Say that these ranks are over. They must be one of `child_ranges`: it is not checked."""
        # Then: exit status 0, the step, not for the step manager, and one byte of no accounting.
        fields = (_TELL_COMPLETION, ranks[0], ranks[-1], 0, step, False, 1, 0)
        self._socket.sendall(struct.pack("=iiiiI?iB", *fields))
        self._number(), self._number()

    def _ask(self, request: int) -> int:
        self._socket.sendall(struct.pack("=i", request))
        return self._number()

    def _number(self) -> int:
        return int(struct.unpack("=i", self._bytes(4))[0])

    def _bytes(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data))):
                raise OSError("the step daemon hung up")
            data += more
        return data
