"""The output of Slurm's commands, as the model's types.

Fixed formats are read rather than JSON: they are a hundredth of the size, and the JSON of a
reservation lacks its comment.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Generic, TypeVar

from slurm_nvl.model.errors import HostlistError
from slurm_nvl.model.hostlist import count_of, expand
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Death, JobRequest, read_comment
from slurm_nvl.model.racks import Rack, Topology
from slurm_nvl.model.snapshot import UNREADABLE, Job, Node, Reservation, Reservations
from slurm_nvl.model.spans import read_clock
from slurm_nvl.model.swaps import JobStep
from slurm_nvl.slurm.reservations import Listed, told_apart

NODE_FIELDS = (
    *("NodeList", "StateComplete", "PartitionName", "Reason", "TimeStamp", "Comment"),
    *("features_act", "Weight"),
)
JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "State", "Reason", "UserName"),
    *("Partition", "QOS", "Reservation", "NodeList", "NumNodes", "ExcNodes", "PriorityLong"),
    *("BatchFlag", "Requeue", "SubmitTime", "TimeLimit", "ReqNodes", "admin_comment"),
    *("exit_code", "RestartCnt", "StartTime", "Feature", "Name", "Account", "Licenses"),
    *("Dependency", "EligibleTime", "EndTime", "Deadline", "MinTime", "BatchHost", "PreemptTime"),
    "Comment",
)
STEP_FIELDS = ("StepID", "StepName", "Nodes")
MOST_LATER_TASKS = 256  # of an array that waits. 128 racks have so many spares to lend

Row = Mapping[str, str]
_Item = TypeVar("_Item")
_UNSET = {"(null)": "", "N/A": ""}
_marks = lru_cache(maxsize=4096)(Marks.parse)


def row_of(cells: list[str], fields: tuple[str, ...]) -> Row:
    if len(cells) != len(fields):
        raise ValueError(f"{len(cells)} values for {len(fields)} columns")
    cells = list(map(str.strip, cells))
    return dict(zip(fields, map(_UNSET.get, cells, cells), strict=True))


class RecordReader(Generic[_Item]):
    """Reads one command's output again and again. Few records change, and only those are parsed."""

    def __init__(self, fields: tuple[str, ...], parse: Callable[[Row], _Item]) -> None:
        self._fields, self._parse, self._known = fields, parse, dict[str, _Item]()

    def read(self, run: Callable[[str], str]) -> list[_Item]:
        """Return a parsed item for each record. `run` returns the output for a --Format."""
        # The separators are new each time, so that no user's text can contain them.
        between, after = (f"|{os.urandom(6).hex()}|" for _ in range(2))
        columns = f":{between},".join(self._fields) + f":{after}"
        *records, rest = run(columns).replace(between, "\0").split(after)
        if rest.strip():
            raise ValueError("its last record is cut short")
        known = self._known
        self._known = {text: known.get(text) or self._item(text) for text in records}
        return list(self._known.values())

    def _item(self, record: str) -> _Item:
        return self._parse(row_of(record.split("\0"), self._fields))


def by_name(found: Iterable[Node]) -> dict[str, Node]:
    """Return the nodes by name, merging the rows that sinfo prints for each partition."""
    result: dict[str, Node] = {}
    for each in found:
        if earlier := result.get(each.name):
            each = replace(each, partitions=earlier.partitions | each.partitions)
        result[each.name] = each
    return result


def node(row: Row) -> Node:
    return Node(
        row["NodeList"],
        frozenset(row["StateComplete"].lower().split("+")),
        frozenset({row["PartitionName"]}),
        "" if row["Reason"] == "none" else row["Reason"],
        row["Comment"],
        _leading_number(row["TimeStamp"]),
        frozenset(filter(None, row.get("features_act", "").split(","))),
        int(row.get("Weight", 1)),
    )


def by_id(found: Iterable[Job]) -> dict[str, Job]:
    """Return the jobs by id. An array's waiting tasks share one, and the first stands for all."""
    result: dict[str, Job] = {}
    later: dict[str, list[str]] = {}
    for each in found:
        if result.setdefault(each.id, each) is not each and each.array_task:
            later.setdefault(each.id, []).append(each.array_task)
    for number, tasks in later.items():
        result[number] = replace(result[number], later_tasks=tuple(tasks[:MOST_LATER_TASKS]))
    return result


def job(row: Row) -> Job:
    task, started = row["ArrayTaskID"], _leading_number(row.get("StartTime", ""))
    tag, own_comment = read_comment(row.get("Comment", ""))
    tag = tag if tag and tag.run == started else None
    return Job(
        id=str(int(row["JobID"])),
        state=row["State"],
        user=row["UserName"],
        partitions=tuple(row["Partition"].split(",")),
        nodes=frozenset(expand(row["NodeList"])),
        size=_leading_number(row["NumNodes"]),
        priority=int(row["PriorityLong"]),
        reason=row["Reason"],
        qos=row["QOS"],
        reservation=row["Reservation"],
        batch=row["BatchFlag"] != "0",
        requeue=row["Requeue"] != "0",
        submitted=_leading_number(row["SubmitTime"]),
        time_limit=_seconds(row["TimeLimit"]),
        required=_user_nodes(row["ReqNodes"]),
        excluded=_user_nodes(row["ExcNodes"]),
        array_task=f"{row['ArrayJobID']}_{task}" if task.isdigit() else "",
        het_leader=row["HetJobID"].lstrip("0"),
        marks=_marks(row["admin_comment"]),
        troubled=bool((row["exit_code"] + row["RestartCnt"]).strip("0:")),
        started=started,
        constraint=row.get("Feature", ""),
        name=row.get("Name", ""),
        account=row.get("Account", ""),
        licenses=row.get("Licenses", ""),
        dependency=row.get("Dependency", ""),
        eligible=_leading_number(row.get("EligibleTime", "")),
        finished=_leading_number(row.get("EndTime", "")),
        deadline=_leading_number(row.get("Deadline", "")),
        least_time=_seconds(row.get("MinTime", "0:00")),
        batch_host=row.get("BatchHost", ""),
        preempted=bool(_leading_number(row.get("PreemptTime", ""))),
        died=tag.what if isinstance(tag, Death) else None,
        request=tag if isinstance(tag, JobRequest) else None,
        own_comment=own_comment,
    )


def steps(rows: Iterable[Row], of: Job) -> tuple[JobStep, ...]:
    """Return the job's numbered steps in order. Batch, extern and interactive ones have names."""
    found = []
    for row in rows:
        job_name, _, number = row["StepID"].rpartition(".")
        if number.isdigit() and job_name in (of.id, of.handle):
            found.append(JobStep(int(number), row["StepName"], frozenset(expand(row["Nodes"]))))
    return tuple(sorted(found, key=lambda step: step.number))


def shown_steps(text: str, of: Job) -> tuple[JobStep, ...]:
    """Parse 'scontrol show step'. A name can imitate further steps, which must do no harm."""
    pattern = r"^StepId=(\S+\.[0-9]{1,10}) .*? NodeList=(\S+) .*? Name=((?s:.*?)) Network="
    rows = []
    for step, nodes, name in re.findall(pattern, text, re.M):
        with contextlib.suppress(HostlistError, ValueError):
            if count_of(nodes) <= len(of.ran_on) and expand(nodes):
                rows.append(dict(zip(STEP_FIELDS, (step, name, nodes), strict=True)))
    return steps(rows, of)


@lru_cache(maxsize=4096)
def _user_nodes(listed: str) -> frozenset[str]:
    """Expand a node list that a user wrote. A bad one must not make every job unreadable."""
    try:
        return frozenset(expand(listed))
    except HostlistError:
        return frozenset({UNREADABLE})


@lru_cache(maxsize=4096)
def _leading_number(text: str) -> int:
    found = re.match("[0-9]+", text)
    return int(found[0]) if found else 0


@lru_cache(maxsize=4096)
def _seconds(text: str) -> float:
    return math.inf if (seconds := read_clock(text)) is None else seconds


def topology(text: str) -> Topology:
    """Parse 'scontrol show topology'. Larger blocks, under another key, give only their size."""
    found = re.findall(r"^BlockName=(\S+) BlockIndex=\d+(?: Nodes=([^\s(]*))?", text, re.M)
    sizes = {int(size) for size in re.findall(r" BlockSize=(\d+)", text)}
    return Topology(tuple(Rack(name, expand(listed)) for name, listed in found), (*sorted(sizes),))


def reservations(text: str) -> Reservations:
    found = re.findall(r"^ReservationName=(.*?) (StartTime=\d+ .*)", text, re.M)
    return told_apart(_reservation(name, rest) for name, rest in found)


def _reservation(name: str, text: str) -> Listed:
    fields, _, comment = text.partition(" Comment=")
    values = dict(re.findall(r"(\w+)=(?:\(null\)|(\S*))", fields)[::-1])
    nodes, flags = frozenset(expand(values["Nodes"])), values["Flags"].split(",")
    start, end = int(values["StartTime"]), int(values["EndTime"])
    reservation = Reservation(name, nodes, start, end, "MAINT" in flags, "CoreIDs" not in values)
    return Listed(reservation, values["Users"], "OVERLAP" in flags, comment.strip())
