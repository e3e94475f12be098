"""A site's jobs, from what sacct prints."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path

from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import Config
from slurm_nvl.simulator.jobs import JobLog, Work
from slurm_nvl.simulator.tables import MAX_BYTES, check_times, duration, moment, table_in, values_of

SACCT = (
    "sacct -aXDP -S now-90days "
    "-o JobID,Partition,Submit,Eligible,Elapsed,Timelimit,NNodes,AdminComment"
)

_SUBMIT, _NODES = ("submit", "eligible"), ("nnodes", "allocnodes", "nodes")
_RUNTIME = ("elapsed", "elapsedraw", "runtime", "end")


def read_jobs(path: Path, config: Config) -> JobLog:
    """The runs of a requeued job count as one. Steps, and jobs that never ran, are left out."""
    table = table_in(path, read_text(path, MAX_BYTES), _SUBMIT, _NODES, _RUNTIME)
    if table is None:
        problem = f"it has no columns Submit, NNodes and Elapsed: save the output of '{SACCT}'"
        raise FileError(path, problem)
    headings = {
        "id": ("jobid", "jobidraw"),
        "nodes": _NODES,
        "elapsed": _RUNTIME[:-1],
        "limit": ("timelimit", "timelimitraw"),
        **{n: (n,) for n in ("submit", "eligible", "start", "end", "partition", "admincomment")},
    }
    found = {name: table.column(*names) for name, names in headings.items()}
    columns = {name: -1 if column is None else column for name, column in found.items()}
    jobs: dict[str, Work] = {}
    skipped = 0
    for line, cells in table.rows():
        row = {name: cells[column] for name, column in columns.items()}
        if "." in row["id"]:
            continue
        with values_of(path, line):
            work = _work(row, config)
        key = row["id"] or f"line {line}"
        if work is None:
            skipped += 1
        elif earlier := jobs.get(key):
            runtime, submit = earlier.runtime + work.runtime, min(earlier.submit, work.submit)
            jobs[key] = replace(
                work, submit=submit, runtime=runtime, limit=max(work.limit, runtime)
            )
        else:
            jobs[key] = work
    if not jobs:
        raise FileError(path, "no job in it ran in a managed partition: give sacct an earlier -S")
    ordered = sorted(jobs.values(), key=lambda job: job.submit)
    start = ordered[0].submit
    check_times(path, start, ordered[-1].submit)
    return JobLog([replace(job, submit=job.submit - start) for job in ordered], start, skipped)


def _work(row: dict[str, str], config: Config) -> Work | None:
    submit = moment(row["eligible"]) or moment(row["submit"])
    runtime, nodes = duration(row["elapsed"]), _count(row["nodes"])
    if runtime is None and (start := moment(row["start"])) is not None:
        runtime = (moment(row["end"]) or start) - start
    shapes = config.shapes_of(row["partition"].split(",")) if row["partition"] else {config.rack}
    if runtime and runtime < 0:
        raise ValueError("the job ends before it starts: correct or remove this row")
    if submit is None or not (runtime and nodes and shapes):
        return None
    marks, gpus = Marks.parse(row["admincomment"]), config.rack.gpus_per_node
    group = math.lcm(marks.group, gpus) // gpus
    limit = max(duration(row["limit"], 60) or math.inf, runtime)
    return Work(submit, nodes, runtime, limit, group, marks.borrow, marks.movable)


def _count(text: str) -> int:
    """sacct writes 1024 as 1K, and the nodes of a job that has not run as a range."""
    found = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?(?:[eE]\+0?[0-9])?)([kK]?)(?:-.*)?", text or "0")
    if not found:
        raise ValueError(f"{text[:40]!r} is not a number of nodes: write a whole number")
    return round(float(found[1]) * (1024 if found[2] else 1))
