"""scripts/soak."""

from __future__ import annotations

import contextlib
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from typing import TextIO

import click

from drills import options
from harness.cluster import Cluster, JobView, by_rack, cluster, names, wait
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import LabError

_RACKS = 4
_SEGMENTS = {32: 16, 24: 8, 16: 16, 8: 8, 4: 4, 2: 2}  # by job size
_QUEUE = 14  # unfinished jobs, far more than fit
_BROKEN_AT_ONCE = 5
# It works until it is told to finish, so it can only be lost or complete. Each run logs its place.
_JOB = """#!/bin/bash
echo "$SLURM_JOB_ID $SLURM_JOB_NODELIST" >>placements
srun sh -c 'until [ -e "finish-$SLURM_JOB_ID" ]; do sleep 2; done' || exit
echo "$SLURM_JOB_ID" >>completions
"""


class _Fault(Enum):
    """The values are the names in the summary."""

    XID = "xid"
    XID_AND_JOB_DIES = "job dies too"
    SET_DOWN = "set down"
    CRASH = "crash"
    XID_ON_ANY_NODE = "any node"


@dataclass(frozen=True)
class _Submitted:
    size: int
    borrower: bool


class Soak:
    """The seed fixes the choices. The cluster's timing, and so the history, still varies."""

    def __init__(self, lab: Cluster, seed: int) -> None:
        self.lab, self.random = lab, random.Random(seed)
        self.jobs: dict[str, _Submitted] = {}
        self.finishing: set[str] = set()
        self.given_up: set[str] = set()  # lost jobs, which no later repair waits for
        self.broken: list[str] = []
        self.counts: Counter[str] = Counter()
        self.problems: set[str] = set()

    def run(self, faults: int, deadline: float) -> None:
        self.lab.configure(
            "recovery: {max_restarts: 1000, give_up_after: 20}\n"
            # Months of faults come in minutes, so the caps are lifted. The drill resumes nodes.
            "guardrails: {drains_per_hour: 100000, drains_per_rack: 9}\nreturns: {enabled: false}"
        )
        # MinJobAge keeps finished jobs for the audit. cred_expire shortens the two minutes that
        # Slurm makes a requeued job wait, which a job that lost its fence would spend idle.
        self.lab.add_to_slurm_conf("MinJobAge=86400", "AuthInfo=cred_expire=20")
        while self.counts["faults"] < faults:
            if time.monotonic() > deadline:
                self.problems.add(f"out of time after {self.counts['faults']} faults")
                break
            self._round()
        self._wind_down()
        self._audit()

    def _round(self) -> None:
        jobs = self.lab.jobs()
        self._keep_queue_busy(jobs)
        running = [job for job, view in jobs.items() if view.state == "RUNNING"]
        targets = [job for job in running if job not in self.finishing]
        if not targets:
            time.sleep(1)
            return
        for _ in range(self.random.choice([1, 1, 1, 2, 3])):
            self._fault(jobs[job := self.random.choice(targets)], job)
        time.sleep(self.random.uniform(0, 2))  # so that what follows hits any step of a recovery
        chance = self.random.random()
        if chance < 0.25:
            self.lab.lab.service("daemon", "kill")
            time.sleep(self.random.uniform(0, 2))
            self.lab.lab.service("daemon", "start")
            self.counts["daemon kills"] += 1
        elif chance < 0.33:
            self.lab.lab.service("slurmctld", "restart")
            wait("the controller", lambda: "is UP" in self.lab.attempt("scontrol", "ping").stdout)
            self.counts["controller restarts"] += 1
        time.sleep(self.random.uniform(0, 3))
        self._check_drains()
        while len(self.broken) > _BROKEN_AT_ONCE:
            self._repair(self.broken[0])
        if self.random.random() < 0.4:
            self._finish(self.random.choice(targets))
        say(", ".join(f"{count} {what}" for what, count in sorted(self.counts.items())))

    def _keep_queue_busy(self, jobs: dict[str, JobView]) -> None:
        for _ in range(_QUEUE - sum(view.state != "COMPLETED" for view in jobs.values())):
            borrower = self.random.random() < 0.35
            size = self.random.choice([1, 2] if borrower else list(_SEGMENTS))
            using = ["--nvl-borrow"] if borrower else []
            program = "nvl-sbatch" if borrower else "sbatch"
            job = self.lab.submit(*using, f"-N{size}", script=_JOB, using=program)
            self.jobs[job] = _Submitted(size, borrower)

    def _fault(self, view: JobView, job: str) -> None:
        (kind,) = self.random.choices(list(_Fault), [50, 20, 15, 3, 12])
        nodes = self.lab.lab.spec.nodes if kind is _Fault.XID_ON_ANY_NODE else sorted(view.nodes)
        node = self.random.choice(nodes)
        kills_job = kind in (_Fault.XID_AND_JOB_DIES, _Fault.CRASH)
        if node in self.broken or (self.jobs[job].size == 1 and kills_job):
            return
        self.broken.append(node)
        self.counts["faults"] += 1
        self.counts[f"({kind.value})"] += 1
        if kind is _Fault.SET_DOWN:
            self.lab.admin("update", f"NodeName={node}", "State=DOWN", "Reason=soak")
            return
        now = self.lab.job(job)
        if kind is _Fault.XID_AND_JOB_DIES and now.state == "RUNNING" and node in now.nodes:
            self.lab.attempt("scancel", "--signal=USR1", job)
        self.lab.lab.fail(node, "crash" if kind is _Fault.CRASH else "xid")

    def _finish(self, job: str) -> None:
        self.finishing.add(job)
        self.lab.run("touch", f"finish-{job}")

    def _repair(self, node: str) -> None:
        """Repair a node as a technician would: once it is drained and its jobs are dealt with."""

        def ready() -> bool:
            states = self.lab.node_states()[node]
            out = states & {"drain", "down"} and not states & {"allocated", "mixed", "completing"}
            return bool(out) and not (self._failed_on(node) - self.given_up)

        try:
            wait(f"{node} to be taken out of service", ready, limit=150)
        except TimeoutError as error:
            self.problems.add(str(error))
            self.given_up |= self._failed_on(node)
        self.lab.lab.repair(node)
        self.broken.remove(node)

    def _failed_on(self, node: str) -> set[str]:
        jobs = self.lab.jobs().items()
        return {job for job, view in jobs if view.state == "FAILED" and node in view.nodes}

    def _check_drains(self) -> None:
        for node, states in self.lab.node_states().items():
            if states & {"drain", "down"} and node not in self.broken:
                self.problems.add(f"healthy node {node} was drained: {self.lab.reason(node)}")

    def _wind_down(self) -> None:
        for node in list(self.broken):
            self._repair(node)
        self.lab.run("touch", *(f"finish-{job}" for job in self.jobs))
        active = ("PENDING", "RUNNING", "COMPLETING")
        with contextlib.suppress(TimeoutError):  # the audit names what is left
            wait(
                "the queue to empty",
                lambda: all(view.state not in active for view in self.lab.jobs().values()),
                limit=400,
            )
            self.lab.wait_no_fence()
            wait("the spares", lambda: len(self.lab.spares()) == 2 * _RACKS)

    def _audit(self) -> None:
        self._check_drains()
        jobs, completed = self.lab.jobs(), set(self.lab.run("cat", "completions").split())
        for job in self.jobs:
            if job not in jobs or jobs[job].state != "COMPLETED" or job not in completed:
                said = self.lab.attempt("tail", "-n2", f"slurm-{job}.out").stdout
                self.problems.add(f"job {job} was lost: {jobs.get(job)}, ending with {said!r}")
        for line in self.lab.run("cat", "placements").splitlines():
            job, listed = line.split()
            segment = _SEGMENTS.get(self.jobs[job].size, 1)
            if any(count % segment for count in by_rack(names(listed)).values()):
                self.problems.add(f"job {job} had a segment across racks: {listed}")
            self.counts["launches"] += 1
        reservations = self.lab.reservations()
        if list(by_rack(reservations.pop("nvl-spares", ())).values()) != [2] * _RACKS:
            self.problems.add("the spares did not come back")
        self.problems |= {f"reservation {name} was leaked" for name in reservations}
        if "Traceback" in self.lab.read("/var/log/slurm/daemon.out"):
            self.problems.add("the daemon crashed")
        self.counts["jobs"] = len(self.jobs)


@click.command("soak")
@options.releases
@click.option("--faults", type=click.IntRange(1), default=200, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--minutes", type=float, default=40, show_default=True, help="Limit per release.")
@click.option("--log", type=click.File("w"), help="Save the daemon's and controller's logs here.")
def main(
    releases: tuple[str, ...], faults: int, seed: int, minutes: float, log: TextIO | None
) -> None:
    """Break nodes, kill the daemon and restart the controller under a busy queue; then audit."""
    clean = True
    for release in releases:
        with cluster(Spec(_RACKS, release)) as lab:
            soak = Soak(lab, seed)
            try:
                soak.run(faults, time.monotonic() + 60 * minutes)
            except (LabError, TimeoutError) as error:
                soak.problems.add(f"the soak stopped: {error}")
            if log:
                files = "/var/log/slurm/daemon.out /var/lib/slurm-nvl/hook.log "
                files += "/var/log/slurm/watcher.out /var/log/slurm/slurmctld.log"
                log.write("".join(map(lab.read, files.split())))
        counts = ", ".join(f"{count} {what}" for what, count in sorted(soak.counts.items()))
        click.echo(f"Slurm {lab.version}, seed {seed}: {counts}")
        verdict = "no job lost, no segment across racks, no healthy node drained, no leak"
        click.echo("\n".join(f"  {line}" for line in sorted(soak.problems) or [verdict]))
        clean = clean and not soak.problems
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    options.run(main)
