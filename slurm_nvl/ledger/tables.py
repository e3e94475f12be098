"""The report's sentences and tables, for the terminal and the page alike."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from slurm_nvl.ledger.costs import ESTIMATED
from slurm_nvl.ledger.report import Record
from slurm_nvl.model.hostlist import brief
from slurm_nvl.model.spans import span

Rows = list[list[str]]

_SIGNS = {
    "fault": "failed",
    "relapse": "failed again on its return",
    "named": "named in a restart",
    "excluded": "excluded by a user",
    "failed-job": "the only node shared with others' failed jobs",
}


def when(moment: float) -> str:
    return time.strftime("%F %H:%M", time.localtime(moment))


def hours(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 0}f}"


def summary(record: Record) -> Iterator[str]:
    allocated, guess = record["allocated_node_hours"], record["estimates"]
    classes = record["lost_by_class"]
    lost = {name: each["node_hours"] for name, each in classes.items()}
    spares = lost.pop("idle_spares", 0)
    estimated = sum(lost.pop(name) for name in ESTIMATED if name in lost)
    yield (
        f"From {when(record['since'])} to {when(record['until'])}: {len(record['incidents']):,} "
        f"incidents, in which jobs were out for {hours(sum(lost.values()))} node-hours"
        + (
            f", beside {hours(allocated)} allocated to {record['job_count']:,} jobs"
            if allocated
            else ""
        )
        + (f". Spares were idle for {hours(spares)}." if spares else ".")
    )
    if estimated:
        yield (
            f"Estimated, not measured: {hours(estimated)} node-hours more for starting up, work "
            "redone and holds. That rests on --restart-time and --checkpoint-interval, whose "
            "defaults suit long training jobs."
        )
    if guess["with_stock_slurm"]:
        yield (
            f"After node faults, jobs spent {hours(guess['until_running_again'])} node-hours "
            f"restarting. Stock Slurm would have taken {hours(guess['with_stock_slurm'])} "
            "(estimated), or more if they had lost their racks."
        )
    if guess["acting_would_have_saved"]:
        yield (
            "Acting on the faults that were only observed would have saved "
            f"{hours(guess['acting_would_have_saved'])} node-hours (estimated)."
        )


def tables(record: Record, most: int) -> Iterator[tuple[str, Rows]]:
    """Yield the title and rows of each table that has any. The long lists stop at `most` rows."""
    for title, heading, rows in _tables(record, most):
        if rows:
            yield title, [heading.split(","), *rows]


def _tables(record: Record, most: int) -> Iterator[tuple[str, str, Rows]]:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.1f} s" if value < 100 else span(value)

    lost = sorted(record["lost_by_class"].items(), key=lambda item: item[0] in ESTIMATED)
    rows = [[name.replace("_", " "), hours(c["node_hours"]), c["basis"]] for name, c in lost]
    yield "Time lost", "class,node-hours,basis", rows
    rows = [
        [name, f"{each['count']:,}", *(seconds(each[key]) for key in ("p50", "p90", "p99"))]
        for name, each in record["outcomes"].items()
    ]
    yield "Outcomes, and the time until the job ran again", "outcome,count,median,90%,99%", rows
    for key in ("cause", "rack"):
        counts = list(record[f"faults_by_{key}"].items())[:most]
        yield f"Faults by {key}", f"{key},faults", [[name[:60], f"{n:,}"] for name, n in counts]
    rows = [
        [each["node"], f"{each['score']:.1f}", _evidence(each)] for each in record["lemons"][:most]
    ]
    yield "Lemons", "node,score,evidence", rows
    rows = [
        [
            j["job"],
            j["user"],
            str(j["nodes"]),
            span(j["elapsed"]),
            span(max(0, j["lost"] + j["between_runs"] - _estimated(j))),
            span(_estimated(j)),
        ]
        for j in record["jobs"][:most]
    ]
    yield (
        "The jobs that lost most",
        "job,user,nodes,elapsed,out,more (estimated)",
        rows,
    )
    rows = [
        [
            when(i["began"]),
            i["job"],
            brief(i["nodes"]) or "-",
            i["cause"][:30],
            i["outcome"],
            seconds(i["seconds"]),
        ]
        for i in record["incidents"][-most:]
    ]
    yield "The latest incidents", "began,job,nodes,cause,outcome,took", rows


def _estimated(job: Record) -> float:
    return float(sum(job["lost_by_class"].get(name, 0) for name in ESTIMATED))


def _evidence(lemon: Record) -> str:
    counts = Counter(sign["kind"] for sign in lemon["evidence"])
    return ", ".join(f"{_SIGNS[kind]} {count}x" for kind, count in counts.items())
