"""What the roll call (model/roll_call.py) knows of a node that the daemon does not hear."""

from __future__ import annotations

from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int


class Silence(NamedTuple):
    seconds: float  # since anyone last reached it; 0 while a rack-mate does
    stopped: bool = False  # it is proven that no job works there: it is dead, or has stopped them
    in_a_crowd: bool = False  # too many are silent for each to be at fault
    seconds_before: float = 0  # for which it was silent before those, until a crowd had come back
    may_work: bool = False  # that proof can be had, and is not there yet
