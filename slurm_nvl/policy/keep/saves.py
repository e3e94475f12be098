"""Whether folders that have all become still hold a whole save, or only some ranks' part of one.

Stillness alone does not show that. If a rank hangs before it saves, the others save, delete their
previous files and are still, and no checkpoint is left that all of them have. So a save must add as
many files of each shape, on each node, as the job's earlier ones did.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from slurm_nvl.model.keep_protocol import Still
from slurm_nvl.model.keep_record import SaveHistory

_MOST_SAVES = 3  # that a rank may add while another adds none, before that one is given up on
_MOST_SHAPES = 40  # that are remembered, for each rank


class Save(Enum):
    NONE = auto()  # nothing has been added
    PARTIAL = auto()
    WHOLE = auto()
    MISSED = auto()  # the job has gone on, so the counts say nothing. They start anew from here


def judge(reports: Sequence[Still], history: SaveHistory, now: float) -> Save:
    """Judge the reports of all ranks, in the order of the ranks."""
    if not (added := _added(reports)):
        return Save.NONE
    usual = {key: _usual(counts) for key, counts in history.counts.items()}
    if added.keys().isdisjoint(usual) and not history.regular:
        expected = {}  # the first save, or a late rank's part of it
    else:
        shapes, regular = set(map(_shape, added)), set(history.regular)
        expected = {k: n for k, n in usual.items() if _shape(k) in shapes or k in regular}
    if any(report.removed for report in reports):
        is_whole = all(added.get(key, 0) >= count for key, count in expected.items())
    else:  # whatever is missing of this save, every rank still has the last one
        is_whole = added.keys() >= expected.keys()
    if is_whole and _are_of_one_save([report for report in reports if report.added], history):
        return Save.WHOLE
    ahead = (count >= _MOST_SAVES * usual.get(key, 1) for key, count in added.items())
    went_on = any(report.saves_gone for report in reports) or any(ahead)
    # Between two saves the ranks' last changes are close together, and within one they are not.
    times = [report.saved for report in reports if report.added]
    return Save.MISSED if went_on and now - max(times) >= max(times) - min(times) else Save.PARTIAL


def learn(reports: Sequence[Still], history: SaveHistory, save: Save) -> SaveHistory:
    """Return the history with this save in it. After a missed one, idle ranks are forgotten."""
    added = _added(reports)
    shapes = set(map(_shape, added)) if save is Save.MISSED else set()
    counts = {k: v for k, v in history.counts.items() if k not in added and _shape(k) not in shapes}
    counts |= {key: [*history.counts.get(key, ())[-2:], count] for key, count in added.items()}
    newest = dict(list(counts.items())[-_MOST_SHAPES * len(reports) :])
    names_differ = history.names_differ or len(_names(reports)) > 1
    return SaveHistory(newest, sorted(added), sorted(added.keys() & history.last), names_differ)


def _are_of_one_save(reports: Sequence[Still], history: SaveHistory) -> bool:
    """Whether no rank is a save ahead.

    Their names decide where they can. Counts of saves are less sure: one that the next follows at
    once, as at a checkpoint signal, may come and go between a keeper's looks.
    """
    names = _names(reports)
    if len(names) > 1 and not history.names_differ:
        return False
    has_one_name = len(names) == 1 and all(report.save_name for report in reports)
    return has_one_name or len({report.saves_gone for report in reports}) == 1


def _names(reports: Sequence[Still]) -> set[str]:
    return {report.save_name for report in reports if report.added and report.save_name}


def _added(reports: Sequence[Still]) -> dict[str, int]:
    return {
        f"{rank} {shape}": count
        for rank, report in enumerate(reports)
        for shape, count in report.added.items()
    }


def _shape(key: str) -> str:
    return key.partition(" ")[2]


def _usual(counts: Sequence[int]) -> int:
    """Return the last count, unless that looks like several of the usual saves seen as one."""
    *earlier, last = counts
    several = len(earlier) == 2 and earlier[0] == earlier[1] and last % earlier[0] == 0
    return earlier[0] if several else last
