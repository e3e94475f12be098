"""When a job that shows no progress has hung: by its owner's limit, or by its own rhythm."""

from __future__ import annotations

import math
import statistics
from collections import deque

from slurm_nvl.model.settings import StallSettings
from slurm_nvl.model.watch import Watch

_BLOCK = 32  # gaps that make one measure of the pace. A rhythm needs one such block
_WARN_AT, _RESTART_AT = 3, 6  # times the longest pause so far
_EXACT_SIGNS, _PLAIN_SIGNS = 2, 5  # looks with progress that end the start-up


class Rhythm:
    def __init__(self) -> None:
        self.longest_pause = 0.0
        self.usual_pace = 0.0  # seconds from one sign to the next, once that has been learned
        self._recent: deque[tuple[float, int]] = deque(maxlen=_BLOCK)
        self._paces: deque[float] = deque(maxlen=255)
        self._gaps = 0

    def add(self, gap: float, signs: int) -> None:
        self.longest_pause = max(self.longest_pause, gap)
        self._recent.append((gap, signs))
        self._gaps += 1
        if self._gaps % _BLOCK == 0:
            self._paces.append(self.recent_pace)
            self.usual_pace = statistics.median(self._paces)

    @property
    def recent_pace(self) -> float:
        """Seconds per sign lately, less the longest few gaps: checkpoints and evaluations."""
        kept = sorted(self._recent)[: math.ceil(len(self._recent) * 7 / 8)]
        return sum(gap for gap, _ in kept) / max(1, sum(signs for _, signs in kept))


class Progress:
    """Judges a job by its signs of progress. Times are in seconds, on any one clock."""

    def __init__(
        self, watch: Watch, site: StallSettings, began: float, now: float, site_restarts: bool
    ) -> None:
        """With `site_restarts`, a job with no limit of its own is restarted by its rhythm."""
        self._watch, self._site, self._site_restarts = watch, site, site_restarts
        self._began = began
        self._quiet_since, self._excused = now, True
        self._times: deque[float] = deque(maxlen=512)
        self._flow: tuple[float, int] = 0, 0  # since when, and at how many looks, it has gone on
        self.under_way = False
        self.rhythm = Rhythm()

    def saw(self, now: float, signs: int) -> None:
        if not self._excused:
            self.rhythm.add(now - self._quiet_since, signs)
        self._follow_start_up(now, self._times[-1] if self._times else -math.inf)
        self._times.append(now)
        self._quiet_since, self._excused = now, False

    def excuse(self, now: float) -> None:
        """Count the time until now neither as a hang nor as a part of the rhythm."""
        self._quiet_since, self._excused = now, True

    def step_began(self, at: float) -> None:
        """Begin the start-up period again for a new step, as after a swap."""
        forgotten = len(self._times) == self._times.maxlen and at < self._times[0]
        if at <= self._began or forgotten:
            return
        self._began, self.under_way, last = at, False, -math.inf
        for seen in (seen for seen in self._times if seen > at):
            self._follow_start_up(seen, last)
            last = seen

    def _follow_start_up(self, now: float, last: float) -> None:
        """Note if start-up is over. Output may be a banner, so it must flow for a stall time."""
        watch = self._watch
        exact = bool(watch.progress or watch.heartbeat)
        longest_gap = math.inf if exact else watch.stall or self._site.least_quiet
        since, looks = self._flow if now - last < longest_gap else (now, 0)
        self._flow = since, (looks := looks + 1)
        flows = looks >= _PLAIN_SIGNS and now - since >= longest_gap
        self.under_way |= looks >= _EXACT_SIGNS if exact else flows

    @property
    def warns_after(self) -> float:
        """The seconds without progress after which the owner is warned, or 0 for never."""
        if self._watch.stall or not self.rhythm.usual_pace:
            return 0
        return max(self._site.least_quiet, _WARN_AT * self.rhythm.longest_pause)

    @property
    def restarts_after(self) -> float:
        """The seconds without progress after which the job is restarted, or 0 for never."""
        if not (self._site_restarts and self.warns_after):
            return self._watch.stall
        return max(self._site.least_stall, _RESTART_AT * self.rhythm.longest_pause)

    def quiet_for(self, now: float) -> float:
        return now - self._quiet_since

    def is_unusually_quiet(self, now: float) -> bool:
        return self._is_past(self.warns_after, now)

    def has_stalled(self, now: float) -> bool:
        return self._is_past(self.restarts_after, now)

    def _is_past(self, limit: float, now: float) -> bool:
        startup = self._watch.startup
        if startup is None:
            startup = 0 if self.under_way else self._site.startup
        return 0 < limit <= self.quiet_for(now) and now >= self._began + startup
