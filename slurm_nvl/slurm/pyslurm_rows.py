"""pyslurm's records, as the rows that squeue and sinfo would print for them.

So one parser, in output.py, makes the model's types for both back ends.
"""

from __future__ import annotations

import itertools
import pwd
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import TypeVar, cast

from slurm_nvl.model.spans import YEAR
from slurm_nvl.slurm.output import JOB_FIELDS, MOST_LATER_TASKS, NODE_FIELDS
from slurm_nvl.slurm.pyslurm_api import JobRecord, NodeRecord

_Record = TypeVar("_Record")


def with_values(records: Iterable[_Record], kind: type) -> Iterator[tuple[_Record, object]]:
    """Yield each record with its values for the fields of `kind`, which show if it has changed."""
    values = attrgetter(*kind.__annotations__)
    for record in records:
        try:
            found = values(record)
        except UnicodeDecodeError:
            record = cast(_Record, _with_any_bytes(record, kind))
            found = values(record)
        yield record, found


def _with_any_bytes(record: object, kind: type) -> SimpleNamespace:
    """Copy a record with text that is not UTF-8, which pyslurm rejects and any user can write."""
    copy = SimpleNamespace()
    for name, annotation in kind.__annotations__.items():
        try:
            value = getattr(record, name)
        except UnicodeDecodeError as error:
            text = error.object.decode(errors="surrogateescape")
            value = text.split(",") if annotation == "list[str]" else text
        setattr(copy, name, value)
    return copy


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def has_no_end(job: JobRecord, now: float) -> bool:
    """Whether the job's end is the year ahead that stands for no time limit. squeue hides that."""
    return job.time_limit is None and (job.end_time or 0) > now


def job_rows(job: JobRecord, user: str, now: float) -> list[list[str]]:
    """Return squeue's rows for a job: several if it stands for an array's waiting tasks."""
    cells: dict[str, str | int | None] = {
        "JobID": job.id,
        "ArrayJobID": job.array_id,
        "HetJobID": job.heterogeneous_id,
        "State": job.state,
        "Reason": job.state_reason,
        "UserName": user,
        "Partition": job.partition,
        "QOS": job.qos,
        "Reservation": job.reservation,
        "NodeList": job.allocated_nodes,
        "NumNodes": job.num_nodes,
        "ExcNodes": job.excluded_nodes,
        # pyslurm has None and a word for the two highest numbers.
        "PriorityLong": job.priority if isinstance(job.priority, int) else 0xFFFFFFFE,
        "BatchFlag": int(job.is_batch_job),
        "Requeue": int(job.is_requeueable),
        "SubmitTime": job.submit_time,
        "TimeLimit": "UNLIMITED" if job.time_limit is None else _clock(job.time_limit),
        "ReqNodes": job.required_nodes,
        "admin_comment": job.admin_comment,
        "exit_code": job.exit_code,
        "RestartCnt": job.requeue_count,
        "StartTime": job.start_time,
        "Feature": ",".join(job.constraints),
        "Name": job.name,
        "Account": job.account,
        "Licenses": ",".join(job.licenses),
        "Dependency": job.dependencies,
        "EligibleTime": job.eligible_time,
        "EndTime": None if has_no_end(job, now) else job.end_time,
        "Deadline": job.deadline,
        "MinTime": _clock(job.time_limit_min or 0),
        "BatchHost": (job.batch_host if job.is_batch_job else job.submit_host) or "n/a",
        "PreemptTime": job.preempt_time,
        "Comment": job.comment,
    }
    tasks = itertools.islice(_array_tasks(job), 1 + MOST_LATER_TASKS)
    return [_in_order(cells | {"ArrayTaskID": task}, JOB_FIELDS) for task in tasks]


def _array_tasks(job: JobRecord) -> Iterator[int | None]:
    """Yield the ids of the array's tasks that a record stands for, or one None for no array."""
    # Slurm cuts a long list short, with dots and perhaps in the middle of a number.
    waiting = re.sub(r",[^,]*[.]{3}$", "", job.array_tasks_waiting or "")
    if not waiting:
        yield (job.array_task_id or 0) if job.array_id else None
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", waiting):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _clock(minutes: int) -> str:
    return "INVALID" if minutes * 60 > YEAR else f"{minutes}:00"


def node_rows(node: NodeRecord) -> list[list[str]]:
    """Return sinfo's rows for a node, one for each of its partitions."""
    cells: dict[str, str | int | None] = {
        "NodeList": node.name,
        "StateComplete": _state(node),
        "Reason": node.reason,
        "TimeStamp": node.reason_time,
        "Comment": node.comment,
        "features_act": ",".join(node.active_features),
        "Weight": node.weight or 0,
    }
    return [_in_order(cells | {"PartitionName": name}, NODE_FIELDS) for name in node.partitions]


def _state(node: NodeRecord) -> str:
    """Return sinfo's state, which is MIXED if the node's jobs have no CPU, as when suspended."""
    if node.allocated_tres and not node.allocated_cpus:
        return "+".join(["MIXED", *node.state.split("+")[1:]])
    return node.state


def _in_order(cells: dict[str, str | int | None], fields: tuple[str, ...]) -> list[str]:
    return ["" if cells[name] is None else str(cells[name]) for name in fields]
