"""What we record on a job. It lives in AdminComment, which the job's owner cannot write.

site's own text nvl:segment=16,restarts=1 (nvl: restarted after r01n05 failed)

Where the site's text is a JSON object, the same words are the value of a last member, "nvl".
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

from slurm_nvl.model.swaps import KEYS as _SWAP_KEYS, Swaps

_TOKEN = re.compile(r"(?:^| )nvl:(\S*)(?: \(nvl: ([^()]*)\))?")
_JSON_OBJECT = re.compile(r"(\s*\{)(.*)(}\s*)", re.S)
# The spaces let a release that knows nothing of JSON find the words too.
_MEMBER = re.compile(r',?"nvl":" (nvl:[^"]*) "(?=}\s*$)')
# By field: the key that it is stored under.
_NUMBERS = {
    name: "moved" if name == "admitted" else name
    for name in (
        *("segment", "group", "restarts", "admitted", "priority", "moves", "warned"),
        *("signal", "leave", "run", "limit", "standby", "tasks", "shun_at"),
        *("early", "unproven", "counted", "reruns"),
    )
}
_SWITCHES = {
    name: name.replace("_", "-")
    for name in (
        *("full_rack", "borrow", "movable", "off", "balked", "to_script", "topo", "expedite"),
        *("progressed", "runner", "keep"),
    )
}
_KEYS = {*_NUMBERS.values(), *_SWITCHES.values(), *_SWAP_KEYS, "home", "shun", ""}
_NO_SWAPS = Swaps()


@dataclass(frozen=True)
class Marks:
    segment: int = 0
    group: int = 0  # the fewest GPUs that hold a whole number of every declared group
    full_rack: bool = False
    borrow: bool = False
    movable: bool = False
    off: bool = False
    restarts: int = 0  # by us; Slurm's own count includes evictions and the owner's requeues
    admitted: int = 0  # when we last let the job into its fence or the spares, or nudged it there
    home: str = ""  # the site's reservation, while the job is in a fence instead
    priority: int = 0  # its own, while it has a higher one to get ahead in its queue
    note: str = ""  # the last thing that the owner was told
    site_text: str = ""
    moves: int = 0  # how often it has been told to checkpoint for a move
    warned: int = 0  # when it was last told that
    balked: bool = False  # room was made for it and it did not start, so none is made again
    unknown: tuple[str, ...] = ()  # items of a later release, which are written back
    signal: int = 0  # the number of the signal on which it checkpoints
    to_script: bool = False  # that signal goes to its batch script, and not to its tasks
    leave: int = 0  # it has had a signal: if its script ends by this time, it is to be requeued
    run: int = 0  # the start of the run that had that signal
    limit: int = 0  # its own time limit in minutes, while it waits with a shorter one
    topo: bool = False  # it shares no rack with another job (--exclusive=topo)
    expedite: bool = False  # Slurm starts it again without delay (--requeue=expedite)
    standby: int = 0  # how many of each segment's nodes are standbys
    tasks: int = 0  # on each node, if it has standbys and has said how many
    keep: bool = False  # it has a kept folder
    runner: bool = False  # it has standbys, and its script is started by job/runner.py
    reruns: int = 0  # how often that has run it again, over all of its runs
    swaps: Swaps = _NO_SWAPS  # of the last run that the daemon has seen
    shun: frozenset[str] = frozenset()  # the lemons, as they were while it waited
    shun_at: int = 0
    # What tells a loop from a job that makes progress; see policy/loops.py.
    early: int = 0  # restarts since a run last got under way
    unproven: int = 0  # the weight of its restarts since a run last lasted
    counted: int = 0  # Slurm's submit time after the last requeue that those two include
    progressed: bool = False  # a restart has got under way since its last hold at MaxBatchRequeue

    @classmethod
    def parse(cls, comment: str) -> Marks:
        if member := _MEMBER.search(comment):
            rest = comment[: member.start()] + comment[member.end() :]
            return replace(cls.parse(member[1]), site_text=rest)
        found = _TOKEN.search(comment)
        if not found:
            return cls(site_text=comment)
        items = found[1].split(",")
        given = dict(item.partition("=")[::2] for item in items)
        values: dict[str, Any] = {name: word in given for name, word in _SWITCHES.items()}
        for name, key in _NUMBERS.items():
            values[name] = int(given[key]) if re.fullmatch("[0-9]{1,18}", given.get(key, "")) else 0
        rest = comment[: found.start()] + comment[found.end() :]
        return cls(
            **values,
            home=unquote(given.get("home", "")),
            swaps=Swaps.read(given) if "began" in given else _NO_SWAPS,
            shun=frozenset(unquote(node) for node in given.get("shun", "").split("+") if node),
            note=found[2] or "",
            site_text=rest,
            unknown=tuple(item for item in items if item.partition("=")[0] not in _KEYS),
        )

    def __str__(self) -> str:
        numbers = ((key, getattr(self, name)) for name, key in _NUMBERS.items())
        items = [f"{key}={number}" for key, number in numbers if number]
        items += [word for name, word in _SWITCHES.items() if getattr(self, name)]
        if self.home:
            items.append(f"home={quote(self.home)}")
        if self.shun:
            items.append(f"shun={'+'.join(map(quote, sorted(self.shun)))}")
        if self.swaps.began:
            items += self.swaps.items()
        items += self.unknown
        note = f" (nvl: {self.note})" if self.note else ""
        ours = f"nvl:{','.join(items)}{note}"
        if json_object := _JSON_OBJECT.fullmatch(self.site_text):
            start, members, end = json_object.groups()
            value = re.sub(r'["\\\x00-\x1f]', "?", ours)
            return f'{start}{members}{"," if members.strip() else ""}"nvl":" {value} "{end}'
        return f"{self.site_text} {ours}" if self.site_text else ours
