"""The restarts that a watchdog or an owner asks for, on the cluster in memory."""

import contextlib
import itertools

import pytest

from harness.memory import Killed, Site
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Notice
from slurm_nvl.model.reports import accused_at
from slurm_nvl.model.settings import Config, StallSettings
from stories import Supervised, after, assert_recovered, count_reads, kill_at, with_spares


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path))


def kinds(site):
    return [step.kind for step in site.steps()]


def drained(site):
    return [name for name, node in site.cluster.nodes.items() if not node.in_service]


@pytest.mark.parametrize("kind", [Cause.STALL, Cause.OWNER])
def test_the_named_node_is_left_and_marked_whenever_the_daemon_is_killed(tmp_path, kind):
    for point in itertools.count(1):
        (tmp_path / str(point)).mkdir()
        site = with_spares(Site(tmp_path / str(point)))
        job, rival = site.start(8), site.start(8)
        victim, finished = min(job.nodes), False
        site.ask(job, kind, victim)
        kill_at(site, point)
        with contextlib.suppress(Killed):
            site.run_for(20)
            finished = True
        site.at_each_write = lambda: None
        site.run_for(20)
        assert_recovered(site, job, rival, victim)
        assert accused_at(site.cluster.nodes[victim].comment) and drained(site) == []
        assert site.job(job.id).own_comment is None
        if finished:
            break
    assert point > 10


def test_a_wake_up_that_names_the_job_brings_the_pass_forward(site):
    job = site.start(4)
    asked = after(site, 13, lambda: site.ask(job, Cause.OWNER))
    site.run_for(30)
    (requeue,) = [step for step in site.steps() if step.kind == "Requeue"]
    assert requeue.at - asked <= 0.5 and site.job(job.id).nodes == job.nodes


def test_restarts_are_spaced_out_and_gain_the_job_no_time(site):
    job = site.start(4, time_limit=3600)
    site.at_each_sleep = lambda: site.job(job.id).request or site.ask(job, Cause.STALL)
    site.run_for(300)
    now = site.job(job.id)
    assert now.marks.restarts == 5 and now.due <= job.due + 30  # each restart takes 3 s


@pytest.mark.parametrize("evicts", [False, True])
def test_no_borrower_is_evicted_unless_the_site_allows_it(tmp_path, evicts):
    site = with_spares(Site(tmp_path, Config(stalls=StallSettings(evict_borrowers=evicts))))
    job = site.start(12)
    borrowers = [site.cluster.submit(1, marks=Marks(borrow=True)) for _ in range(6)]
    site.run_for(40)
    assert all(site.job(each).on_nodes for each in borrowers)
    site.ask(job, Cause.OWNER, min(job.nodes))
    site.run_for(30)
    now = site.job(job.id)
    assert (now.marks.restarts, min(job.nodes) in now.nodes) == (1, not evicts)
    assert kinds(site).count("Requeue") == 1 + evicts
    assert ("no node was free" in now.marks.note) != evicts


def test_another_jobs_node_cannot_be_named(site):
    job, other = site.start(4), site.start(4)
    site.ask(job, Cause.STALL, min(other.nodes))
    site.run_for(30)
    assert (site.job(job.id).nodes, site.job(other.id)) == (job.nodes, other)
    assert "Accuse" not in kinds(site)


def test_named_nodes_swap_no_other_job_and_raise_no_incident(site, caplog):
    run = Supervised(site, signal=12)
    for name in ["r02n01", *(f"r01n0{number}" for number in range(1, 6))]:
        site.slurm.set_node_comment(name, "[nvl suspect: named by job 9 at 1]")
    assert run.after(60).swaps.left == () and "incident" not in caplog.text


@pytest.mark.parametrize(("kind", "signals"), [(Cause.STALL, 0), (Cause.OWNER, 1)])
@pytest.mark.parametrize("standby", [0, 1])
def test_only_a_job_that_still_works_gets_its_checkpoint_signal(site, kind, signals, standby):
    job = Supervised(site, signal=12).job if standby else site.start(8, marks=Marks(4, signal=12))
    site.ask(job, kind, "r01n02")
    site.run_for(60)
    now = site.job(job.id)
    assert (kinds(site).count("Warn"), now.marks.restarts) == (signals, 1 - standby)
    works_there = "r01n02" in now.nodes.difference(now.swaps.left)
    assert (works_there, now.request, drained(site)) == (False, None, [])


def test_a_job_that_may_not_be_requeued_and_a_quiet_one_are_only_told(site):
    fixed, quiet = site.start(4, requeue=False), site.start(4)
    site.ask(fixed, Cause.STALL, min(fixed.nodes))
    site.ask(quiet, Notice.QUIET)
    site.run_for(30)
    assert "it stalled; slurm-nvl does not restart" in site.job(fixed.id).marks.note
    assert "may have hung" in site.job(quiet.id).marks.note
    assert set(kinds(site)) == {"SetSpares", "Tell", "RestoreComment"}


def test_a_user_who_keeps_asking_to_be_told_brings_no_pass_forward(site):
    job, reads = site.start(4), count_reads(site)
    site.at_each_sleep = lambda: site.ask(job, Notice.QUIET)
    site.run_for(115)
    assert reads["snapshot"] == 10


def test_a_request_from_before_a_long_pause_is_dropped(site):
    job = site.start(4)
    site.ask(job, Cause.STALL)
    site.cluster.sleep(1000)
    site.run_for(30)
    assert (site.job(job.id).marks.restarts, site.job(job.id).request) == (0, None)


def test_hangs_that_keep_coming_in_one_rack_name_it_and_drain_nothing(tmp_path, caplog):
    site = Site(tmp_path)
    job = site.start(12)
    for count, node in enumerate(sorted(name for name in job.nodes if name < "r02")[:4]):
        assert "keep hanging" not in caplog.text, count
        site.ask(site.job(job.id), Cause.STALL, node)
        site.run_for(100)
    assert "jobs keep hanging in rack r01: 4 hangs" in caplog.text and drained(site) == []
