"""A site's faults: sacctmgr's events, our journal, a CSV, or the InfiniteHBD trace."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from slurm_nvl.daemon.journal import is_journal, node_events, read_steps
from slurm_nvl.files import jsontext
from slurm_nvl.files.text import read_text, undecorated
from slurm_nvl.model.errors import FileError, HostlistError
from slurm_nvl.model.hostlist import brief, expand
from slurm_nvl.model.spans import DAY, HOUR, MINUTE
from slurm_nvl.simulator.faults import FaultLog, Outage, merged
from slurm_nvl.simulator.node_events import why_no_fault
from slurm_nvl.simulator.tables import (
    MAX_BYTES,
    Remarks,
    Times,
    check_not_days,
    duration,
    table_in,
    values_of,
)

SACCTMGR = "sacctmgr -P show event start=2020-01-01"
INFINITE_HBD = (
    "the InfiniteHBD trace (Shou and others, SIGCOMM 2025), whose servers are not NVL72 trays and "
    "which names no racks"
)

_NODE = ("nodename", "node", "hostname", "host", "nodes", "nodeid")
_START = ("timestart", "start", "starttime", "from")
_END = ("timeend", "end", "endtime", "until", "to")
_UNITS = {"duration": 1, "seconds": 1, "minutes": MINUTE, "hours": HOUR, "days": DAY}


def read_faults(path: Path) -> FaultLog:
    """Read a log of faults. An outage with no end lasts until the log's last moment."""
    credit, notes = "", list[str]()
    if is_journal(path):
        steps = read_steps(path)
        outages = _paired(node_events(steps), nested=False)
        moments = [step.at for step in steps]
    else:
        text = undecorated(read_text(path, MAX_BYTES))
        if jsontext.LIST.match(text):
            outages, moments, credit = _trace(path, text, notes), [], INFINITE_HBD
        else:
            outages, moments = _table(path, text, notes), []
    moments += [at for outage in outages for at in outage[1:] if at < math.inf]
    if not outages or min(moments) == max(moments):
        problem = "it has no fault that lasts any time: give a longer history"
        raise FileError(path, "; ".join([problem, *notes]))
    if unended := {outage.node for outage in outages if outage.end == math.inf}:
        notes.append(f"faults with no end last until the log does, on {brief(unended)}")
    end = max(moments)
    closed = (outage._replace(end=min(outage.end, end)) for outage in outages)
    return FaultLog(merged(closed), min(moments), end, credit, notes)


def _table(path: Path, text: str, notes: list[str]) -> list[Outage]:
    table = table_in(path, text, _NODE, _START, (*_END, *_UNITS))
    if table is None:
        raise FileError(
            path,
            "it is no list of faults: give a table with the columns node, start and end, the "
            f"output of '{SACCTMGR}', or journal.sqlite",
        )
    unit = next((name for name in _UNITS if table.column(name) is not None), "duration")
    headings = (_NODE, _START, _END, [unit], ["state"], ["reason"])
    found = [table.column(*names) for names in headings]
    from_slurm = table.column("timestart") is not None
    if from_slurm and table.column("state") is None and table.column("reason") is None:
        notes.append("it has no column State, so nodes that were only powered down count as faults")
    outages, times, remarks = [], Times(table), Remarks()
    for line, cells in table.rows():
        names, begun, ended, lasted, state, reason = (
            cells[-1 if at is None else at] for at in found
        )
        with values_of(path, line):
            start, end = times.moment(begun), times.moment(ended)
            if start is None:
                raise ValueError("this row has no start: add one, or remove the row")
            if end is None:
                length = None if ended else _length(lasted, unit, times)
                end = start + (math.inf if length is None else length)
            if end < start:
                raise ValueError("this fault ends before it starts: swap the times")
            if not names:
                if state or not from_slurm:  # else it is an event of the whole cluster
                    remarks.add("left out, as naming no node", line)
            elif why := why_no_fault(state, reason):
                remarks.add(f"left out, as {why}", line)
            else:
                outages += [Outage(node, start, end) for node in _nodes(names)]
    times.check()
    notes += [*table.notes, *remarks.in_words()]
    return outages


def _length(text: str, heading: str, times: Times) -> float | None:
    if re.fullmatch("[0-9]+:[0-9]+", text) and heading not in ("minutes", "seconds"):
        # Slurm means minutes and seconds by it, and a spreadsheet hours and minutes.
        raise ValueError(f"{text[:40]!r} is ambiguous: write hours:minutes:seconds")
    if heading == "duration":
        check_not_days(text)
    return duration(text, _UNITS[heading], times.point_may_group)


def _nodes(listed: str) -> tuple[str, ...]:
    if listed.endswith("+"):
        raise ValueError(f"sacctmgr has cut the name {listed[:40]!r} short: run '{SACCTMGR}'")
    try:
        return expand(listed)
    except HostlistError as error:
        raise ValueError(str(error)) from None


def _trace(path: Path, text: str, notes: list[str]) -> list[Outage]:
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError):
            raise jsontext.refusal(path, error) from None
        raise FileError(path, "this is not valid JSON: fetch the file again") from None
    events = []
    for number, record in enumerate(records, 1):
        try:
            at = float(record["event_time"]) * DAY
            begins = {"fault_start": True, "fault_end": False}[record["event_type"]]
            if not 0 <= at < 1e12:
                raise ValueError
            events.append((at, str(record["node_id"]), begins))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise FileError(
                path,
                f"record {number} needs a node_id, an event_time in days, and an event_type of "
                "fault_start or fault_end",
            ) from None
    events.sort(key=lambda event: (event[0], not event[2]))
    depth, unbegun = Counter[str](), set()
    for _, node, begins in events:
        if not begins and not depth[node]:
            unbegun.add(node)
        else:
            depth[node] += 1 if begins else -1
    if unbegun:
        notes.append(f"left out faults that end but never start, on {brief(unbegun)}")
    return _paired(events, nested=True)


def _paired(events: Iterable[tuple[float, str, bool]], nested: bool) -> list[Outage]:
    """Pair starts with ends as outages. If `nested`, a node is out until every fault has ended."""
    since: dict[str, float] = {}
    depth, outages = Counter[str](), []
    for at, node, begins in events:
        depth[node] = max(0, depth[node] + (1 if begins else -1)) if nested else begins
        if depth[node]:
            since.setdefault(node, at)
        elif node in since:
            outages.append(Outage(node, since.pop(node), at))
    return outages + [Outage(node, start, math.inf) for node, start in since.items()]
