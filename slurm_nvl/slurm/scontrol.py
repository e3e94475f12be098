"""Each change that a Backend makes, as a call of scontrol."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection

from slurm_nvl.model.closure import Closure
from slurm_nvl.model.errors import Denied, JobEnded, JobStarted, NoAnswer, SlurmError
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.guard import GUARD, Guard
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.snapshot import (
    BARRED_USER,
    LAST_SPARES,
    PAUSE,
    SHORT,
    SPARES,
    SPARES_LEASE,
    Job,
    pause_comment,
)
from slurm_nvl.model.spans import YEAR

# FLEX and NO_HOLD_JOBS_AFTER_END make a fence harmless when it expires with its job inside.
_FENCE_FLAGS = "IGNORE_JOBS,FLEX,NO_HOLD_JOBS_AFTER_END"
# OVERLAP lets the site, and our fences, reserve nodes that are spares at the time.
_SPARES_FLAGS = "IGNORE_JOBS,OVERLAP,NO_HOLD_JOBS_AFTER_END"
# MAINT may overlap any reservation, and keeps even the jobs of those out.
_CLOSURE_FLAGS = "IGNORE_JOBS,MAINT"

_ERRORS = {
    "no longer pending": JobStarted,
    "already finished": JobEnded,
    "already completing or completed": JobEnded,
    "Invalid job id": JobEnded,  # also what scancel says of a job that has only just ended
    "Unexpected message received": NoAnswer,
    "Unable to contact slurm controller": NoAnswer,
    "Socket timed out": NoAnswer,
    "Zero Bytes were transmitted or received": NoAnswer,
    "in standby mode": NoAnswer,
    "Access/permission denied": Denied,
}


def error_for(message: str) -> SlurmError:
    """Return the error for what a failed command printed. Slurm has no codes to tell them by."""
    kind = next((kind for words, kind in _ERRORS.items() if words in message), SlurmError)
    return kind(message)


class Scontrol(ABC):
    @abstractmethod
    def control(self, *words: str, **fields: object) -> None:
        """Run scontrol: ``control("update", NodeName="n1", State="DRAIN")``."""

    def drain_node(self, name: str, reason: str, comment: str) -> None:
        self.control("update", NodeName=name, State="DRAIN", Reason=reason, Comment=comment)

    def set_node_down(self, name: str, reason: str) -> None:
        self.control("update", NodeName=name, State="DOWN", Reason=reason)

    def resume_node(self, name: str, comment: str) -> None:
        self.control("update", NodeName=name, State="RESUME", Comment=comment)

    def set_node_comment(self, name: str, comment: str) -> None:
        self.control("update", NodeName=name, Comment=comment)

    def set_weight(self, nodes: Collection[str], weight: int) -> None:
        self.control("update", NodeName=fold(nodes), Weight=weight)

    def requeue(self, job: Job) -> None:
        if job.on_nodes:
            # "Incomplete" keeps a job that has just ended, or been cancelled, from running again.
            self.control("requeue", "Incomplete", job.handle)
        else:
            self.control("requeue", job.handle)

    def release(self, job: Job) -> None:
        self.control("release", job.handle)

    def update_job(
        self,
        job: Job,
        *,
        marks: Marks | None = None,
        reservation: str | None = None,
        start_at: int = 0,
        priority: int = 0,
        minutes: int = 0,
        least_minutes: int = 0,
        comment: str | None = None,
    ) -> None:
        # The plain id of a heterogeneous job's first component would mean all of them.
        name = f"{job.id}+0" if job.het_leader == job.id else job.handle
        fields: dict[str, object] = {}
        if marks is not None:
            fields["AdminComment"] = marks
        if reservation is not None:
            fields["ReservationName"] = reservation
        if start_at:
            fields["StartTime"] = f"uts{start_at}"
        if priority:
            fields["Priority"] = str(priority)
        if minutes and not self._set_limit_as_owner(name, job.user, minutes):
            fields["TimeLimit"] = minutes
        if least_minutes:
            fields["TimeMin"] = least_minutes
        if comment is not None:
            fields["Comment"] = comment
        if fields:
            self.control("update", JobId=name, **fields)

    def _set_limit_as_owner(self, name: str, owner: str, minutes: int) -> bool:
        """Set a job's time limit in its owner's name, and return whether Slurm allowed that.

        At a job's next requeue, Slurm replaces a limit that an administrator has set with MaxWall.
        """
        try:
            self.control(f"--uid={owner}", "update", JobId=name, TimeLimit=minutes)
        except (JobEnded, NoAnswer):
            raise
        except SlurmError:  # as the site's job_submit plugin may
            return False
        return True

    def set_required_nodes(self, job: Job, nodes: Collection[str]) -> None:
        """Set a job's ReqNodeList. A running job shrinks to those nodes."""
        self.control("update", JobId=job.handle, ReqNodeList=fold(nodes))

    def notify(self, job: Job, message: str) -> None:
        self.control("notify", job.id, message)

    def create_fence(self, fence: Fence) -> None:
        flags = f"{_FENCE_FLAGS},OVERLAP" if fence.overlap else _FENCE_FLAGS
        fields = _fence_fields(fence)
        self.control("create", **fields, StartTime="now", Users=fence.user, Flags=flags)

    def update_fence(self, fence: Fence) -> None:
        self.control("update", **_fence_fields(fence))

    def delete_fence(self, fence: Fence) -> None:
        self.control("delete", ReservationName=fence.name)

    def create_guard(self, guard: Guard) -> None:
        fields = _guard_fields(guard)
        self.control("create", **fields, StartTime="now", Users="root", Flags="IGNORE_JOBS,OVERLAP")

    def update_guard(self, guard: Guard) -> None:
        self.control("update", **_guard_fields(guard))

    def delete_guard(self) -> None:
        self.control("delete", ReservationName=GUARD)

    def create_spares(self, nodes: Collection[str], name: str = SPARES) -> None:
        fields = _spares_fields(nodes, name) | {"StartTime": "now", "Flags": _SPARES_FLAGS}
        if name == LAST_SPARES:
            flags = f"{_SPARES_FLAGS},TIME_FLOAT"
            fields |= {"StartTime": f"now+{SHORT}", "Duration": "infinite", "Flags": flags}
        self.control("create", **fields, Users=f"-{BARRED_USER}")

    def update_spares(self, nodes: Collection[str], name: str = SPARES) -> None:
        self.control("update", **_spares_fields(nodes, name))

    def delete_spares(self, name: str = SPARES) -> None:
        self.control("delete", ReservationName=name)

    def create_closure(self, closure: Closure) -> None:
        fields = _closure_fields(closure)
        self.control("create", **fields, StartTime="now", Users="root", Flags=_CLOSURE_FLAGS)

    def update_closure(self, closure: Closure) -> None:
        self.control("update", **_closure_fields(closure))

    def delete_closure(self, closure: Closure) -> None:
        self.control("delete", ReservationName=closure.name)

    def pause(self, why: str) -> None:
        """Record a pause, as a reservation too far in the future to be in any job's way."""
        self.control(
            "create",
            ReservationName=PAUSE,
            StartTime="now+3650days",
            Duration=1,
            Nodes="ALL",
            Users="root",
            Flags="OVERLAP,IGNORE_JOBS",
            Comment=pause_comment(why),
        )

    def unpause(self) -> None:
        self.control("delete", ReservationName=PAUSE)

    def reconfigure(self) -> None:
        self.control("reconfigure")


def _fence_fields(fence: Fence) -> dict[str, str]:
    return {
        "ReservationName": fence.name,
        "Nodes": fold(fence.nodes),
        "Comment": fence.comment,
        "EndTime": _relative(fence.until),
    }


def _guard_fields(guard: Guard) -> dict[str, str]:
    return {
        "ReservationName": GUARD,
        "Nodes": fold(guard.nodes),
        "Comment": guard.comment,
        "EndTime": _relative(guard.until),
    }


def _relative(until: int) -> str:
    return f"now+{max(1, until - int(time.time()))}"


def _closure_fields(closure: Closure) -> dict[str, str]:
    return {
        "ReservationName": closure.name,
        "Nodes": fold(closure.nodes),
        "Comment": closure.comment,
        "EndTime": f"now+{YEAR}",
    }


def _spares_fields(nodes: Collection[str], name: str) -> dict[str, str]:
    fields = {"ReservationName": name, "Nodes": fold(nodes)}
    return fields | {"EndTime": f"now+{SPARES_LEASE}"} if name == SPARES else fields
