"""The twin run's workload: waves of jobs, and the cut that each job meets."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from drills.outages import CUT_CONTROLLER, CUT_RACK, NODE_CUTS
from slurm_nvl.lab.production import ACCOUNTS

RACKS = 2
WAVES = ("short", "long", "kinds", "rack", "full")
ARRAY_TASKS = 3

_FIRST_RACK, _SECOND_RACK = ("--exclude=r02n[01-18]",), ("--exclude=r01n[01-18]",)
_AFTER_A_CUT = 8  # seconds for which a job works on, so that a pause shows in its log


@dataclass(frozen=True)
class Cut:
    """It is aimed at a rank, since the two sites need not give a job the same nodes."""

    kind: str
    seconds: float
    rank: int = 0
    at: float = 0  # from the moment at which the wave's jobs are all at work


@dataclass(frozen=True)
class Job:
    name: str
    kind: str  # plain, failing, no-requeue, interactive or array
    size: int
    cut: Cut | None = None
    ends: float = 0  # when it is told to finish, on the same clock as its cut
    after: str = ""  # such as "afterok:NAME"
    late: bool = False  # it is submitted once the others are at work
    options: tuple[str, ...] = ()
    user: str = ""

    @property
    def names(self) -> list[str]:
        """Return the names of its logs: one for each task of an array."""
        tasks = [f"{self.name}_{task}" for task in range(ARRAY_TASKS)]
        return tasks if self.kind == "array" else [self.name]

    @property
    def predecessor(self) -> str:
        return self.after.partition(":")[2]

    @property
    def restartable(self) -> bool:
        return self.kind not in ("no-requeue", "interactive")

    @property
    def waits(self) -> bool:
        return bool(self.after or self.late)


# It outlives every wave, and so the age at which a job with no flag gets a watchdog.
BYSTANDER = Job("bystander", "plain", 2, options=_SECOND_RACK, user="carol")


def waves(seed: int) -> dict[str, list[Job]]:
    """At most four nodes are out of reach at once, as more would all be left to Slurm."""
    chance = random.Random(seed)

    def job(name: str, kind: str, how: str, least: float, most: float, rank: int = -1) -> Job:
        rank = chance.randrange(2) if rank < 0 else rank
        cut = Cut(how, round(chance.uniform(least, most)), rank, chance.uniform(1, 3))
        ends = cut.at + cut.seconds + _AFTER_A_CUT + chance.uniform(0, 2)
        return Job(name, kind, 2, cut, ends)

    def any_cut() -> str:
        return chance.choice(NODE_CUTS)

    on_rack = [
        replace(job(f"rack-{kind}", kind, CUT_RACK, 60, 60), options=_FIRST_RACK)
        for kind in ("plain", "failing", "no-requeue", "interactive", "array")
    ]
    planned = {
        "short": [
            *(job(f"short-{how}", "plain", how, 8, 15) for how in (*NODE_CUTS, CUT_CONTROLLER)),
            job("short-blink", "failing", "cut", 2, 2),
            Job("short-next", "plain", 2, after="afternotok:short-blink"),
        ],
        "long": [
            job("long-cut", "plain", "cut", 40, 50, rank=1),
            job("long-cut-in", "plain", "cut-in", 40, 50, rank=1),
            job("long-cut-out", "plain", "cut-out", 40, 50, rank=1),
            job("long-script", "plain", "cut", 40, 50, rank=0),
            job("long-controller", "plain", CUT_CONTROLLER, 50, 50, rank=1),
            job("long-controller-script", "plain", CUT_CONTROLLER, 50, 50, rank=0),
            Job("long-next", "plain", 2, after="afterany:long-cut"),
        ],
        "kinds": [
            *(
                job(f"kinds-{kind}", kind, any_cut(), 32, 40)
                for kind in ("failing", "no-requeue", "interactive", "array")
            ),
            replace(job("kinds-ends-in-cut", "plain", CUT_CONTROLLER, 20, 20, rank=1), ends=12),
            replace(job("kinds-fails-in-cut", "failing", CUT_CONTROLLER, 20, 20, rank=1), ends=13),
            Job("kinds-next", "plain", 2, after="afterok:kinds-array"),
        ],
        "rack": [on_rack[0], *(replace(each, cut=None) for each in on_rack[1:])],
        # With the bystander, these fill a slice of each rack.
        "full": [
            Job("full-16", "plain", 16, ends=14),
            Job("full-failing", "failing", 4, ends=12),
            Job("full-array", "array", 2, ends=11),
            Job("full-no-requeue", "no-requeue", 2, ends=13),
            Job("full-interactive", "interactive", 2, ends=10),
            Job("full-overflow", "plain", 2, late=True),
            Job("full-next", "plain", 2, after="afterok:full-16"),
        ],
    }
    users = sorted(ACCOUNTS)
    return {
        wave: [replace(each, user=chance.choice(users)) for each in jobs]
        for wave, jobs in planned.items()
    }
