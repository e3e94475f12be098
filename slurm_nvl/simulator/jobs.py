"""The jobs that a simulation replays, and a generator of synthetic ones."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from slurm_nvl.model.spans import DAY, HOUR, MINUTE, YEAR

WORKLOADS = ("mixed", "slices", "short")
SMALL = 8  # nodes: the largest job that is given a chance of being movable

_JOBS_PER_NODE_YEAR = 100_000 / 2304
_SHARES = {1: 450, 2: 150, 4: 120, 8: 100, 16: 100, 32: 50, 64: 20, 128: 8, 256: 2}
# The short jobs that the workload "short" adds for each of the others. The median is within the 2
# to 15 minutes of published traces (Hu and others, NSDI 2024).
_SHORT_JOBS, _SHORT_MEDIAN, _SHORT_SHARES = 4, 5 * MINUTE, {1: 80, 2: 12, 4: 5, 8: 3}
_GROUPS = {1: 40, 2: 30, 8: 15, 16: 15}  # nodes in an NVLink group: shares of the jobs


@dataclass(frozen=True, slots=True)
class Work:
    """One job to replay. Times are in seconds, and `submit` counts from the start."""

    submit: float
    nodes: int
    runtime: float
    limit: float = math.inf
    group: int = 0  # nodes that must share a rack to run at full speed; 0 if unknown
    borrow: bool = False
    movable: bool = False
    fails: bool = False  # by itself, at the end of its run time
    hangs_at: float = math.inf  # the share of its work at which it hangs


@dataclass(frozen=True)
class JobLog:
    jobs: Sequence[Work]
    start: float  # since the epoch
    skipped: int = 0
    notes: Sequence[str] = field(default=(), compare=False)  # what was left out or assumed

    @property
    def length(self) -> float:
        return max(job.submit for job in self.jobs) or max(job.runtime for job in self.jobs)


def usual_count(workload: str, node_seconds: float, size: int, load: float) -> int:
    """Return the default number of synthetic jobs.

    It assumes that a job of one slice takes three days, and that 128 racks run 100,000 mixed jobs
    a year.
    """
    each = size * 3 * DAY / load if workload == "slices" else YEAR / _JOBS_PER_NODE_YEAR
    return max(1, round(node_seconds / each))


def synthetic_jobs(
    workload: str, nodes: int, size: int, length: float, load: float, count: int | None, seed: int
) -> list[Work]:
    """Generate Poisson arrivals that ask for `load` of all nodes, on a cluster that starts so full.

    `size` is that of a slice. Run times are lognormal, and scaled to give the load.
    """
    chance = random.Random(f"jobs {seed}")
    mixed = {n: share for n, share in _SHARES.items() if n <= max(size, nodes // 4)}
    shares = {size: 1} if workload == "slices" else mixed
    count = count or usual_count(workload, nodes * length, size, load)
    sizes = chance.choices(list(shares), list(shares.values()), k=count)
    times = [min(chance.lognormvariate(0, 1), 10) * n**0.25 for n in sizes]
    short = _short_jobs(_SHORT_JOBS * count, length, chance) if workload == "short" else []
    asked = load * nodes * length - sum(job.nodes * job.runtime for job in short)
    scale = asked / sum(n * time for n, time in zip(sizes, times, strict=True))

    def work(submit: float, nodes: int, runtime: float) -> Work:
        runtime = max(MINUTE, runtime * scale)
        group = size if workload == "slices" else 0
        return Work(submit, nodes, runtime, runtime * chance.uniform(1.1, 3), group)

    jobs, room = [], min(load, 1) * nodes
    # The jobs that are running at the start. A longer job is more likely to be among them.
    for index in chance.choices(range(count), times, k=nodes):
        if (room := room - sizes[index]) < 0:
            break
        jobs.append(work(0, sizes[index], times[index] * chance.random()))
    submits = sorted(chance.uniform(0, length) for _ in sizes)
    later = sorted([*map(work, submits, sizes, times), *short], key=lambda job: job.submit)
    return [*sorted(jobs, key=lambda job: -job.nodes), *later]


def _short_jobs(count: int, length: float, chance: random.Random) -> list[Work]:
    jobs = []
    for size in chance.choices(list(_SHORT_SHARES), list(_SHORT_SHARES.values()), k=count):
        runtime = _SHORT_MEDIAN * min(chance.lognormvariate(0, 1), 10)
        jobs.append(
            Work(chance.uniform(0, length), size, runtime, runtime * chance.uniform(1.1, 3))
        )
    return jobs


def with_habits(jobs: Sequence[Work], borrow: float, movable: float, seed: int) -> list[Work]:
    """Fill in what a log does not say: groups, and which small jobs borrow or may be moved."""
    chance = random.Random(f"habits {seed}")
    groups = chance.choices(list(_GROUPS), list(_GROUPS.values()), k=len(jobs))
    # Where a log has any such job, the site's users have chosen for themselves.
    if any(job.borrow for job in jobs):
        borrow = 0
    if any(job.movable for job in jobs):
        movable = 0
    return [
        replace(
            job,
            group=job.group or math.gcd(group, job.nodes),
            borrow=job.borrow or (chance.random() < borrow and job.nodes <= 2),
            movable=job.movable or (chance.random() < movable and job.nodes <= SMALL),
        )
        for job, group in zip(jobs, groups, strict=True)
    ]


def with_mishaps(
    jobs: Sequence[Work], failing: float, hang_rate: float, seed: int
) -> Sequence[Work]:
    """Pick jobs to fail or hang, once at most. `hang_rate` is per node and second."""
    if not (failing or hang_rate):
        return jobs
    chance = random.Random(f"mishaps {seed}")

    def with_its_own(job: Work) -> Work:
        expected = hang_rate * job.nodes * job.runtime
        fails, share = (
            chance.random() < failing,
            chance.expovariate(1) / expected if expected else 1,
        )
        hangs_at = share if share < 1 else math.inf
        return replace(job, fails=fails, hangs_at=hangs_at) if fails or share < 1 else job

    return list(map(with_its_own, jobs))


def backlog(seed: int) -> Iterator[Work]:
    """Yield one-node borrowers without end, of one to eight hours each."""
    chance = random.Random(f"backlog {seed}")
    while True:
        runtime = chance.uniform(HOUR, 8 * HOUR)
        yield Work(0, 1, runtime, 1.5 * runtime, 1, borrow=True)
