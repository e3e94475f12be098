"""The main story: a 32-node job loses a node while a second one waits for its racks."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from harness.cluster import TRAINING, Cluster, by_rack, wait

ORDERS = ("probe", "slurm", "job")  # who notices the fault first

_IDLE_JOB = "#!/bin/sh\nexec sleep 9999\n"
_SHORT_JOB = "#!/bin/sh\nsleep 5\n"


@dataclass(frozen=True)
class Outcome:
    seconds: float  # from the fault to RUNNING
    before: set[str]
    after: set[str]
    victim: str
    rival_ran: bool

    @property
    def kept_racks(self) -> bool:
        """On all its survivors plus a node of the same rack, with no other job in between."""
        in_place = self.before - self.after == {self.victim}
        return in_place and by_rack(self.before) == by_rack(self.after) and not self.rival_ran


class Story:
    def __init__(
        self, cluster: Cluster, *options: str, nodes: int = 0, script: str = TRAINING
    ) -> None:
        """The job has two slices, or one in a lab of one rack, unless it is given `nodes`."""
        self.cluster, self.stock = cluster, cluster.stock
        self._options = [f"-N{nodes or cluster.slice * min(cluster.lab.spec.racks, 2)}"]
        if self.stock:
            self._options.append(f"--segment={cluster.slice}")
        self.job = cluster.start("-J", "training", *self._options, *options, script=script)
        self.nodes = cluster.job(self.job).nodes
        self.rival, self._restarts = "", 0

    @classmethod
    def small(cls, cluster: Cluster) -> Story:
        """With four nodes, the last that one rack or three have free. It is cheap to restart."""
        other_racks = (cluster.lab.spec.racks - 1) * cluster.slice
        for nodes in filter(None, (other_racks, cluster.slice - 4)):
            cluster.wait_running(cluster.submit(f"-N{nodes}", script=_IDLE_JOB))
        return cls(cluster, nodes=4)

    def add_rival(self) -> None:
        """Queue a job that wants the same racks. It is short, so that a lost race ends soon."""
        self.rival = self.cluster.submit("-J", "rival", *self._options, script=_SHORT_JOB)
        wait("the rival to queue", lambda: self.cluster.job(self.rival).reason != "None")

    def fail(
        self,
        rank: int = 4,
        order: str = "probe",
        cron: bool = False,
        meanwhile: Callable[[str], None] = lambda victim: None,
    ) -> Outcome:
        """Break one node, and wait for the job to run again.

        Stock Slurm is given a perfect health check, which sets the node down at once. With `cron`,
        the daemon is run once, when the fault has been reported or Slurm has requeued the job.
        """
        cluster, victim = self.cluster, sorted(self.nodes)[rank]
        if order == "job":
            cluster.die_first(self.job)
        start = time.time()
        if self.stock:
            cluster.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=Xid 79")
        else:
            cluster.lab.fail(victim, "crash" if order == "slurm" else "xid")
        meanwhile(victim)
        if cron:
            if order == "slurm":
                wait("the fence", cluster.fences, limit=120)
            else:
                wait("the watcher's report", lambda: cluster.reported(victim))
            cluster.cron().check_returncode()
        self._restarts += 1
        after = cluster.wait_running(
            self.job, self._restarts, limit=300 if self.stock else 120
        ).nodes
        end = time.time()
        if not self.stock and order != "slurm":
            start = cluster.xid_logged_at(victim)
        rival_ran = bool(self.rival) and cluster.job(self.rival).state != "PENDING"
        return Outcome(end - start, self.nodes, after, victim, rival_ran)
