"""The soak's users: the jobs that they submit, and what they do to them on purpose."""

from __future__ import annotations

import contextlib
import random
import time
from dataclasses import dataclass, field

from drills import job_logs
from drills.job_logs import FOLDER
from harness.cluster import Cluster, JobView
from slurm_nvl.lab.production import ACCOUNTS
from slurm_nvl.model.errors import LabError

_SEGMENTS = {32: 16, 24: 8, 16: 16, 8: 8, 4: 4, 2: 2, 1: 1}  # by job size
_KINDS = {
    "plain": 20,
    "borrower": 15,
    "chain": 15,
    "limited": 15,
    "array": 8,
    "preemptible": 8,
    "urgent": 6,
    "buggy": 8,
    "standby": 20,
    "watched": 15,
}
_LARGEST = {"borrower": 2, "limited": 16, "array": 8, "urgent": 8, "standby": 16, "watched": 4}
_WATCHED = ["--nvl-stall=8s", "--nvl-heartbeat=log-%j"]
_DEFAULT_MINUTES = 12 * 60  # the production site's


@dataclass
class Submitted:
    kind: str
    segment: int  # with its standbys
    minutes: int  # its time limit
    user: str = ""
    group: str = ""  # no two jobs of a chain, or tasks of an array, may run at once
    after: str = ""
    asked: list[float] = field(default_factory=list)  # when its owner restarted it or hung it

    @property
    def planned_state(self) -> str:
        return "FAILED" if self.kind == "buggy" else "COMPLETED"


class Users:
    def __init__(self, lab: Cluster, chance: random.Random) -> None:
        self._lab, self._random = lab, chance
        self.submitted: dict[str, Submitted] = {}
        self.finishing: set[str] = set()
        job_logs.install(lab)

    def submit_one(self) -> None:
        (kind,) = self._random.choices(list(_KINDS), list(_KINDS.values()))
        most = min(_LARGEST.get(kind, 32), 16 * (self._lab.lab.spec.racks - 1))
        size = self._random.choice([size for size in _SEGMENTS if size <= most])
        user, name = self._random.choice(list(ACCOUNTS)), f"job{len(self.submitted)}"
        minutes = self._random.choice([60, _DEFAULT_MINUTES])
        common = [f"-N{size}", "-J", name, f"--chdir={FOLDER}"]
        common += [] if minutes == _DEFAULT_MINUTES else [f"--time={minutes}"]

        def submit(*options: str, after: str = "") -> str:
            launch = "nvl-srun" if kind == "standby" and len(self.submitted) % 2 else "srun"
            script = job_logs.script(launch=launch, status=int(kind == "buggy"))
            using = "nvl-sbatch" if kind in ("borrower", "standby", "watched") else "sbatch"
            job = self._lab.submit(*common, *options, script=script, using=using, user=user)
            segment = _SEGMENTS[size] + (kind == "standby")
            for each in [f"{job}_{task}" for task in range(3)] if kind == "array" else [job]:
                self.submitted[each] = Submitted(kind, segment, minutes, user, name, after)
            return job

        options = {
            "borrower": ["--nvl-borrow"],
            "limited": [f"--qos={self._random.choice(['capped', 'per-user'])}"],
            "standby": ["--nvl-standby=1"],
            "array": ["--array=0-2%1"],
            "preemptible": ["--partition=preemptible", "--qos=scavenger"],
            "urgent": ["--qos=urgent"],
            "watched": _WATCHED,
        }
        first = submit(*options.get(kind, ()))
        if kind == "chain":
            link = self._random.choice(["singleton", f"afterany:{first}", f"afterok:{first}"])
            submit(f"--dependency={link}", after=first)

    def finish(self, job: str) -> None:
        self.finishing.add(job)
        job_logs.finish(self._lab, job)

    def restart(self, job: str, view: JobView) -> bool:
        """Ask for a restart as the job's owner. It may be refused, as it is soon after another."""
        without = self._random.choice([[], ["--without", self._random.choice(sorted(view.nodes))]])
        at, submitted = time.time(), self.submitted[job]
        with contextlib.suppress(LabError):
            self._lab.run("slurm-nvl", "restart", job, *without, user=submitted.user)
            submitted.asked.append(at)
        return at in submitted.asked

    def hang_one(self, running: list[str]) -> bool:
        """Hang one of these jobs, if any has a stall time and has not been hung of late."""
        now = time.time()
        for job in running:
            submitted = self.submitted[job]
            if submitted.kind == "watched" and now > max(submitted.asked, default=0) + 30:
                submitted.asked.append(now)
                job_logs.hang(self._lab, job)
                return True
        return False
