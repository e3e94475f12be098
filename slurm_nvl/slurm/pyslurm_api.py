"""The part of pyslurm that we use, as types of our own, and loading it.

pyslurm ships no types, and installs only beside its own release of Slurm, so these protocols are
what mypy checks against. tests/contract checks them against the real library.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeVar, cast

from slurm_nvl.model.errors import SlurmError

_Record = TypeVar("_Record", covariant=True)
_NO_VALUE = 0xFFFFFFFE
_OR_COMMANDS = "or set 'daemon.backend: commands' in nvl.yaml"


class JobRecord(Protocol):
    """pyslurm gives None for an empty text, and for most numbers that are 0."""

    id: int
    array_id: int | None
    array_task_id: int | None
    array_tasks_waiting: str | None
    heterogeneous_id: int | None
    state: str
    state_reason: str | None
    user_id: int
    partition: str | None
    qos: str | None
    reservation: str | None
    allocated_nodes: str | None
    num_nodes: int | None
    excluded_nodes: str | None
    required_nodes: str | None
    priority: int | str | None
    is_batch_job: bool
    is_requeueable: bool
    submit_time: int | None
    eligible_time: int | None
    start_time: int | None
    end_time: int | None
    deadline: int | None
    preempt_time: int | None
    time_limit: int | None  # minutes
    time_limit_min: int | None
    admin_comment: str | None
    comment: str | None
    requeue_count: int
    constraints: list[str]
    name: str | None
    account: str | None
    licenses: list[str]
    batch_host: str | None
    submit_host: str | None
    exit_code: str  # as squeue prints it; see _keep_values_whole
    dependencies: str  # likewise


class NodeRecord(Protocol):
    name: str
    state: str
    partitions: list[str]
    reason: str | None
    reason_time: int | None
    comment: str | None
    active_features: list[str]
    weight: int | None
    allocated_cpus: int
    allocated_tres: Mapping[str, int | str]


class ReservationRecord(Protocol):
    name: str
    nodes: str | None
    start_time: int | None
    end_time: int | None
    users: list[str]
    comment: str | None
    cpu_ids_by_node: Mapping[str, str]
    flags: int  # see _keep_values_whole


class Changes(Protocol):
    """Attributes to set, given as keywords."""


class JobHandle(JobRecord, Protocol):
    def modify(self, changes: Changes) -> None: ...
    def notify(self, message: str, /) -> None: ...
    def release(self) -> None: ...


class NodeHandle(Protocol):
    def modify(self, changes: Changes) -> None: ...


class ReservationHandle(ReservationRecord, Protocol):
    def modify(self, changes: Changes) -> None: ...
    def delete(self) -> None: ...


class Loaded(Protocol[_Record]):
    def values(self) -> Iterable[_Record]: ...


class Table(Protocol[_Record]):
    def load(self) -> Loaded[_Record]: ...


class Flag(Protocol):
    value: int


class Flags(Protocol):
    MAINTENANCE: Flag
    OVERLAP: Flag


class Controller(Protocol):
    def reconfigure(self) -> None: ...


class Pyslurm(Protocol):
    __version__: str
    RPCError: type[Exception]
    Jobs: Table[JobRecord]
    Nodes: Table[NodeRecord]
    Reservations: Table[ReservationRecord]
    ReservationFlags: Flags
    slurmctld: Controller
    slurm_init: Callable[[], None]

    def Job(self, job_id: int) -> JobHandle: ...
    def JobSubmitDescription(self, **attributes: str | int) -> Changes: ...
    def Node(self, name: str | None = None, **attributes: str) -> NodeHandle: ...
    def Reservation(self, name: str | None = None, **attributes: str) -> ReservationHandle: ...


def load(slurm_version: tuple[int, ...]) -> Pyslurm:
    """Import pyslurm, if it suits this Slurm. It reads slurm.conf only at `slurm_init`."""
    release = "{}.{:02}".format(*slurm_version)
    fix = f"run pip install 'pyslurm=={release}.*' against this Slurm, {_OR_COMMANDS}"
    os.environ["PYSLURM_DISABLE_AUTO_INIT"] = "1"
    try:
        library = cast(Pyslurm, importlib.import_module("pyslurm"))
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "pyslurm"
        problem = "is not installed" if missing else f"does not load ({error})"
        raise SlurmError(f"daemon.backend is pyslurm, which {problem}: {fix}") from None
    version = library.__version__
    if tuple(map(int, version.split(".")[:2])) != slurm_version[:2]:
        raise SlurmError(f"pyslurm {version} does not work with Slurm {release}: {fix}")
    if not _keep_values_whole(library):
        raise SlurmError(
            f"this slurm-nvl cannot read jobs through pyslurm {version}: upgrade it, {_OR_COMMANDS}"
        )
    return library


def _keep_values_whole(library: Pyslurm) -> bool:
    """Replace three of pyslurm's conversions, which it has no way around. Return success.

    It drops a singleton from a job's dependencies, takes exit status 128 for 0, and raises an
    error for a reservation with a flag that it has no name for, such as REPLACE.
    """
    try:
        jobs = vars(importlib.import_module("pyslurm.core.job.job"))
        reservations = vars(importlib.import_module("pyslurm.core.reservation"))
        jobs["dependency_str_to_dict"] = lambda text: text or ""
        jobs["_get_exit_code"] = lambda status: (_exit_code(status), None)
        reservations["ReservationFlags"] = int
        job, flags = library.Job(1), library.Reservation("any").flags
        return (job.dependencies, job.exit_code, type(flags)) == ("", "0:0", int)
    except (ImportError, AttributeError):
        return False


def _exit_code(status: int) -> str:
    if status == _NO_VALUE:
        return ""
    status &= 0xFFFF
    if os.WIFSIGNALED(status):
        return f"0:{os.WTERMSIG(status)}"
    return f"{os.WEXITSTATUS(status) if os.WIFEXITED(status) else 0}:0"
