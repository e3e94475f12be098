"""Three requests on slurmstepd's local socket, for which Slurm has no command.

The protocol is private to Slurm, so it is spoken only to releases on which it has been tested.
"""

from __future__ import annotations

import socket
import struct
from pathlib import Path

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on: the batch, extern and interactive steps

_TESTED_PROTOCOLS = (42 << 8, 45 << 8)  # 24.11 and 26.05
_ASK_STATE, _TELL_COMPLETION, _ASK_RANK = 5, 18, 21
_ENDING = 4
_TREE_WIDTH = 7


def child_ranges(rank: int, count: int) -> list[range]:
    """For each child of a rank in a step of `count` nodes: that child and its descendants.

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


class StepDaemon:
    """A connection to one step's daemon. Every failure is an OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(0.5)

    def __enter__(self) -> StepDaemon:
        try:
            self._socket.connect(str(self._path))
            if self._ask(_TESTED_PROTOCOLS[0]) not in _TESTED_PROTOCOLS:
                raise OSError("this Slurm release is untested")
        except OSError:
            self._socket.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def is_ending(self) -> bool:
        return self._ask(_ASK_STATE) == _ENDING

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
        data = self._socket.recv(4, socket.MSG_WAITALL)
        if len(data) != 4:
            raise OSError("the step daemon hung up")
        return int(struct.unpack("=i", data)[0])
