"""What a job has done to its folder on one node, and whether it has stopped doing it.

We read no checkpoint, so all that is known of a file is its name, and when it came and went.
"""

from __future__ import annotations

import math
import re
import stat
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from slurm_nvl.model.keep_protocol import Still

_TEMPORARY = re.compile(
    r"(?<![a-z])tmp(?![a-z])|^tmp\w{8}\b|\.dirty\b|\.(temp|part|partial|incomplete|new)$", re.I
)
_VARYING = re.compile(r"[0-9a-f]{8,}|[0-9]+")
_MOST_SHAPES = 40  # that fit a message
# In seconds:
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 20
_LONGEST_WRITE = 120  # after which a file that is still unfinished is taken for a log


class Entry(NamedTuple):
    """One version of a file, a folder or a link."""

    mode: int
    inode: int = 0
    size: int = 0
    modified: int = 0  # in nanoseconds
    target: str = ""  # of a link


Listing = Mapping[str, Entry]  # by path


def is_temporary(name: str) -> bool:
    """Whether the name says that its file or folder is still to be renamed."""
    return bool(_TEMPORARY.search(name))


def shape_of(path: str) -> str:
    """Return a short word that is the same for all paths that differ only in their numbers."""
    return f"{zlib.crc32(_VARYING.sub('#', path).encode(errors='replace')):x}"


def _numbers_in(path: str) -> set[tuple[str, int, str]]:
    """Return the path's numbers, each with the path's shape and its place in that."""
    shape = shape_of(path)
    return {(shape, place, number) for place, number in enumerate(_VARYING.findall(path))}


def size_of(listing: Listing) -> int:
    return sum(entry.size for entry in listing.values())


def _version(entry: Entry) -> tuple[int, int]:
    """Return what a renamed file keeps. The inode alone may have been a deleted file's."""
    return entry.inode, entry.modified


class Changes:
    """The changes since a base. A save is over once it has been still for a quarter of a pause.

    The pause is the longest recent time between two changes, which is usually that between saves.
    """

    def __init__(self, finished: Listing, now: float) -> None:
        self.finished = self._base = finished
        self.changed_at = self._began = now
        self._pause, self._pause_ended = 0.0, now
        self._writes: dict[str, tuple[float, Entry]] = {}  # unfinished files, and when first seen
        self._appeared: dict[tuple[int, int], str] = {}  # since the base: each version's path

    def see(self, finished: Listing, unfinished: Listing, now: float) -> bool:
        """Take in a look at the folder, and return whether the job has changed it."""
        before = self._writes
        self._writes = {p: (before.get(p, (now,))[0], entry) for p, entry in unfinished.items()}
        writing = any(
            write != before.get(path) and now < write[0] + _LONGEST_WRITE
            for path, write in self._writes.items()
        )
        if not writing and finished == self.finished:
            return False
        pause = now - self.changed_at
        if self.changed_at == self._began:
            pause = max(pause, _FIRST_PAUSE)
        # A pause is remembered for as long as it lasted, in case the job has become faster.
        if pause > self._pause or now > self._pause_ended + self._pause:
            self._pause, self._pause_ended = min(pause, _LONGEST_PAUSE), now
        self.finished, self.changed_at = finished, now
        self._appeared |= {_version(finished[path]): path for path in self._new_paths()}
        return True

    @property
    def settling_time(self) -> float:
        return self._pause / 4

    def is_still(self, now: float) -> bool:
        return now >= self.changed_at + self.settling_time

    def stop_waiting(self) -> None:
        """Take the folder for still from now, as nothing writes to it any more."""
        self._pause = 0

    def count_from(self, base: Listing) -> None:
        self._base = base
        self._appeared = {_version(self.finished[path]): path for path in self._new_paths()}

    def report(self, node: str, base: int) -> Still:
        """Return these changes as a keeper's message. `base` is the number of the last Cut."""
        return Still(
            node,
            base,
            added=self.added(),
            removed=self.has_removed(),
            saves_gone=self.saves_gone(),
            save_name=self.save_name(),
            saved=self.changed_at,
            size=size_of(self.finished),
        )

    def added(self) -> dict[str, int]:
        return dict(sorted(Counter(map(shape_of, self._new_paths())).items())[:_MOST_SHAPES])

    def added_bytes(self) -> int:
        return sum(self.finished[path].size for path in self._new_paths())

    def has_removed(self) -> bool:
        return any(self.finished.get(path) != entry for path, entry in self._base.items())

    def saves_gone(self) -> int:
        """Count the saves whose new files have gone again, for others of their shape."""
        present = set(map(_version, self.finished.values()))
        gone = Counter(
            shape_of(path) for each, path in self._appeared.items() if each not in present
        )
        return max((math.ceil(gone[shape] / n) for shape, n in self.added().items()), default=0)

    def save_name(self) -> str:
        """Return a short word for the numbers, such as a step's, that the new files' names bring.

        It is empty unless each has one that the base lacks in that place, as a rank's is no news.
        """
        shapes = set(map(shape_of, self._base))
        old = {each for path in self._base for each in _numbers_in(path)}
        numbers = set()
        for path in self._new_paths():
            new = {number for shape, _, number in _numbers_in(path) - old if shape in shapes}
            if not new:
                return ""
            numbers |= new
        return f"{zlib.crc32(' '.join(sorted(numbers)).encode()):x}"

    def _new_paths(self) -> list[str]:
        new = (path for path, entry in self.finished.items() if entry != self._base.get(path))
        return [path for path in new if not stat.S_ISDIR(self.finished[path].mode)]
