"""A site's faults: sacctmgr's events, our journal, a CSV, or the InfiniteHBD trace."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from slurm_nvl.daemon.journal import is_journal, node_events, read_steps
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError, HostlistError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.spans import DAY, HOUR, MINUTE
from slurm_nvl.simulator.faults import FaultLog, Outage, merged
from slurm_nvl.simulator.tables import MAX_BYTES, check_times, duration, moment, table_in, values_of

SACCTMGR = "sacctmgr -P show event start=2020-01-01"
INFINITE_HBD = (
    "the InfiniteHBD trace (Shou and others, SIGCOMM 2025), whose servers are not NVL72 trays and "
    "which names no racks"
)

_NODE = ("nodename", "node", "hostname", "host", "nodes", "nodeid")
_START = ("timestart", "start", "starttime", "from")
_END = ("timeend", "end", "endtime", "until", "to")
_UNITS = {"duration": 1, "seconds": 1, "minutes": MINUTE, "hours": HOUR, "days": DAY}
_NO_FAULT = re.compile("FUTURE|POWER", re.I)


def read_faults(path: Path) -> FaultLog:
    """An outage with no end lasts until the log's last moment."""
    credit = ""
    if is_journal(path):
        steps = read_steps(path)
        outages = _paired(node_events(steps), nested=False)
        moments = [step.at for step in steps]
    else:
        text = read_text(path, MAX_BYTES)
        if re.match(r"\s*\[\s*[{\]]", text):
            outages, moments, credit = _trace(path, text), [], INFINITE_HBD
        else:
            outages, moments = _table(path, text), []
    moments += [at for outage in outages for at in outage[1:] if at < math.inf]
    if not outages or min(moments) == max(moments):
        raise FileError(path, "it has no fault that lasts any time: give a longer history")
    end = max(moments)
    check_times(path, min(moments), end)
    closed = (outage._replace(end=min(outage.end, end)) for outage in outages)
    return FaultLog(merged(closed), min(moments), end, credit)


def _table(path: Path, text: str) -> list[Outage]:
    table = table_in(path, text, _NODE, _START, (*_END, *_UNITS))
    if table is None:
        raise FileError(
            path,
            "it is no list of faults: give a table with the columns node, start and end, the "
            f"output of '{SACCTMGR}', or journal.sqlite",
        )
    unit = next((name for name in _UNITS if table.column(name) is not None), "duration")
    found = [table.column(*names) for names in (_NODE, _START, _END, [unit], ["state"])]
    outages = []
    for line, cells in table.rows():
        names, begun, ended, lasted, state = (cells[-1 if at is None else at] for at in found)
        with values_of(path, line):
            start, end = moment(begun), moment(ended)
            if start is None:
                raise ValueError("this row has no start: add one, or remove the row")
            if end is None:
                length = duration(lasted, _UNITS[unit]) if found[2] is None or not ended else None
                end = start + (math.inf if length is None else length)
            if end < start:
                raise ValueError("this fault ends before it starts: swap the times")
            if not _NO_FAULT.search(state):
                outages += [Outage(node, start, end) for node in _nodes(names)]
    return outages


def _nodes(listed: str) -> tuple[str, ...]:
    if listed.endswith("+"):
        raise ValueError(f"sacctmgr has cut the name {listed[:40]!r} short: run '{SACCTMGR}'")
    try:
        return expand(listed)
    except HostlistError as error:
        raise ValueError(str(error)) from None


def _trace(path: Path, text: str) -> list[Outage]:
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        raise FileError(path, "this is not valid JSON: fetch the file again", line) from None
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
    return _paired(sorted(events, key=lambda event: (event[0], not event[2])), nested=True)


def _paired(events: Iterable[tuple[float, str, bool]], nested: bool) -> list[Outage]:
    """If faults are nested, a node is out until each that began has ended."""
    since: dict[str, float] = {}
    depth, outages = Counter[str](), []
    for at, node, begins in events:
        depth[node] = max(0, depth[node] + (1 if begins else -1)) if nested else begins
        if depth[node]:
            since.setdefault(node, at)
        elif node in since:
            outages.append(Outage(node, since.pop(node), at))
    return outages + [Outage(node, start, math.inf) for node, start in since.items()]
