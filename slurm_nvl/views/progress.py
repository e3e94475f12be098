"""A job's rhythm and its stalls, in plain words."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_nvl.model.progress_record import ProgressRecord
from slurm_nvl.model.spans import span

_SLOWDOWN = 1.25


def explain_progress(record: ProgressRecord, running: bool, now: float) -> Iterator[str]:
    if record.unwatched:
        yield f"Its progress is not watched, as {record.unwatched}."
    elif running:
        yield from _rhythm(record, now)
    for stall in record.stalls:
        named = f"{stall.node} was named" if stall.node else "no node was named"
        where = f" The evidence is in {stall.evidence}." if stall.evidence else ""
        yield f"It stalled {span(now - stall.at)} ago, and {named}: {stall.finding}.{where}"


def _rhythm(record: ProgressRecord, now: float) -> Iterator[str]:
    if record.usual_pace:
        yield (
            f"It shows progress every {_pace(record.usual_pace)}, and its longest pause was "
            f"{span(record.longest_pause)}."
        )
        if record.recent_pace >= _SLOWDOWN * record.usual_pace:
            yield (
                f"It has slowed to one every {_pace(record.recent_pace)}. If one node is to blame, "
                "'slurm-nvl restart --without' leaves it."
            )
    if record.last_progress:
        yield (
            f"When last checked, {span(now - record.written)} ago, it had shown no progress for "
            f"{span(record.written - record.last_progress)}."
        )
    if record.restarts_after:
        idle = ", if its nodes are still" if record.warns_after else ""
        yield f"It is restarted after {span(record.restarts_after)} without progress{idle}."
    elif record.warns_after:
        yield (
            f"Its owner is told after {span(record.warns_after)} without progress or activity; "
            "with --nvl-stall=auto it would be restarted."
        )


def _pace(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else span(seconds)
