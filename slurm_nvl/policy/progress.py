"""When a job that shows no progress has hung: by its owner's limit, or by its own rhythm.

By its rhythm, a job has hung once it has been *quiet*, with no progress, and *still*, with no
activity, for much longer than is usual for it.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence

from slurm_nvl.model.evidence import Activity
from slurm_nvl.model.settings import StallSettings
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.activity import is_at_work, may_be_computing
from slurm_nvl.policy.output_lines import Sighting

_BLOCK = 32  # gaps that make one measure of the pace
_USUAL_GAPS, _LONGEST_PAUSES = 4, 3  # how many of each make a hang
_COMPUTING = 6  # times stalls.least_quiet, for a job that may be computing
_BUSY_AND_QUIET = 600  # seconds, at least, before the owner of a job that looks busy is told
_LONGEST_WINDOW = 120  # seconds
_FLOWING_LOOKS = 5  # with progress, that end a start-up


class Rhythm:
    def __init__(self) -> None:
        self.longest_pause = 0.0
        self.longest_stillness = 0.0  # that has been seen to end
        self.usual_pace = 0.0  # seconds from one sign to the next, once that has been learned
        self.usual_gap = 0.0  # lately, less the longest few: checkpoints and evaluations
        self._recent: deque[tuple[float, int]] = deque(maxlen=_BLOCK)
        self._paces: deque[float] = deque(maxlen=255)
        self._gaps = 0

    def add(self, gap: float, signs: int) -> None:
        self.longest_pause = max(self.longest_pause, gap)
        self._recent.append((gap, signs))
        self.usual_gap = self._usual()[-1][0]
        self._gaps += 1
        if self._gaps % _BLOCK == 0:
            self._paces.append(self.recent_pace)
            self.usual_pace = statistics.median(self._paces)

    @property
    def recent_pace(self) -> float:
        """Seconds per sign in the usual gaps."""
        usual = self._usual()
        return sum(gap for gap, _ in usual) / max(1, sum(signs for _, signs in usual))

    def _usual(self) -> list[tuple[float, int]]:
        return sorted(self._recent)[: math.ceil(len(self._recent) * 7 / 8)]


class Progress:
    """Judges a job by its signs of progress and its activity. Times are seconds, on any clock."""

    def __init__(
        self, watch: Watch, site: StallSettings, began: float, now: float, site_restarts: bool
    ) -> None:
        """With `site_restarts`, a job that has not asked for it is restarted by its rhythm."""
        self._watch, self._site, self._site_restarts = watch, site, site_restarts
        self._began = began
        self._sightings: deque[tuple[float, Sighting]] = deque(maxlen=512)
        self._flow = 0.0, 0.0, 0  # from when, until when and at how many looks it has gone on
        self.under_way = False
        self.was_visible = False  # whether the job is known to show its progress to us
        self.rhythm, self._excused = Rhythm(), True
        self.excuse(now)

    def saw(self, now: float, sighting: Sighting) -> None:
        if not self._excused:
            self.rhythm.add(self.quiet_for(now), sighting.signs)
        self._learn_from_stillness(now)
        self._follow_start_up(now, sighting)
        self._sightings.append((now, sighting))
        self.excuse(now)
        self._excused = False

    def excuse(self, now: float) -> None:
        """Count the time until now neither as a hang nor as a part of the rhythm."""
        self._quiet_since = self._worked_at = self._computed_at = now
        self._excused, self._not_before = True, -math.inf
        self._still_since = math.inf  # the first of the latest samples that had no activity
        self._others_worked = False  # while this node was still

    def step_began(self, at: float) -> None:
        """Begin the start-up period again for a new step, as after a swap."""
        seen = self._sightings
        if at <= self._began or (len(seen) == seen.maxlen and at < seen[0][0]):
            return
        self._began, self.under_way, self._flow = at, False, (0, 0, 0)
        for now, sighting in seen:
            if now > at:
                self._follow_start_up(now, sighting)

    def sensed(self, now: float, activity: Activity) -> None:
        """Take in the activity of the watchdog's own node."""
        if self._note(now, [activity]):
            self._learn_from_stillness(now)
            self._still_since = math.inf
        else:
            self._still_since = min(self._still_since, now)

    def examined(self, now: float, activities: Sequence[Activity | None]) -> None:
        """Take in that of every node. One that has given none is taken to be at work."""
        if self._note(now, activities) and not self.has_hung(now):
            self._others_worked = True
            self.leave_until(now + self.quiet_for(now) / 4)  # so a long pause costs few steps

    def leave_until(self, at: float) -> None:
        """Have no look before this time, unless the job has shown progress first."""
        self._not_before = at

    @property
    def limit(self) -> float:
        """The seconds after which a job is taken to have hung."""
        rhythm = self.rhythm
        learned = _USUAL_GAPS * rhythm.usual_gap, _LONGEST_PAUSES * rhythm.longest_stillness
        return self._watch.stall or max(self._site.least_quiet, *learned)

    @property
    def restarts_after(self) -> float:
        """The least seconds without progress after which the job is restarted, or 0 for never."""
        if self._watch.restarts:
            return self.limit
        return max(self._site.least_stall, self.limit) if self._site_restarts else 0

    @property
    def needs_stillness(self) -> bool:
        """Whether quiet alone makes no hang. It does for the owner's own limit, after start-up."""
        return not (self._watch.stall and self.under_way)

    @property
    def window(self) -> float:
        """The seconds for which the activity of every node is to be measured, if it matters."""
        return min(2 / 3 * self.limit, _LONGEST_WINDOW) if self.needs_stillness else 0

    def quiet_for(self, now: float) -> float:
        return now - self._quiet_since

    def sampling_gap(self, now: float) -> float | None:
        """Return the seconds between samples of activity, or None while none could matter."""
        limit, quiet_for = self.limit, self.quiet_for(now)
        if quiet_for < limit / 3 or not (self.needs_stillness and self.was_visible):
            return None
        if now + 2 * limit < max(self._not_before, self._start_up_ends):
            return None
        return min(max(limit / 18, quiet_for / 60), limit / 3)

    def is_due_for_a_look(self, now: float) -> bool:
        """Whether to look at every node. This one's stillness says nothing of the others'."""
        return now >= self._not_before and self.has_hung(now + 0.75 * self.window)

    def has_hung(self, now: float) -> bool:
        limit = self.limit
        if not self.was_visible or now < self._start_up_ends:
            return False
        if not self.needs_stillness:
            return self.quiet_for(now) >= limit
        patience = max(_COMPUTING * self._site.least_quiet, 2 * self.rhythm.longest_pause)
        doubt_ends = min(self._computed_at + limit, self._worked_at + patience)
        return now >= max(self._worked_at + limit, doubt_ends)

    def is_unusually_quiet(self, now: float) -> bool:
        """Whether its owner is to be told, though the job may be busy."""
        least = max(_BUSY_AND_QUIET, self.limit, _LONGEST_PAUSES * self.rhythm.longest_pause)
        is_due = self.was_visible and self.needs_stillness and now >= self._start_up_ends
        return is_due and self.quiet_for(now) >= least

    def is_unseen(self, now: float) -> bool:
        """Whether the job should have shown progress by now, and never has."""
        return not self.was_visible and now >= max(self._start_up_ends, self._began + self.limit)

    @property
    def _start_up_ends(self) -> float:
        given = self._watch.startup
        usual = 0 if self.under_way else self._site.startup
        return self._began + (usual if given is None else given)

    def _note(self, now: float, activities: Sequence[Activity | None]) -> bool:
        """Return whether there is any."""
        if any(each is None or is_at_work(each) for each in activities):
            self._worked_at = now
        elif any(each and may_be_computing(each) for each in activities):
            self._computed_at = now
        else:
            return False
        return True

    def _learn_from_stillness(self, now: float) -> None:
        if self.under_way and not (self._excused or self._others_worked):
            still_for = now - self._still_since
            self.rhythm.longest_stillness = max(self.rhythm.longest_stillness, still_for)

    def _follow_start_up(self, now: float, sighting: Sighting) -> None:
        """Note if start-up is over. Output may be a banner, so it must flow for a while."""
        stall, (since, until, looks) = self._watch.stall, self._flow
        if stall or sighting.recurs or sighting.is_named:
            goes_on = looks and (sighting.is_named or now - until < (stall or math.inf))
            self._flow = since, _, looks = (since, now, looks + 1) if goes_on else (now, now, 1)
            long_enough = now - since >= (stall or self._site.least_quiet)
            self.under_way |= sighting.proves or (looks >= _FLOWING_LOOKS and long_enough)
        self.was_visible |= self.under_way or sighting.is_named
