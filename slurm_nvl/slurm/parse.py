"""The output of Slurm's commands, as the core's types.

Fixed formats are read rather than JSON: they are a hundredth of the size, and the JSON of a
reservation lacks its comment.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

from slurm_nvl.core.errors import HostlistError
from slurm_nvl.core.fence import Fence, read_fence
from slurm_nvl.core.hostlist import expand
from slurm_nvl.core.marks import Marks
from slurm_nvl.core.racks import Rack, Topology
from slurm_nvl.core.snapshot import PAUSE, SPARES, UNREADABLE, Job, Node, Reservation, Reservations

NODE_FIELDS = (
    *("NodeList", "StateComplete", "PartitionName", "Reason", "TimeStamp", "Comment"),
    "features_act",
)
JOB_FIELDS = (
    *("JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "State", "Reason", "UserName"),
    *("Partition", "QOS", "Reservation", "NodeList", "NumNodes", "ExcNodes", "PriorityLong"),
    *("BatchFlag", "Requeue", "SubmitTime", "TimeLimit", "ReqNodes", "admin_comment"),
    *("exit_code", "RestartCnt", "StartTime", "Feature"),
)

Row = Mapping[str, str]


def rows(text: str, fields: tuple[str, ...], delimiter: str) -> list[Row]:
    """Records whose every field ends with the delimiter. A field may hold line breaks."""
    *cells, rest = text.split(delimiter)
    if rest.strip() or len(cells) % len(fields):
        raise ValueError(f"{len(cells)} values for {len(fields)} columns")
    cells = ["" if cell in ("(null)", "N/A") else cell for cell in map(str.strip, cells)]
    starts = range(0, len(cells), len(fields))
    return [dict(zip(fields, cells[at : at + len(fields)], strict=True)) for at in starts]


def nodes(found: Iterable[Row]) -> dict[str, Node]:
    """sinfo gives a node once for each of its partitions."""
    result: dict[str, Node] = {}
    for row in found:
        name = row["NodeList"]
        earlier = result[name].partitions if name in result else frozenset()
        result[name] = Node(
            name,
            frozenset(row["StateComplete"].lower().split("+")),
            earlier | {row["PartitionName"]},
            "" if row["Reason"] == "none" else row["Reason"],
            row["Comment"],
            _leading_number(row["TimeStamp"]),
            frozenset(filter(None, row.get("features_act", "").split(","))),
        )
    return result


def jobs(found: Iterable[Row]) -> dict[str, Job]:
    """An array's waiting tasks share one id, and the first stands for them all."""
    result: dict[str, Job] = {}
    for row in found:
        if row["JobID"] not in result:
            result[row["JobID"]] = _job(row)
    return result


def _job(row: Row) -> Job:
    task = row["ArrayTaskID"]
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
        required=_asked(row["ReqNodes"]),
        excluded=_asked(row["ExcNodes"]),
        array_task=f"{row['ArrayJobID']}_{task}" if task.isdigit() else "",
        het_leader=row["HetJobID"].lstrip("0"),
        marks=Marks.parse(row["admin_comment"]),
        troubled=bool((row["exit_code"] + row["RestartCnt"]).strip("0:")),
        started=_leading_number(row.get("StartTime", "")),
        constraint=row.get("Feature", ""),
    )


def _asked(listed: str) -> frozenset[str]:
    """The owner's own words, which must not make every other job unreadable."""
    try:
        return frozenset(expand(listed))
    except HostlistError:
        return frozenset({UNREADABLE})


def _leading_number(text: str) -> int:
    found = re.match("[0-9]+", text)
    return int(found[0]) if found else 0


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not found:
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def topology(text: str) -> Topology:
    """Larger blocks are listed too, under another key, and give only their size."""
    found = re.findall(r"^BlockName=(\S+) BlockIndex=\d+(?: Nodes=([^\s(]*))?", text, re.M)
    sizes = {int(size) for size in re.findall(r" BlockSize=(\d+)", text)}
    return Topology(tuple(Rack(name, expand(listed)) for name, listed in found), (*sorted(sizes),))


def reservations(text: str) -> Reservations:
    spares = pause = None
    fences: dict[str, Fence] = {}
    moves: dict[str, Fence] = {}
    foreign: dict[str, Reservation] = {}
    for name, rest in re.findall(r"^ReservationName=(.*?) (StartTime=\d+ .*)", text, re.M):
        rest, _, comment = rest.partition(" Comment=")
        values = dict(re.findall(r"(\w+)=(?:\(null\)|(\S*))", rest)[::-1])
        members, flags = frozenset(expand(values["Nodes"])), values["Flags"].split(",")
        start, end = int(values["StartTime"]), int(values["EndTime"])
        fence = read_fence(name, values["Users"], members, end, "OVERLAP" in flags, comment.strip())
        if fence:
            (moves if fence.serves else fences)[fence.job] = fence
        elif name == PAUSE:
            pause = comment.strip()
        elif name == SPARES:
            spares = Reservation(name, members, start, end)
        else:
            foreign[name] = Reservation(name, members, start, end, "MAINT" in flags)
    return Reservations(spares, fences, foreign, pause, moves)
