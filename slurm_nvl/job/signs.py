"""A job's signs of progress: new lines of its output, or a touch of its heartbeat file."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import time
from collections.abc import Iterable, Iterator

from slurm_nvl.job.outputs import NOT_THE_JOBS, Identity, Tail, regular_files
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.output_lines import OutputLines, Sighting

_MOST_FILES, _MOST_LIVELY = 20_000, 4  # that are followed, and that are read at every look
_PATTERN_TIME = 0.5  # seconds of CPU time at one look
# What a terminal does not show: control sequences, titles and links, and control codes but a tab.
_UNSEEN = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|][^\a\x1b]*|[ -/]*[0-~])|[\0-\x08\x0b-\x1f]")


class Signs:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._beat = watch, _modified(watch.heartbeat)
        self._has_beaten = False
        self.lines = OutputLines(watch.progress)
        self.reads_output = bool(watch.progress or not watch.heartbeat)
        self._tails: dict[Identity, Tail] = {}
        self._lively: list[Tail] = []  # those that have last shown progress, the latest first
        self._has_had_a_file = False
        self.missed_some = False  # at the last look, so a sign may have been among them

    def follow(self, paths: Iterable[str], quiet_for: float) -> bool:
        """Follow these files too. Return whether a new one may have progress that was missed."""
        tails, missed = self._tails, False
        for identity, (path, found) in regular_files(itertools.islice(paths, _MOST_FILES)).items():
            if tail := tails.get(identity):
                tail.path = path  # as the process of its last one may have ended
            elif self.reads_output and len(tails) < _MOST_FILES:
                tails[identity] = tail = Tail(path)
                self._lively += [tail] * (len(self._lively) < _MOST_LIVELY)
                missed |= bool(found.st_size) and found.st_mtime > time.time() - quiet_for
        self._has_had_a_file |= bool(tails)
        return missed

    def look(self, everywhere: bool = False) -> Sighting:
        """Look for new signs. Raise UsageError if the pattern is too slow."""
        sightings, self.missed_some = [self._feel_the_heartbeat()], False
        for tail in list(self._tails.values() if everywhere else self._lively):
            lines, skipped = tail.read()
            self.missed_some |= skipped
            if lines and (sighting := self._take(lines)).signs:
                sightings.append(sighting)
                self._lively = [tail, *(t for t in self._lively if t is not tail)][:_MOST_LIVELY]
        if everywhere:
            self._tails = {tail.identity: tail for tail in self._tails.values() if tail.identity}
            self._lively = [tail for tail in self._lively if tail.identity]
        signs, *facts = zip(*sightings, strict=True)
        return Sighting(sum(signs), *map(any, facts))

    @property
    def why_none_is_seen(self) -> str:
        watch = self._watch
        if watch.heartbeat and not watch.progress:
            what = "has never been touched" if self._beat else "has never existed"
            return f"its heartbeat file {watch.heartbeat} {what}"
        if not self._has_had_a_file:
            return "its output goes to no file: give --output one, or use --nvl-heartbeat"
        if watch.progress:
            return "no line of its output has matched --nvl-progress: see that it flushes them"
        return "its output has never advanced: flush a line for each step, or use --nvl-heartbeat"

    def _feel_the_heartbeat(self) -> Sighting:
        before, self._beat = self._beat, _modified(self._watch.heartbeat) or self._beat
        if self._beat == before:
            return Sighting()
        again, self._has_beaten = self._has_beaten, True
        return Sighting(1, again, again, is_named=True)

    def _take(self, lines: list[bytes]) -> Sighting:
        # A bar that backs up over itself shows only its last state.
        shown = (_UNSEEN.sub(b"", line.rstrip(b"\b").rpartition(b"\b")[2]) for line in lines)
        own = (line for line in shown if line.strip() and not NOT_THE_JOBS.search(line))
        texts = [line.decode(errors="replace") for line in own]
        with _within_its_time() if self._watch.progress else contextlib.nullcontext():
            return self.lines.take(texts)


def _modified(path: str) -> int:
    """Return a file's time of change, or 0. It is opened, or NFS would answer from its cache."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return 0
    try:
        return os.fstat(descriptor).st_mtime_ns
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _within_its_time() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise UsageError("its --nvl-progress pattern is too slow to match: give a simpler one")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PATTERN_TIME)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
