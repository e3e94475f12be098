"""Emptying a rack, and faults that a rack's nodes share."""

import contextlib
import itertools

import pytest

from harness.memory import Killed, Site
from slurm_nvl.model.closure import Closure
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reports import with_report
from slurm_nvl.model.rules import RETIRING, Signal
from slurm_nvl.views.closing import fates_of_jobs, with_closure
from stories import Supervised, kill_at


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def closure_of(site, rack="r01"):
    nodes = frozenset(name for name in site.cluster.nodes if name.startswith(rack))
    return Closure(rack, nodes, "by root", evacuates=True)


def racks_of(job):
    return sorted({node[:3] for node in job.nodes})


def fates(site):
    closure = closure_of(site)
    return list(fates_of_jobs(closure, with_closure(site.slurm.snapshot(), closure), site.config))


@pytest.mark.parametrize("signal", [0, 10])
def test_a_segment_moves_as_the_dry_run_says_whenever_the_daemon_is_killed(tmp_path, signal):
    for point in itertools.count(1):
        (tmp_path / str(point)).mkdir()
        site = Site(tmp_path / str(point))
        job, finished = site.start(8, marks=Marks(4, signal=signal), time_limit=3600), False
        rival = site.start(8)
        site.run_for(20)
        assert "moves to r03n[01-04]" in fates(site)[0] and "node-hours" in fates(site)[1]
        site.slurm.create_closure(closure_of(site))
        kill_at(site, point)
        with contextlib.suppress(Killed):
            site.run_for(60)
            finished = True
        site.at_each_write = lambda: None
        site.run_for(60)
        now = site.job(job.id)
        assert (now.state, racks_of(now), now.marks.restarts) == ("RUNNING", ["r02", "r03"], 1)
        assert {node for node in job.nodes if node > "r02"} < now.nodes and now.time_limit == 3600
        assert now.marks.note == "moved, because its rack was being emptied"
        assert not site.slurm.reservations().fences and site.job(rival.id).queued
        assert any(step.kind == "Warn" for step in site.steps()) == bool(signal)
        if finished:
            break
    assert point > 6


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"requeue": False}, "it may not be requeued"),
        ({"batch": False}, "it is interactive"),
        ({"required": frozenset({"r01n01"})}, "by name"),
    ],
)
def test_a_job_that_cannot_move_runs_on_and_is_named(site, fields, why):
    job = site.start(4, time_limit=3600)
    site.cluster.change_job(job.id, **fields)
    site.slurm.create_closure(closure_of(site))
    site.run_for(60)
    assert (site.job(job.id).started, site.job(job.id).nodes) == (job.started, job.nodes)
    (said,) = fates(site)
    assert f"Job {job.id} of {job.user}" in said and " until " in said and why in said


def test_a_job_with_nowhere_to_go_is_not_touched_until_there_is_room(site):
    job, other = site.start(4, marks=Marks(4, signal=10)), site.start(8)
    site.slurm.create_closure(closure_of(site))
    site.run_for(400)
    assert not [step for step in site.steps() if step.job == job.id]
    assert "no other rack has room" in fates(site)[0]
    site.cluster.end_job(other.id, "COMPLETED")
    site.run_for(80)
    assert racks_of(site.job(job.id)) in (["r02"], ["r03"])


def test_a_job_is_not_stopped_if_slurm_refuses_its_fence(site):
    job = site.start(4, marks=Marks(4, signal=10))
    site.refusing.add("create_fence")
    site.slurm.create_closure(closure_of(site))
    site.run_for(400)
    assert site.job(job.id).started == job.started
    assert not {"Warn", "Requeue"} & {step.kind for step in site.steps()}


def test_a_move_that_has_not_begun_is_dropped_when_the_rack_opens(site):
    job = site.start(4)
    site.slurm.create_closure(closure_of(site))
    site.refusing.add("requeue")
    site.run_for(3)
    assert site.slurm.reservations().fences
    site.slurm.delete_closure(closure_of(site))
    site.refusing.clear()
    site.run_for(20)
    assert (site.job(job.id).started, site.slurm.reservations().fences) == (job.started, {})


def test_a_job_with_standbys_and_a_borrower_move_too(site):
    job = Supervised(site)
    site.slurm.create_closure(closure_of(site))
    assert racks_of(job.after(60)) == ["r02", "r03"] and len(job.steps) == 2
    site.cluster.end_job(job.id, "COMPLETED")
    site.slurm.delete_closure(closure_of(site))
    borrower = site.start(1, marks=Marks(borrow=True))
    site.slurm.create_closure(closure_of(site, min(borrower.nodes)[:3]))
    site.run_for(60)
    now = site.job(borrower.id)
    assert now.state == "RUNNING" and racks_of(now) != racks_of(borrower)


@pytest.mark.parametrize(("count", "drained"), [(1, 1), (2, 0), (6, 0)])
def test_a_file_system_that_several_nodes_lose_together_drains_none(site, count, drained):
    cause = Signal("disk-read-only", "storage on sda has gone read-only").cause
    for number in range(1, count + 1):
        site.slurm.set_node_comment(f"r01n0{number}", with_report("", cause, RETIRING))
        site.wake()
        site.run_for(1)
    site.run_for(30)
    assert sum(not node.in_service for node in site.cluster.nodes.values()) == drained
