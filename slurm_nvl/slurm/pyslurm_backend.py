"""The Backend that asks Slurm through pyslurm, and runs a command where pyslurm has no such call.

docs/internals/architecture.md lists which calls go which way, and why.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from slurm_nvl.model.errors import HostlistError, SlurmError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.settings import DaemonSettings
from slurm_nvl.model.snapshot import Job, Node, Reservation, Reservations
from slurm_nvl.slurm import output
from slurm_nvl.slurm.commands import CommandBackend
from slurm_nvl.slurm.pyslurm_worker import Worker, command_line
from slurm_nvl.slurm.reservations import Listed, told_apart

_Item = TypeVar("_Item")
_Rows = list[list[str]]

# A new worker reads slurm.conf anew, and notices an upgrade of Slurm.
_WORKER_LIFE = 600  # seconds

# For each kind of `scontrol update`: the worker's method, and pyslurm's name for each field.
_UPDATES = {
    "NodeName": ("update_node", {"State": "state", "Reason": "reason", "Comment": "comment"}),
    "ReservationName": (
        "update_reservation",
        {"Nodes": "nodes", "Comment": "comment", "EndTime": "end_time"},
    ),
    "JobId": (
        "update_job",
        {
            "AdminComment": "admin_comment",
            "Comment": "comment",
            "ReservationName": "reservations",
            "StartTime": "begin_time",
            "Priority": "priority",
            "TimeLimit": "time_limit",
            "TimeMin": "time_limit_min",
        },
    ),
}


class PyslurmBackend(CommandBackend):
    def __init__(self, timeout: float = DaemonSettings.command_timeout) -> None:
        super().__init__(timeout)
        self._lock = threading.RLock()
        self._worker: Worker | None = None
        # As the worker last sent them. It sends only the records that have changed.
        self._known_nodes: dict[str, Node] = {}
        self._known_jobs: dict[str, Job] = {}

    def require_usable(self) -> str:
        """Return pyslurm's version, or raise SlurmError with the fix. Needs no controller."""
        with self._lock:
            return self._running_worker().version

    def nodes(self, *options: str) -> dict[str, Node]:
        if options:
            return super().nodes(*options)
        return self._read_changes("changed_nodes", self._known_nodes, _node)

    def jobs(self, *options: str) -> dict[str, Job]:
        # pyslurm's call for one job also fetches its steps, which can wait for a dead node.
        if options:
            return super().jobs(*options)
        return self._read_changes("changed_jobs", self._known_jobs, _job)

    def reservations(self) -> Reservations:
        try:
            return told_apart(map(_listed, self._ask("reservations")))
        except (ValueError, HostlistError) as error:
            raise SlurmError(f"cannot read what pyslurm gave: {error}") from None

    def control(self, *words: str, **fields: object) -> None:
        if call := _call_for(words, {name: str(value) for name, value in fields.items()}):
            self._ask(*call)
        else:
            super().control(*words, **fields)

    def release(self, job: Job) -> None:
        if job.array_task or job.het_leader:
            super().release(job)
        else:
            self._ask("release", job.id)

    def _read_changes(
        self, method: str, known: dict[str, _Item], parse: Callable[[_Rows], _Item]
    ) -> dict[str, _Item]:
        with self._lock:
            worker = self._running_worker()
            changed = worker.ask(method, (), self._timeout)
            try:
                for key, rows in changed.items():
                    if rows:
                        known[key] = parse(rows)
                    else:
                        known.pop(key, None)
            except (ValueError, KeyError, HostlistError) as error:
                worker.end()  # it would not send these records again
                raise SlurmError(f"cannot read what pyslurm gave: {error}") from None
            return dict(known)

    def _ask(self, method: str, *arguments: object) -> Any:
        with self._lock:
            return self._running_worker().ask(method, arguments, self._timeout)

    def _running_worker(self) -> Worker:
        if self._worker and time.monotonic() > self._worker.started + _WORKER_LIFE:
            self._worker.end()
        if not (self._worker and self._worker.running):
            self._known_nodes.clear()
            self._known_jobs.clear()
            self._worker = Worker(self._worker_command(), self._environment)
        return self._worker

    def _worker_command(self) -> list[str]:
        return command_line()


def _call_for(words: tuple[str, ...], fields: Mapping[str, str]) -> tuple[Any, ...] | None:
    """Return the worker's method and arguments, if pyslurm can do exactly what scontrol would."""
    # pyslurm cannot send an empty text, or bytes that are not UTF-8.
    if not all(text and text.isprintable() for text in (*words, *fields.values())):
        return None
    match words, list(fields):
        case ("update",), [kind, *names] if kind in _UPDATES:
            method, attributes = _UPDATES[kind]
            # It has no name for one task of an array, or one component of a heterogeneous job.
            has_a_name = kind != "JobId" or fields[kind].isdigit()
            if has_a_name and names and attributes.keys() >= set(names):
                return method, fields[kind], {attributes[name]: fields[name] for name in names}
        case ("delete",), ["ReservationName"]:
            return "delete_reservation", fields["ReservationName"]
        case ("notify", job_id, message), []:
            return "notify", job_id, message
        case ("reconfigure",), []:
            return ("reconfigure",)
    return None


def _node(rows: _Rows) -> Node:
    each = (output.node(output.row_of(cells, output.NODE_FIELDS)) for cells in rows)
    (node,) = output.by_name(each).values()
    return node


def _job(rows: _Rows) -> Job:
    each = (output.job(output.row_of(cells, output.JOB_FIELDS)) for cells in rows)
    (job,) = output.by_id(each).values()
    return job


def _listed(told: Mapping[str, Any]) -> Listed:
    nodes, kind = frozenset(expand(told["nodes"])), (told["maintenance"], told["whole_nodes"])
    reservation = Reservation(told["name"], nodes, told["start"], told["end"], *kind)
    return Listed(reservation, told["users"], told["overlap"], told["comment"])
