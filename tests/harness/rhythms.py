"""Synthetic jobs, played to the watchdog's rules. No real job's log or counters are behind these.

docs/internals/measurements.md states what they assume.
"""

from __future__ import annotations

import math
import random
from typing import NamedTuple

from slurm_nvl.model.evidence import Activity
from slurm_nvl.model.settings import StallSettings
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.output_lines import Sighting
from slurm_nvl.policy.progress import Progress

LENGTH = 12 * 3600  # seconds
STALL = 1800  # what an owner gives whose longest pauses take under half an hour together

_IDLE, _WAITING = Activity(5000), Activity(5000, busy_processes=4, busy_gpus=4)  # in a collective
_ON_THE_GPUS = _WAITING._replace(gpu_memory=40)
_WRITING, _READING = Activity(10**9, 10**9), Activity(10**7)
_COMPILING, _ON_THE_CPU = Activity(5000, 0, 10**4, 4), _WAITING._replace(busy_gpus=3)
_NOISY = _WAITING._replace(network=10**6)  # from another job on its node


class Phase(NamedTuple):
    seconds: float
    here: Activity  # on the script's node
    elsewhere: Activity  # on the busiest other one


class Synthetic(NamedTuple):
    banners: list[float]  # the times of the lines that it prints while it starts
    start: list[Phase]
    steps: list[list[Phase]]  # each ends with a line
    hang: Phase


class Played(NamedTuple):
    warnings: int  # before its last step
    restarts: int
    steps: int  # that the watchdog has run by then, to look at every node
    warned_after: float  # seconds from its last step, after which it hangs
    restarted_after: float


def synthetic(seed: int) -> Synthetic:
    """A start of up to 25 minutes, uneven steps of 0.5 to 60 s, and pauses of six kinds."""
    chance = random.Random(seed)

    def between(least: float, most: float) -> float:
        return math.exp(chance.uniform(math.log(least), math.log(most)))

    now, pace, spread = between(20, 1500), between(0.5, 60), chance.uniform(0.05, 0.5)
    banners = sorted(chance.uniform(0, min(now, 120)) for _ in range(chance.randrange(60)))
    start = [Phase(now / 2, _IDLE, _IDLE), Phase(now / 2, _COMPILING, _COMPILING)]
    writer = _WAITING if chance.random() < 0.2 else _WRITING  # only another node saves
    checkpoint = [Phase(between(10, 480), writer, _WRITING), Phase(between(1, 30), _IDLE, _IDLE)]
    # The share of the jobs that have each kind of pause, how often it comes, and its phases.
    kinds = [
        (1, between(900, 14_400), checkpoint),
        (1, between(1800, 21_600), [Phase(between(30, 480), _ON_THE_GPUS, _ON_THE_GPUS)]),
        (0.3, between(3600, 43_200), [Phase(between(20, 300), _COMPILING, _COMPILING)]),
        (0.3, between(3600, 43_200), [Phase(between(10, 300), _WAITING, _READING)]),
        (0.2, between(1800, 21_600), [Phase(between(10, 240), _ON_THE_CPU, _WAITING)]),
        (0.2, between(1800, 21_600), [Phase(between(5, 45), _IDLE, _IDLE)]),
    ]
    pauses = [(every, phases) for share, every, phases in kinds if chance.random() < share]
    due, steps = [now + every for every, _ in pauses], []
    while now < LENGTH:
        step = []
        for index, (every, phases) in enumerate(pauses):
            if now > due[index]:
                step += [p._replace(seconds=p.seconds * chance.uniform(0.75, 1.25)) for p in phases]
                due[index] = now + every
        step.append(Phase(pace * chance.lognormvariate(0, spread), _ON_THE_GPUS, _ON_THE_GPUS))
        now += sum(phase.seconds for phase in step)
        steps.append(step)
    hangs = {(_WAITING, _WAITING): 70, (_IDLE, _IDLE): 10, (_WAITING, _ON_THE_CPU): 15}
    hangs[_NOISY, _WAITING] = 5
    ((here, elsewhere),) = chance.choices(list(hangs), list(hangs.values()))
    return Synthetic(banners, start, steps, Phase(2 * 3600, here, elsewhere))


class _Watchdog:
    """Follows job/watchdog.py, with a look each second. It skips those that cannot matter."""

    def __init__(self, watch: Watch, site_restarts: bool) -> None:
        site = StallSettings()
        self.now = self.first = 1 if watch.restarts else site.learn_after
        self.progress = Progress(watch, site, 0, self.first, site_restarts)
        self.warned: list[float] = []
        self.restarted: list[float] = []
        self.steps, self._has_warned = 0, False

    def see(self, at: float, sighting: Sighting) -> None:
        if (second := math.ceil(at)) > max(self.first, self.now):
            self.progress.saw(second, sighting)
            self.now, self._has_warned = second, False

    def wait_through(self, began: float, phases: list[Phase]) -> None:
        progress, ends = self.progress, began + sum(phase.seconds for phase in phases)
        now, sampled = self.now + math.floor(min(progress.limit / 3, ends - self.now)), None

        def at(time: float) -> Phase:
            for phase in phases:
                if (time := time - phase.seconds) < began:
                    break
            return phase

        while (now := now + 1) < ends:
            if (gap := progress.sampling_gap(now)) is None or sampled is None:
                sampled = None if gap is None else now
            elif now >= sampled + gap:
                progress.sensed(sampled := now, at(now).here)
            if progress.is_due_for_a_look(now):
                window, self.steps = progress.window, self.steps + 1
                samples = [at(now + window * part / 12) for part in range(1, 13)]
                if (now := now + window + 2) < ends:
                    progress.examined(now, [each for phase in samples for each in phase[1:]])
                    self._act(now)
            elif progress.is_unusually_quiet(now):
                self._warn(now)

    def _act(self, now: float) -> None:
        progress = self.progress
        if progress.has_hung(now):
            wait = progress.restarts_after - progress.quiet_for(now)
            if wait > 0 or not progress.restarts_after:
                self._warn(now)
                progress.leave_until(now + wait if progress.restarts_after else math.inf)
            else:
                self.restarted.append(now)
                progress.leave_until(math.inf)

    def _warn(self, now: float) -> None:
        self.warned += [now] * (not self._has_warned)
        self._has_warned = True


def play(job: Synthetic, watch: Watch, site_restarts: bool = False) -> Played:
    watchdog, is_named = _Watchdog(watch, site_restarts), bool(watch.progress)
    for at in [] if is_named else job.banners:
        watchdog.see(at, Sighting(1))
    now = 0.0
    for number, phases in enumerate([job.start + job.steps[0], *job.steps[1:]]):
        watchdog.wait_through(now, phases)
        now += sum(phase.seconds for phase in phases)
        watchdog.see(now, Sighting(1, number > 0, is_named and number > 0, is_named))
    before = len(watchdog.warned), len(watchdog.restarted), watchdog.steps
    watchdog.wait_through(now, [job.hang])
    warned, restarted = (
        next((at - now for at in times if at > now), math.inf)
        for times in (watchdog.warned, watchdog.restarted)
    )
    return Played(*before, warned, restarted)


WAYS = {
    "--nvl-stall=auto": (Watch(auto=True), False),
    "--nvl-stall=30m": (Watch(STALL), False),
    "the same with --nvl-progress": (Watch(STALL, progress="step"), False),
    "no flags": (Watch(), False),
    "no flags, where the site restarts": (Watch(), True),
}
