"""This machine's processes, as /proc shows them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable


def stat_of(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or nothing if there is no such process."""
    return read(pid, "stat").rpartition(b")")[2].decode().split()


def read(pid: int | str, name: str) -> bytes:
    """Return /proc/PID/NAME, or nothing if the process has ended or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def environment_of(pid: int | str) -> dict[str, str]:
    entries = filter(None, os.fsdecode(read(pid, "environ")).split("\0"))
    return dict(entry.partition("=")[::2] for entry in entries)


def birth_of(pid: int) -> str:
    """Return a process's start in clock ticks, to detect a reused id. Empty once it has ended."""
    stat = stat_of(pid)
    return stat[19] if stat and stat[0] not in ("Z", "X") else ""


def all_ids() -> list[int]:
    return sorted(map(int, filter(str.isdigit, os.listdir("/proc"))))


def children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in all_ids():
        if stat := stat_of(pid):
            children.setdefault(int(stat[1]), []).append(pid)
    return children


def started_under(daemons: Collection[int]) -> list[int]:
    """Return the descendants of these processes, and the orphans of their sessions with theirs."""
    found = descendants_of(daemons)
    sessions = {stat[3] for pid in daemons if (stat := stat_of(pid))} - {"0", "1"}
    others = set(all_ids()).difference(daemons, found)
    orphans = sorted(pid for pid in others if sessions.intersection(stat_of(pid)[3:4]))
    if not orphans:
        return found
    return list(dict.fromkeys([*found, *orphans, *descendants_of(orphans)]))


def descendants_of(parents: Iterable[int]) -> list[int]:
    """Return all descendants of these processes, each after its parent."""
    children = children_by_parent()
    pids = [pid for parent in parents for pid in children.get(parent, ())]
    for pid in pids:
        pids += children.get(pid, [])
    return pids
