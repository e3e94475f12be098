"""scripts/soak."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from typing import TextIO

import click

from drills import options
from drills.soak_jobs import Jobs, Outage
from drills.soak_report import audit_report
from harness.cluster import Cluster, JobView, by_rack, cluster, wait
from slurm_nvl.cli.common import say
from slurm_nvl.lab.layout import Spec
from slurm_nvl.lab.slurmconf import SHORT_TIMEOUT
from slurm_nvl.model.errors import LabError
from slurm_nvl.model.marks import Marks

_RACKS = 4
_QUEUE = 20  # unfinished jobs, far more than fit
_BROKEN_AT_ONCE = 5
_RACK_FAULT_EVERY = 70  # faults
_REBOOT = 5  # seconds for which a crashed node is down, which is just over one glance
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL")
_LOGS = (
    *("/var/log/slurm/daemon.out", "/var/log/slurm/watcher.out", "/var/log/slurm/slurmctld.log"),
    *("/var/log/slurm/slurmdbd.log", "/tmp/soak/runs", "/tmp/soak/steps"),
)


class _Fault(Enum):
    """The values are the names in the summary."""

    XID = "xid"
    XID_AND_JOB_DIES = "job dies too"
    SET_DOWN = "set down"
    CRASH = "crash"
    GPU_VANISHES = "GPU vanishes"
    XID_ON_ANY_NODE = "any node"


class Soak:
    """The seed fixes the choices. The cluster's timing, and so the history, still varies."""

    def __init__(self, lab: Cluster, seed: int) -> None:
        self.lab, self.random = lab, random.Random(seed)
        self.jobs = Jobs(lab, self.random)
        self.finishing: set[str] = set()
        self.broken: dict[str, Outage] = {}
        self.outages: list[Outage] = []
        self.counts: Counter[str] = Counter()
        self.problems: set[str] = set()

    report_figures = "the report was not made"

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
        for _ in range((_QUEUE - sum(view.state not in _ENDED for view in jobs.values())) // 2):
            self.jobs.submit_one()
        running = [job for job, view in jobs.items() if view.state == "RUNNING"]
        targets = [job for job in running if job not in self.finishing]
        if not targets:
            time.sleep(1)
            return
        if self.counts["(rack)"] < (self.counts["faults"] + 40) // _RACK_FAULT_EVERY:
            self._rack_fault()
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
        elif chance < 0.45:
            self._blip()
        time.sleep(self.random.uniform(0, 3))
        self._check_drains()
        while len(self.broken) > _BROKEN_AT_ONCE:
            self._repair(next(iter(self.broken)))
        if self.random.random() < 0.6:
            self.finishing.add(job := self.random.choice(targets))
            self.jobs.finish(job)
        say(f"{self.lab.version}: {self.summary()}; {len(self.problems)} problems")

    def summary(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in sorted(self.counts.items()))

    def _fault(self, view: JobView, job: str) -> None:
        (kind,) = self.random.choices(list(_Fault), [40, 22, 13, 3, 10, 12])
        nodes = self.lab.lab.spec.nodes if kind is _Fault.XID_ON_ANY_NODE else sorted(view.nodes)
        node, now = self.random.choice(nodes), self.lab.job(job)
        # A vanished GPU is found only through its job's death, so that job must be at work there.
        at_work = now.state == "RUNNING" and node in now.nodes
        if kind is _Fault.GPU_VANISHES:
            at_work = at_work and now.nodes.isdisjoint(self.broken) and node in self._working(job)
        elif Marks.parse(now.comment).standby:  # no step dies of a fault on a standby
            at_work = at_work and node in self._working(job)
        if node in self.broken or (kind is _Fault.GPU_VANISHES and not at_work):
            return
        self.broken[node] = self._outage({node}, kind.value)
        if kind is _Fault.SET_DOWN:
            self.lab.admin("update", f"NodeName={node}", "State=DOWN", "Reason=soak")
        elif kind is _Fault.GPU_VANISHES:
            self.lab.lab.fail(node, "gpu")
            self.lab.attempt("scancel", "--ctld", "--signal=USR1", job, root=True)
        else:
            if kind is _Fault.XID_AND_JOB_DIES and at_work:
                self.lab.attempt("scancel", "--ctld", "--signal=USR1", job, root=True)
                time.sleep(self.random.choice([0, 0, 1, 2]))
            self.lab.lab.fail(node, "crash" if kind is _Fault.CRASH else "xid")
        self.broken[node].in_place = time.time()

    def _working(self, job: str) -> set[str]:
        return self.lab.tasks(f"[a-z/]*sh -c .*until.* {job}")

    def _outage(self, nodes: set[str], kind: str) -> Outage:
        self.counts["faults"] += 1
        self.counts[f"({kind})"] += 1
        self.outages.append(Outage(nodes, time.time(), kind=kind))
        return self.outages[-1]

    def _blip(self) -> None:
        """Some nodes stand still for less than Slurm's time-outs. That is no fault of theirs."""
        healthy = [node for node in self.lab.lab.spec.nodes if node not in self.broken]
        self.lab.lab.blip(self.random.sample(healthy, 9), self.random.uniform(1, 3))
        self.counts["blips"] += 1

    def _rack_fault(self) -> None:
        rack = self.random.choice(self.lab.lab.spec.inventory.racks)
        outage, closure = self._outage(set(rack.nodes), "rack"), f"nvl-closed-{rack.name}"
        self.lab.lab.fail(rack.name, "switch")
        outage.in_place = time.time()

        def emptied() -> bool:
            views = (view for view in self.lab.jobs().values() if view.state not in _ENDED)
            left = all(view.nodes.isdisjoint(rack.nodes) for view in views)
            return left and closure in self.lab.reservations()

        wait(f"rack {rack.name} to be closed, and its jobs to leave", emptied, limit=150)
        self.lab.lab.repair(rack.name)
        wait(f"rack {rack.name} to open", lambda: closure not in self.lab.reservations())
        for each in (outage, *(self.broken.pop(n) for n in rack.nodes if n in self.broken)):
            each.end = time.time()

    def _repair(self, node: str) -> None:
        """Repair a node as a technician would: once it is drained and its jobs are dealt with."""

        def ready() -> bool:
            states = self.lab.node_states()[node]
            out = states & {"drain", "down"} and not states & {"allocated", "mixed", "completing"}
            if not out:  # a script's node stays in its job after a swap, so that job is wound up
                for job, view in self.lab.jobs().items():
                    if node in view.nodes and node in Marks.parse(view.comment).swaps.left:
                        self.jobs.finish(job)
            return bool(out)

        try:
            wait(f"{node} to be taken out of service", ready, limit=150)
        except TimeoutError as error:
            self.problems.add(str(error))
        if self.broken[node].kind == _Fault.CRASH.value:
            time.sleep(_REBOOT)
        self.lab.lab.repair(node)
        self.broken.pop(node).end = time.time()

    def _check_drains(self) -> None:
        for node, states in self.lab.node_states().items():
            if states & {"drain", "down"} and node not in self.broken:
                self.problems.add(f"healthy node {node} was drained: {self.lab.reason(node)}")

    def _wind_down(self) -> None:
        for node in list(self.broken):
            self._repair(node)
        self.jobs.finish()
        with contextlib.suppress(TimeoutError):  # the audit names what is left
            wait(
                "the queue to empty",
                lambda: all(view.state in _ENDED for view in self.lab.jobs().values()),
                limit=400,
            )
            self.lab.wait_no_fence()
            wait("the spares", lambda: len(self.lab.spares()) == 2 * _RACKS)

    def _audit(self) -> None:
        self._check_drains()
        self.problems.update(self.jobs.audit(self.outages, self.counts))
        # The controller's restarts come at any moment, even one that stops Slurm's accounting.
        self.counts["accounting repairs"] = self.lab.mend_accounting()
        problems, self.report_figures = audit_report(self.lab, self.outages, self.jobs)
        self.problems.update(problems)
        reservations = self.lab.reservations()
        if list(by_rack(reservations.pop("nvl-spares", ())).values()) != [2] * _RACKS:
            self.problems.add("the spares did not come back")
        leaked = (name for name in reservations if name.startswith("nvl-"))
        self.problems |= {f"reservation {name} was leaked" for name in leaked}
        if "Traceback" in self.lab.read("/var/log/slurm/daemon.out"):
            self.problems.add("the daemon crashed")
        self.counts["swaps"] = self.lab.read(_LOGS[0]).count(", and it is swapped to ")
        self.counts["quota guards"] = self.lab.read(_LOGS[0]).count(" let jobs start again")


def _soak(
    release: str, faults: int, seed: int, minutes: float, stop: threading.Event
) -> tuple[Soak, str]:
    """Gives the lab's logs too."""
    spec = Spec(_RACKS, release, site="production", slurmd_timeout=SHORT_TIMEOUT)
    with cluster(spec, stop=stop) as lab:
        soak = Soak(lab, seed)
        try:
            soak.run(faults, time.monotonic() + 60 * minutes)
        except (LabError, TimeoutError) as error:
            soak.problems.add(f"the soak stopped: {error}")
        report = lab.attempt("slurm-nvl", "report", "--json", root=True).stdout
        return soak, "".join(map(lab.read, _LOGS)) + report


@click.command("soak")
@options.releases
@click.option("--faults", type=click.IntRange(1), default=200, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option(
    "--minutes", type=float, default=40, show_default=True, help="The longest it may take."
)
@click.option("--log", type=click.File("w"), help="Save the logs, and the report, here.")
def main(
    releases: tuple[str, ...], faults: int, seed: int, minutes: float, log: TextIO | None
) -> None:
    """Break nodes and racks, kill the daemon and restart the controller on a busy production site.

    The releases run side by side. Then each is audited.
    """
    stop = threading.Event()
    with ThreadPoolExecutor(len(releases)) as pool:
        try:
            results = list(pool.map(lambda r: _soak(r, faults, seed, minutes, stop), releases))
        finally:
            stop.set()
    for soak, logs in results:
        click.echo(f"Slurm {soak.lab.version}, seed {seed}: {soak.summary()}")
        verdict = (
            "no job lost, stranded, run twice at once or run again with no fault; "
            "no segment across racks, no healthy node drained, no leak"
        )
        click.echo("\n".join(f"  {line}" for line in sorted(soak.problems) or [verdict]))
        click.echo(f"  {soak.report_figures}")
        if log:
            log.write(f"== Slurm {soak.lab.version}\n{logs}")
    sys.exit(1 if any(soak.problems for soak, _ in results) else 0)


if __name__ == "__main__":
    options.run(main)
