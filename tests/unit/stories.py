"""Faults, kills and jobs that several tests play on the site in memory."""

import itertools
from collections import Counter

from harness.memory import Killed
from slurm_nvl.model.marks import Marks
from slurm_nvl.policy.swaps.lineup import Lineup


def with_spares(site):
    assert site.daemon().run_once()
    return site


def hit(site, order="probe"):
    """A job of two racks loses a node, while a rival waits for those racks."""
    job, rival = site.start(8), site.start(8)
    victim = min(job.nodes)
    if order == "job":
        site.cluster.end_job(job.id, "FAILED")
        site.cluster.sleep(3)
    if order == "slurm":
        site.cluster.change_node(victim, add={"down", "not_responding"}, reason="Not responding")
        site.cluster.sleep(1)
    else:
        site.report(victim)
    return job, rival, victim


def assert_recovered(site, job, rival, victim):
    now = site.job(job.id)
    assert (now.state, now.reservation, now.marks.restarts) == ("RUNNING", "", 1)
    assert (job.nodes - now.nodes, [n[:3] for n in now.nodes - job.nodes]) == ({victim}, ["r01"])
    assert (site.slurm.reservations().fences, site.job(rival.id).state) == ({}, "PENDING")


def kill_at(site, point):
    points = itertools.count(1)

    def maybe_die():
        if next(points) == point:
            raise Killed

    site.at_each_write = maybe_die


def count_reads(site):
    """A snapshot's own reads are not counted again."""
    reads, depth = Counter(), []

    def counting(name, method):
        def read():
            reads[name] += not depth
            depth.append(name)
            try:
                return method()
            finally:
                depth.pop()

        return read

    for name in ("snapshot", "nodes", "reservations"):
        setattr(site.slurm, name, counting(name, getattr(site.slurm, name)))
    return reads


def after(site, seconds, event):
    due = [site.time() + seconds]

    def maybe():
        if due and site.time() >= due[0]:
            due.clear()
            event()

    site.at_each_sleep = maybe
    return due[0]


def run_until(site, condition):
    for _ in range(20):
        site.run_for(0.5)
        if condition():
            return True
    return False


def survives_a_fault(site, job):
    victim = min(site.job(job.id).nodes)
    site.report(victim)
    restarted = run_until(
        site, lambda: site.job(job.id).on_nodes and victim not in site.job(job.id).nodes
    )
    site.slurm.resume_node(victim, "")
    return restarted


class Supervised:
    """Two segments of four working nodes. Each step is recorded by rank."""

    def __init__(self, site, standby=1, name="train@nvl", requeue=True, may_resize=True, **marks):
        self.site, self.name, self.steps, self.is_alive = site, name, [], True
        marks = Marks(4 + standby, standby=standby, **marks)
        self.id = site.cluster.submit(
            2 * marks.segment, marks=marks, requeue=requeue, may_resize=may_resize
        )
        self._began, site.at_each_sleep = 0, self.supervise
        site.run_for(30)
        (self.first,) = self.steps

    @property
    def job(self):
        return self.site.job(self.id)

    def supervise(self):
        job, cluster = self.job, self.site.cluster
        if job.state != "RUNNING" or cluster.steps.get(self.id) or job.lost_its_script:
            return
        if job.swaps.awaits:
            return
        if job.started != self._began:
            self._began, self._origin = job.started, job.nodes
            self._lineup = Lineup(cluster.racks, job.nodes, job.marks)
        self._lineup.drop([*job.swaps.left, *job.swaps.leaving, *sorted(self._origin - job.nodes)])
        if self.is_alive and not self._lineup.unreplaced:
            self.steps.append(list(self._lineup.working))
            cluster.start_step(self.id, self.name, self._lineup.working)

    def after(self, seconds=15):
        self.site.run_for(seconds)
        return self.job
