"""scripts/soak."""

from __future__ import annotations

import contextlib
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from typing import TextIO

import click

from drills import job_logs, options, soak_audit
from drills.soak_faults import ENDED, SLURMD_TIMEOUT, Faults, deck
from drills.soak_jobs import Users
from drills.soak_report import audit_report
from harness.cluster import Cluster, JobView, by_rack, cluster, wait
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec
from slurm_nvl.model.errors import LabError

_QUEUE = 5  # unfinished jobs for each rack, far more than fit
_BROKEN, _MOST_BROKEN = 4, 7  # nodes at once: where repairs begin, and where all waits for them
_RACK_FAULT_EVERY = 70  # faults
_CUT_EVERY = 3  # rounds
_STALL_ANSWERED = 80  # seconds: the time to notice one, and stalls.restart_gap
_CRASH = "controller crashes"
# What befalls the site in a round, by its name in the summary.
_UPSETS = (
    *("daemon kills",) * 3,
    *("controller restarts", _CRASH, "reconfigures", "blips"),
    *("",) * 5,
)
_DAEMON_LOG = "/var/log/slurm/daemon.out"
_LOGS = """cd /var/log/slurm; tail -vn +1 daemon.out *watcher*.out slurmctld.log slurmdbd.log
cd "$0"; grep -v ^tick log-*; tail -vn 20 slurm-*.out
sacct -aXDP --starttime=now-1days --format=JobID,State,NodeList,Submit,Start,End,Timelimit
slurm-nvl report --json"""
_VERDICT = (
    "no job lost, left held, run twice at once, or run again once finished or with no fault; no "
    "time limit grew; accounting is whole; no segment across racks, no healthy node drained, "
    "no leak"
)


class Soak:
    """The seed fixes the choices. The cluster's timing, and so the history, still varies."""

    def __init__(self, lab: Cluster, seed: int) -> None:
        self.lab, self.random = lab, random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.users = Users(lab, self.random)
        self.faults = Faults(lab, self.random, self.users, self.counts)
        self.problems = self.faults.problems
        self.crashes: list[float] = []
        self.report_figures = "the report was not made"
        self._upsets = deck(_UPSETS, self.random)

    def run(self, faults: int, deadline: float) -> None:
        self._set_up()
        try:
            while self.counts["faults"] < faults:
                if time.monotonic() > deadline:
                    self.problems.add(f"out of time after {self.counts['faults']} faults")
                    break
                self._round()
        except (LabError, TimeoutError) as error:  # what it has done so far is still audited
            self.problems.add(f"the faults stopped: {error}")
        self._wind_down()
        self._audit()

    def _set_up(self) -> None:
        self.lab.configure(
            "recovery: {give_up_after: 20}\n"
            # Months of faults come in minutes, so the caps are lifted.
            "guardrails: {drains_per_hour: 100000, drains_per_rack: 9}"
        )
        # Slurm gives a requeued job a MaxWall as its limit, if an operator has changed its own.
        wall = ("sacctmgr", "-i", "modify", "qos", "normal,capped,per-user", "set", "MaxWall=1-0")
        self.lab.run(*wall, root=True)
        # MinJobAge keeps finished jobs for the audit. cred_expire shortens the two minutes that
        # Slurm makes a requeued job wait, which a job that lost its fence would spend idle.
        self.lab.add_to_slurm_conf("MinJobAge=86400", "AuthInfo=cred_expire=20")

    def _targets(self) -> dict[str, JobView]:
        running = {job: view for job, view in self.lab.jobs().items() if view.state == "RUNNING"}
        return {job: view for job, view in running.items() if job not in self.users.finishing}

    def _round(self) -> None:
        unfinished = sum(view.state not in ENDED for view in self.lab.jobs().values())
        for _ in range((_QUEUE * self.lab.lab.spec.racks - unfinished) // 2):
            self.users.submit_one()
        if not self._targets():
            self.faults.repair_until(0, at_once=True)
            time.sleep(1)
            return
        if self.counts["(rack)"] < (self.counts["faults"] + 40) // _RACK_FAULT_EVERY:
            self.faults.break_rack()
            return
        self.counts["rounds"] += 1
        upset = next(self._upsets)
        if upset == _CRASH:  # it is to lose our steps, and none of the users' or the technician's
            time.sleep(soak_audit.UNSAVED)
        targets = self._targets()
        for _ in range(self.random.choice([1, 1, 1, 2, 3]) if targets else 0):
            job = self.random.choice(list(targets))
            self.faults.break_node(job, targets[job], may_set_down=upset != _CRASH)
        time.sleep(self.random.uniform(0, 2))  # so that what follows hits any step of a recovery
        if upset:
            self._upset(upset)
        if targets := self._targets():
            self._meddle(targets)
        time.sleep(self.random.uniform(0, 3))
        self._administer()
        self.faults.check_drains()
        self.faults.repair_until(_BROKEN, at_once=True)
        self.faults.repair_until(_MOST_BROKEN)
        self._finish_one()
        say(f"{self.lab.version}: {self.counts['faults']} faults, {len(self.problems)} problems")

    def _administer(self) -> None:
        """Do by hand what stock Slurm needs done by hand too. The summary counts each time."""
        self.faults.undo_slurms_own_holds(self.crashes)
        self.faults.resume_after_slurms_own_drains()

    def _upset(self, what: str) -> None:
        lab = self.lab.lab
        self.counts[what] += 1
        if what == "blips":  # some nodes stand still for a moment, which is no fault of theirs
            healthy = sorted(set(lab.spec.nodes) - set(self.faults.broken) - self.faults.cut_off(5))
            lab.blip(self.random.sample(healthy, min(9, len(healthy))), self.random.uniform(1, 3))
        elif what == "reconfigures":
            self.lab.attempt("scontrol", "reconfigure", root=True)
        elif what == "controller restarts":
            self._restart_controller()
        else:
            lab.service(service := "slurmctld" if what == _CRASH else "daemon", "kill")
            self.crashes += [time.time()] if what == _CRASH else []
            time.sleep(self.random.uniform(0, 5 if what == _CRASH else 2))
            lab.service(service, "start")
        wait("the controller", lambda: "is UP" in self.lab.attempt("scontrol", "ping").stdout)
        if what not in ("blips", "daemon kills"):
            self.faults.controller_started = time.time()

    def _restart_controller(self) -> None:
        """Restart it, and kill it if it will not end, as systemd would. Slurm 24.11.5 may not."""
        lab = self.lab.lab
        try:
            lab.service("slurmctld", "stop")
        except LabError:
            if self.lab.version >= "25":
                raise
            lab.service("slurmctld", "kill")
            self.crashes.append(time.time())
            self.counts["controllers that hung as they stopped"] += 1
        lab.service("slurmctld", "start")

    def _meddle(self, targets: dict[str, JobView]) -> None:
        """Cut the network, or have an owner restart a job or hang one."""
        job = self.random.choice(list(targets))
        if self.counts["cuts"] * _CUT_EVERY < self.counts["rounds"]:
            self.faults.cut(targets[job])
        elif self.random.random() < 0.5 and self.users.hang_one(list(targets)):
            self.counts["hangs"] += 1
        elif self.random.random() < 0.6:
            self.counts["restarts asked"] += self.users.restart(job, targets[job])

    def _finish_one(self) -> None:
        """Not one that is cut off, whose srun could miss a task's end, or that is yet to stall."""
        cut_off, now = self.faults.cut_off(), time.time()
        jobs = [
            job
            for job, view in self._targets().items()
            if not view.nodes & cut_off
            if now > max([0, *self.users.submitted[job].asked]) + _STALL_ANSWERED
        ]
        if jobs and self.random.random() < 0.6:
            self.users.finish(self.random.choice(jobs))

    def summary(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in sorted(self.counts.items()))

    def _wind_down(self) -> None:
        lab = self.lab
        self.faults.await_cuts()
        self.faults.repair_until(0)
        job_logs.finish(lab)

        def emptied() -> bool:
            is_empty = all(view.state in ENDED for view in lab.jobs().values())
            self._administer()  # afterwards, as Slurm drains a node just as its stuck job ends
            return is_empty

        with contextlib.suppress(TimeoutError):  # the audit names what is left
            wait("the queue to empty", emptied, limit=300)
            lab.wait_no_fence()
            wait("Slurm's own weights", lambda: lab.weights() == {1})
        with contextlib.suppress(TimeoutError):
            wait("the accounting", lambda: not soak_audit.unsent_records(lab))
        time.sleep(2)  # for slurmdbd to commit what it has taken

    def _audit(self) -> None:
        lab, faults = self.lab, self.faults
        faults.check_drains(settled=True)
        outages = [*faults.outages, *faults.cuts]
        evidence = soak_audit.gather(lab, self.users.submitted, outages, self.crashes)
        self.problems.update(soak_audit.audit(evidence))
        problems, self.report_figures = audit_report(lab, faults.outages, evidence)
        self.problems.update(problems)
        reservations = lab.reservations()
        reservations.pop("nvl-last-spares", None)  # of the nodes that are on probation
        if lab.weights() != {1}:
            self.problems.add("the nodes did not get their own weights back")
        self._check_that_spares_are_held()
        leaked = (name for name in reservations if name.startswith("nvl-"))
        self.problems |= {f"reservation {name} was leaked" for name in leaked}
        log = lab.read(_DAEMON_LOG)
        if "Traceback" in log:
            self.problems.add("the daemon crashed")
        runs = [run for each in evidence.logs.values() for run in each]
        self.counts.update(evidence.excused)
        self.counts["jobs"], self.counts["launches"] = len(evidence.logs), len(runs)
        self.counts["preemptions"] = evidence.preempted.total()
        self.counts["swaps"] = sum(len(run.steps()[1:]) for run in runs)
        self.counts["quota guards"] = log.count(" let jobs start again")

    def _check_that_spares_are_held(self) -> None:
        """Fill each rack with a large job, which must get one spare there."""
        lab, racks = self.lab, self.lab.lab.spec.racks
        job = lab.submit(f"-N{16 * racks}", "--time=30")
        try:
            lab.wait_running(job)
            wait("the spares", lambda: list(by_rack(lab.spares()).values()) == [1] * racks)
        except TimeoutError:
            self.problems.add("the spares did not come back")

    def logs(self) -> str:
        """Return what is needed to trace a problem, once the lab is gone."""
        done = [*self.faults.outages, *self.faults.cuts, f"controller crashes: {self.crashes}"]
        done += [f"job {job}: {each}" for job, each in self.users.submitted.items()]
        logged = self.lab.attempt("sh", "-c", _LOGS, job_logs.FOLDER, root=True).stdout
        return "\n".join([*map(str, done), logged])


@click.command("soak")
@options.releases
@click.option("--faults", type=click.IntRange(1), default=200, show_default=True)
@click.option("--racks", type=click.IntRange(2), default=4, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option(
    "--minutes", type=float, default=40, show_default=True, help="The longest that faults go on."
)
@click.option(
    "--log",
    type=click.File("w"),
    help="Save the logs, and the report, here. Those of a soak that fails are always saved.",
)
def main(
    releases: tuple[str, ...],
    faults: int,
    racks: int,
    seed: int,
    minutes: float,
    log: TextIO | None,
) -> None:
    """Break nodes and racks, cut the network and kill the daemon and the controller on a busy
    production site, whose users restart and hang their jobs.

    The releases run side by side. Then each is audited.
    """

    def soak_on(release: str, stop: threading.Event) -> tuple[Soak, str]:
        spec = Spec(racks, release, site="production", slurmd_timeout=SLURMD_TIMEOUT)
        with cluster(spec, stop=stop) as lab:
            soak = Soak(lab, seed)
            try:
                soak.run(faults, time.monotonic() + 60 * minutes)
            except (LabError, TimeoutError) as error:
                soak.problems.add(f"the soak stopped: {error}")
            return soak, soak.logs()

    results = options.side_by_side(soak_on, releases)
    for soak, _ in results:
        click.echo(f"Slurm {soak.lab.version}, seed {seed}: {soak.summary()}")
        click.echo("\n".join(f"  {line}" for line in sorted(soak.problems) or [_VERDICT]))
        click.echo(f"  {soak.report_figures}")
    has_failed = any(soak.problems for soak, _ in results)
    logs = "".join(f"== Slurm {soak.lab.version}\n{text}" for soak, text in results)
    if log:
        log.write(logs)
    elif has_failed:  # the same seed need not fail again
        with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as file:
            file.write(logs)
        click.echo(f"The logs are in {file.name}")
    sys.exit(int(has_failed))


if __name__ == "__main__":
    options.run(main)
