"""All that a watchdog can see from its own node, with no call to Slurm.

While the job advances, it reads only the few files that show that. The search for other files, and
the samples of activity, are for a job that is starting or has gone quiet.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from slurm_nvl.job.sensor import Sensor
from slurm_nvl.job.signs import Signs
from slurm_nvl.job.watched import WatchedScript
from slurm_nvl.model.evidence import OutputFile
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.output_lines import Sighting
from slurm_nvl.policy.progress import Progress

# In seconds:
TOO_SLOW = 5  # a look or a write that takes longer shows that storage has stalled
_LONGEST_SEARCH_GAP = 60


class Observer:
    def __init__(
        self, script: WatchedScript, watch: Watch, progress: Progress, on_sign: Callable[[], None]
    ) -> None:
        self._script, self._progress, self._on_sign = script, progress, on_sign
        self.signs = Signs(watch)
        self.signs.follow(script.outputs, 0)
        self._began = self._next_search = time.monotonic()
        self._sensor: Sensor | None = None

    def observe(self, since: float) -> None:
        """Take the looks that are due. `since` is when the pause before them began."""
        progress, now = self._progress, time.monotonic()
        waited = progress.quiet_for(now) if progress.under_way else now - self._began
        is_in_doubt = not progress.under_way or waited > 2 * progress.rhythm.usual_gap + 2
        if searches := is_in_doubt and now >= self._next_search:
            self._next_search = now + min(max(waited / 2, progress.limit / 9), _LONGEST_SEARCH_GAP)
        self._look(since, searches)
        gap = progress.sampling_gap(now := time.monotonic())
        if gap is None:
            self._sensor = None
        elif not self._sensor:
            self._sensor = Sensor(self._script.work())
        elif now >= self._sensor.read_at + gap:
            progress.sensed(now, self._sensor.sample(self._script.work()))

    def look_everywhere(self) -> bool:
        """Return whether the job shows progress or has an excuse."""
        return self._look(time.monotonic(), searches=True)

    def follow(self, files: Iterable[OutputFile]) -> bool:
        """Follow those of other nodes' files that this one has. Return whether any is new."""
        paths, now = [], time.monotonic()
        for path, inode in files:
            with contextlib.suppress(OSError, TypeError, ValueError):
                paths += [path] * (os.stat(path).st_ino == inode)
        if is_news := self.signs.follow(paths, self._progress.quiet_for(now)):
            self._progress.excuse(now)
        return is_news

    def _look(self, since: float, searches: bool) -> bool:
        signs, progress = self.signs, self._progress
        try:
            sighting, unsure = signs.look(searches), signs.missed_some
            if searches and signs.reads_output:
                unsure |= signs.follow(self._script.all_outputs(), progress.quiet_for(since))
        except OSError:
            sighting, unsure = Sighting(), True
        now = time.monotonic()
        if excused := unsure or self._script.is_suspended or now - since > TOO_SLOW:
            progress.excuse(now)
        if sighting.signs:
            progress.saw(now, sighting)
            self._on_sign()
        return bool(sighting.signs or excused)
