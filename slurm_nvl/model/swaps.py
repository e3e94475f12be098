"""The record of one run of a job that has standbys. It is a part of the job's marks.

The daemon writes it, and the job's supervisor reads from it which nodes it must leave.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from slurm_nvl.model.errors import HostlistError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.protocol import OUR_STEPS, SUPERVISED

_TIMES = ("began", "opened", "ends")
_LISTS = ("left", "leaving", "told", "awaits")
KEYS = (*_TIMES, *_LISTS, "origin", "kept")


@dataclass(frozen=True)
class Swaps:
    began: int = 0  # the start of the run
    origin: frozenset[str] = frozenset()  # the nodes that it started on, with its standbys
    left: tuple[str, ...] = ()  # the nodes of earlier swaps, in order
    leaving: tuple[str, ...] = ()  # those of the swap that is under way
    told: tuple[str, ...] = ()  # those of either kind for which the job was told to checkpoint
    opened: int = 0  # when that swap began
    ends: int = 0  # when its steps are to be ended; 0 until the job has had its signal
    # Those of `left` that stay in the job, and when each left. Accounting has no other trace of it.
    kept: tuple[tuple[str, int], ...] = ()
    awaits: tuple[str, ...] = ()  # silent nodes that may still work. No step starts beside them

    @classmethod
    def read(cls, given: Mapping[str, str]) -> Swaps:
        if not all(re.fullmatch("[0-9]{1,18}", given.get(name, "0")) for name in _TIMES):
            return cls()
        try:
            origin = frozenset(expand(unquote(given.get("origin", ""))))
        except HostlistError:
            return cls()
        began, opened, ends = (int(given.get(name, 0)) for name in _TIMES)
        left, leaving, told, awaits = (
            tuple(unquote(node) for node in given.get(name, "").split("+") if node)
            for name in _LISTS
        )
        stays = re.findall(r"([^+@]+)@([0-9]{1,18})", given.get("kept", ""))
        kept = tuple((unquote(node), int(at)) for node, at in stays)
        return cls(began, origin, left, leaving, told, opened, ends, kept, awaits)

    def items(self) -> list[str]:
        values = {name: getattr(self, name) for name in _TIMES}
        values["origin"] = quote(fold(self.origin), safe="[]")
        values |= {name: "+".join(map(quote, getattr(self, name))) for name in _LISTS}
        values["kept"] = "+".join(f"{quote(node)}@{at}" for node, at in self.kept)
        return [f"{name}={value}" for name, value in values.items() if value]


@dataclass(frozen=True)
class JobStep:
    """One run of srun. The job's owner chooses its name."""

    number: int
    name: str
    nodes: frozenset[str]

    @property
    def supervised(self) -> bool:
        """Whether nvl-srun starts it again after a swap."""
        return self.name.endswith(SUPERVISED) and self.is_the_jobs

    @property
    def is_the_jobs(self) -> bool:
        """Whether it is the job's own work, and not a step that we run beside that."""
        return self.name not in OUR_STEPS
