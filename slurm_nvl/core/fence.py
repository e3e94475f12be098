"""A fence: the reservation that holds a job's nodes while it restarts.

Its comment carries all that a recovery must remember, so any run of the daemon can finish what
another, or a hook, began.
"""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from slurm_nvl.core.errors import HostlistError
from slurm_nvl.core.hostlist import expand, fold

PREFIX = "nvl-fence-"


@dataclass(frozen=True)
class Fence:
    job: str
    user: str
    nodes: frozenset[str]
    origin: frozenset[str]  # where the job ran
    since: int
    until: int  # Slurm drops it then, unless it is renewed
    cause: frozenset[str] = frozenset()  # the failed nodes; none while it only holds, in case
    overlap: bool = False  # it lies inside the site reservation that the job belongs to

    @property
    def name(self) -> str:
        return PREFIX + self.job

    @property
    def comment(self) -> str:
        record = {"origin": fold(self.origin), "since": self.since, "cause": fold(self.cause)}
        return urlencode(record, safe="[],")


def read_fence(
    name: str, user: str, nodes: frozenset[str], until: int, overlap: bool, comment: str
) -> Fence | None:
    """The fence that a reservation is, or None if it is someone else's."""
    job = name.removeprefix(PREFIX)
    if job == name or not job.isdigit():
        return None
    record = dict(parse_qsl(comment))
    try:
        origin, cause = (frozenset(expand(n)) for n in (record["origin"], record.get("cause", "")))
        return Fence(job, user, nodes, origin, int(record["since"]), until, cause, overlap)
    except (KeyError, ValueError, HostlistError):
        return None
