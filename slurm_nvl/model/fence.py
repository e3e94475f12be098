"""A fence: the reservation that holds a job's nodes while it restarts.

Its comment carries all that a recovery or a move must remember, so any run of the daemon can finish
what another, or a hook, began.
"""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from slurm_nvl.model.errors import HostlistError
from slurm_nvl.model.hostlist import expand, fold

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
    serves: str = ""  # in a defragmentation, the job that room is being made for
    signalled: int = 0  # when the job was told that it will be moved

    @property
    def name(self) -> str:
        return PREFIX + self.job

    @property
    def involved(self) -> frozenset[str]:
        return self.nodes | self.origin

    @property
    def comment(self) -> str:
        record = {"origin": fold(self.origin), "since": self.since, "cause": fold(self.cause)}
        move = {"serves": self.serves, "signalled": self.signalled} if self.serves else {}
        return urlencode(record | move, safe="[],")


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
        since, signalled = int(record["since"]), int(record.get("signalled", 0))
        serves = record.get("serves", "")
        return Fence(job, user, nodes, origin, since, until, cause, overlap, serves, signalled)
    except (KeyError, ValueError, HostlistError):
        return None
