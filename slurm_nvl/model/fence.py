"""A fence: the reservation that keeps a job's healthy nodes for it while it restarts.

Its comment carries all that a recovery or a move must remember, so any run of the daemon can finish
what another, or a hook, began.
"""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from slurm_nvl.model.causes import Cause, requested_cause
from slurm_nvl.model.errors import HostlistError
from slurm_nvl.model.hostlist import expand, fold

PREFIX = "nvl-fence-"

_KEYS = ("origin", "since", "cause", "serves", "signalled", "opened", "ran", "limit", "evacuates")


@dataclass(frozen=True)
class Fence:
    job: str
    user: str
    nodes: frozenset[str]
    origin: frozenset[str]  # where the job ran
    since: int  # the time limits of its recovery or move count from here
    until: int  # Slurm drops it then, unless it is renewed
    failed: frozenset[str] = frozenset()  # the nodes to leave; none until one has been blamed
    overlap: bool = False  # it lies inside the site reservation that the job belongs to
    serves: str = ""  # in a defragmentation, the job that room is being made for
    signalled: int = 0  # when the job had its signal to checkpoint
    opened: int = 0  # when its incident began, if that was before `since`
    unknown: tuple[tuple[str, str], ...] = ()  # keys of a later release, which are written back
    # The start and the time limit in seconds of the run on `origin`, if that had a limit.
    ran: int = 0
    limit: int = 0
    asked: Cause | None = None  # if a JobRequest led to it. `failed` is then the node it named
    evacuates: bool = False  # the job leaves a rack that is being emptied

    @property
    def has_a_cause(self) -> bool:
        """Whether the job is to restart, which an Epilog's fence does not yet say."""
        return bool(self.failed or self.asked or self.evacuates)

    @property
    def name(self) -> str:
        return PREFIX + self.job

    @property
    def involved(self) -> frozenset[str]:
        return self.nodes | self.origin

    @property
    def comment(self) -> str:
        record = {"origin": fold(self.origin), "since": self.since, "cause": fold(self.failed)}
        if self.serves:
            record |= {"serves": self.serves, "signalled": self.signalled}
        elif self.signalled:
            record["signalled"] = self.signalled
        if self.limit:
            record |= {"ran": self.ran, "limit": self.limit}
        if self.opened:
            record["opened"] = self.opened
        if self.asked:
            record["asked"] = self.asked.value
        if self.evacuates:
            record["evacuates"] = 1
        return urlencode([*record.items(), *self.unknown], safe="[],")


def read_fence(
    name: str, user: str, nodes: frozenset[str], until: int, overlap: bool, comment: str
) -> Fence | None:
    """Return the fence that a reservation records, or None if it is not one of ours."""
    job = name.removeprefix(PREFIX)
    if job == name or not job.isdigit():
        return None
    record = dict(parse_qsl(comment))
    pairs = parse_qsl(comment, keep_blank_values=True)
    asked = requested_cause(record.get("asked", ""))
    known = (*_KEYS, "asked") if asked else _KEYS  # a later release may have other causes
    try:
        return Fence(
            job,
            user,
            nodes,
            origin=frozenset(expand(record["origin"])),
            since=int(record["since"]),
            until=until,
            failed=frozenset(expand(record.get("cause", ""))),
            overlap=overlap,
            serves=record.get("serves", ""),
            signalled=int(record.get("signalled", 0)),
            opened=int(record.get("opened", 0)),
            unknown=tuple(pair for pair in pairs if pair[0] not in known),
            ran=int(record.get("ran", 0)),
            limit=int(record.get("limit", 0)),
            asked=asked,
            evacuates="evacuates" in record,
        )
    except (KeyError, ValueError, HostlistError):
        return None
