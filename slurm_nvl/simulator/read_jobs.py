"""A site's jobs, from what sacct prints."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from slurm_nvl.files.text import read_text
from slurm_nvl.inventory.table import Table
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import Config
from slurm_nvl.simulator.jobs import JobLog, Work
from slurm_nvl.simulator.numbers import number
from slurm_nvl.simulator.tables import (
    MAX_BYTES,
    UNSET,
    Remarks,
    Times,
    check_not_days,
    duration,
    table_in,
    values_of,
)

SACCT = (
    "sacct -aXDP -S now-90days "
    "-o JobID,Partition,Submit,Eligible,Elapsed,Timelimit,NNodes,AdminComment"
)

_SUBMIT, _NODES = ("submit", "eligible"), ("nnodes", "allocnodes", "nodes")
_RUNTIME = ("elapsed", "elapsedraw", "runtime", "end")
_HEADINGS = {
    "id": ("jobid", "jobidraw"),
    "nodes": _NODES,
    "elapsed": ("elapsed", "elapsedraw"),
    "limit": ("timelimit", "timelimitraw"),
    **{name: (name,) for name in ("submit", "eligible", "start", "end", "runtime")},
    **{name: (name,) for name in ("cluster", "partition", "admincomment")},
}
_ID_AS_NUMBER = re.compile(r"[0-9,]+\.0+|[0-9]{1,3}(\.[0-9]{3})+")
_STEP = "left out, as a step of a job"

_Row = dict[str, str]


def read_jobs(path: Path, config: Config) -> JobLog:
    """Read sacct's jobs, joining a requeued job's runs. Steps and jobs never run are left out."""
    table = table_in(path, read_text(path, MAX_BYTES), _SUBMIT, _NODES, _RUNTIME)
    if table is None:
        problem = f"it has no columns Submit, NNodes and Elapsed: save the output of '{SACCT}'"
        raise FileError(path, problem)
    jobs: dict[tuple[str, str], Work] = {}
    runs: set[tuple[object, ...]] = set()
    times, remarks, skipped = Times(table), Remarks(), 0
    for line, row in _job_rows(table, remarks):
        with values_of(path, line):
            work = _work(row, config, times)
        key = row["cluster"], row["id"] or f"line {line}"
        if isinstance(work, str):
            skipped += 1
            remarks.add(f"left out, as {work}", line)
        elif (run := (key, work, row["start"], row["end"])) in runs:
            remarks.add("left out, as a repeat of an earlier row", line)
        else:
            runs.add(run)
            jobs[key] = _joined(jobs[key], work) if key in jobs else work
            if row["admincomment"].endswith("+"):
                remarks.add("AdminComment is cut short, so groups may be lost (use sacct -P)", line)
    times.check()
    notes = [*table.notes, *remarks.in_words()]
    if not jobs:
        why = "; ".join(notes) or "give sacct an earlier -S"
        raise FileError(path, f"no job in it ran in a managed partition: {why}")
    ordered = sorted(jobs.values(), key=lambda job: job.submit)
    start = ordered[0].submit
    shifted = [replace(job, submit=job.submit - start) for job in ordered]
    return JobLog(shifted, start, skipped, notes)


def _joined(earlier: Work, later: Work) -> Work:
    runtime, submit = earlier.runtime + later.runtime, min(earlier.submit, later.submit)
    return replace(later, submit=submit, runtime=runtime, limit=max(later.limit, runtime))


def _job_rows(table: Table, remarks: Remarks) -> Iterator[tuple[int, _Row]]:
    """Yield the rows that are not steps, with their line numbers.

    `7.0` is the first step of job 7, or else job 7 as a spreadsheet or pandas writes it. A step has
    no partition and no time limit, and comes with a row for its job.
    """
    found = {name: table.column(*names) for name, names in _HEADINGS.items()}
    columns = {name: -1 if column is None else column for name, column in found.items()}
    steps_show = found["partition"] is not None or found["limit"] is not None
    plain: set[str] = set()
    doubtful: list[tuple[int, _Row]] = []
    for line, cells in table.rows():
        row = {name: cells[column] for name, column in columns.items()}
        with values_of(table.path, line):
            row["id"] = _without_exponent(row["id"])
        may_be_job = row["partition"] or row["limit"] or not steps_show
        if "." not in row["id"]:
            plain.add(row["id"])
            yield line, row
        elif may_be_job and _ID_AS_NUMBER.fullmatch(row["id"]):
            doubtful.append((line, row))
        else:
            remarks.add(_STEP, line)
    taken: set[str] = set()
    for line, row in doubtful:
        if row["id"].removesuffix(".0") in plain:
            remarks.add(_STEP, line)
        elif row["id"] in taken and not steps_show:
            problem = f"{row['id'][:40]} is here twice, and may be a job or its step"
            raise FileError(table.path, f"{problem}: save the output of '{SACCT}'", line)
        else:
            taken.add(row["id"])
            yield line, row


def _without_exponent(job: str) -> str:
    if "e" not in job.lower() or (value := number(job)) is None:
        return job
    if int(value.as_tuple().exponent) > 0:
        raise ValueError(f"a spreadsheet has rounded the id {job[:40]!r}: save all of its digits")
    return f"{value.normalize():f}"


def _work(row: _Row, config: Config, times: Times) -> Work | str:
    """Return the row's job, or why it is left out."""
    submit = times.moment(row["eligible"])
    if submit is None:
        submit = times.moment(row["submit"])
    runtime, nodes = _slurm_length(row["elapsed"], 1), _count(row["nodes"])
    if runtime is None:
        runtime = duration(row["runtime"], 1, times.point_may_group)
    if runtime is None and (start := times.moment(row["start"])) is not None:
        end = times.moment(row["end"])
        runtime = None if end is None else end - start
    if runtime and runtime < 0:
        raise ValueError("the job ends before it starts: correct or remove this row")
    if runtime == 0 or (runtime is None and row["start"].lower() in ("none", "unknown")):
        return "a job that never ran"
    if submit is None or runtime is None:
        return "having no " + ("submit time" if submit is None else "run time")
    if not nodes:
        return "having no nodes"
    if row["partition"] and not config.shapes_of(row["partition"].split(",")):
        _check_whole(row["partition"])
        return f"in {row['partition'][:40]!r}, which is no managed partition"
    _check_whole(row["id"])
    marks, gpus = Marks.parse(row["admincomment"]), config.rack.gpus_per_node
    group = math.lcm(marks.group, gpus) // gpus
    limit = max(_slurm_length(row["limit"], 60) or math.inf, runtime)
    return Work(submit, nodes, runtime, limit, group, marks.borrow, marks.movable)


def _slurm_length(text: str, unit: float) -> float | None:
    """Parse a duration from sacct. Its bare numbers are whole, so 7.200 may well be 7200."""
    check_not_days(text)
    return duration(text, unit, point_may_group=True)


def _check_whole(text: str) -> None:
    if text.endswith("+"):
        raise ValueError(f"sacct has cut {text[:40]!r} short: run it with -P")


def _count(text: str) -> int:
    """Parse a node count. sacct writes 1024 as 1K, and a range for a job that has not run."""
    if text.lower() in UNSET:
        return 0
    least = re.sub(r"(?<=[0-9kK])-[0-9.]+[kK]?$", "", text)
    if least.endswith(("k", "K")) and (count := number(least[:-1])) is not None:
        count = (count * 1024).to_integral_value()
    else:
        count = number(least, point_may_group=True)
    if count is None or count >= 10**7 or count % 1:
        raise ValueError(f"{text[:40]!r} is not a number of nodes: write a whole number")
    return int(count)
