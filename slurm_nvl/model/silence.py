"""The roll call, by which the daemon misses a dead node long before Slurm would.

It is a UDP datagram to each watcher, at the port number that its node's slurmd has for TCP. It
carries no trust: a node that does not answer counts as silent only if its slurmd does not either.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

INTERVAL = 2  # seconds
CALL = b"nvl roll call?"
CALL_TO_DOWN = b"nvl you are down"  # has the watcher ask Slurm whether that is so
PRESENT = b"nvl here"


class Address(NamedTuple):
    host: str
    port: int


class Answer(Enum):
    """What comes of connecting to a slurmd."""

    ALIVE = auto()
    REFUSED = auto()  # the machine runs, and no slurmd listens
    HUNG = auto()  # the kernel took the connection, and slurmd did not
    NONE = auto()


class Silence(NamedTuple):
    seconds: float
    machine_gone: bool = False  # not even its kernel answers, which no overload explains
    in_a_crowd: bool = False  # too many are silent for each to be at fault
    seconds_before: float = 0  # for which it was silent before those, until a crowd had come back
    may_work: bool = False  # its jobs may still be working, and proof that they are not is to come
