"""The quota guard: a reservation that keeps rivals from starting while a job restarts.

A requeued job gives up its share of every limit, and its array's slot, at once. Slurm has no way to
keep those, and delaying a rival would cost it its age in the queue. So for those moments the guard
reserves the nodes that a rival could start on. No job is changed, and the guard ends by itself.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

GUARD = "nvl-quota"


@dataclass(frozen=True)
class Guard:
    jobs: frozenset[str]  # the ids of the restarting jobs that it stands for
    nodes: frozenset[str]
    until: int

    @property
    def comment(self) -> str:
        return "jobs=" + ",".join(sorted(self.jobs))


def read_guard(nodes: frozenset[str], until: int, comment: str) -> Guard:
    listed = re.match("jobs=([0-9,]+)", comment)
    return Guard(frozenset(listed[1].split(",") if listed else ()), nodes, until)
