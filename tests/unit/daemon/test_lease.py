"""Two controllers' daemons, each with a state folder of its own and a folder that they share."""

import copy
import json
import os
from dataclasses import replace

import pytest

from harness.memory import Killed, Site
from slurm_nvl.daemon.lease import Lease, Superseded
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import NoAnswer
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.settings import Config, GuardrailSettings
from stories import assert_recovered, hit, kill_at


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path / "primary", Config(guardrails=GuardrailSettings(4, 100, 2)))
    site.shared = tmp_path / "shared"
    assert site.daemon(on(site, "primary")).run_once()
    return site


def on(site, host):
    """From here on the site's daemon is that host's. Gives its lease."""
    folder = str(site.shared.with_name(host))
    site.config = replace(site.config, daemon=replace(site.config.daemon, state_dir=folder))
    return Lease(site.shared, 15, site, host)


@pytest.mark.parametrize("point", range(1, 9))
def test_the_backup_finishes_a_recovery_once_the_lease_has_run_out(site, point):
    job, rival, victim = hit(site)
    kill_at(site, point)
    with pytest.raises(Killed):
        site.run_for(10, on(site, "primary"))
    site.at_each_write, died = lambda: None, site.time()
    site.run_for(60, on(site, "backup"))
    assert 25 <= site.steps()[0].at - died <= 35
    assert_recovered(site, job, rival, victim)


def test_the_backup_reads_nothing_for_as_long_as_the_primary_runs(site):
    backup, reads = site.daemon(on(site, "backup")), []
    primary, snapshot = on(site, "primary"), site.slurm.snapshot
    site.slurm.snapshot = lambda: reads.append(site.time()) or snapshot()

    def try_the_backup():
        with pytest.raises(Superseded, match="primary"):
            backup.one_pass()

    site.at_each_sleep = try_the_backup
    site.run_for(119, primary)
    assert len(reads) == 10


def test_the_hourly_cap_counts_the_drains_of_both(site):
    for host, node in (("primary", "r01n01"), ("backup", "r02n01"), ("primary", "r03n01")):
        lease = on(site, host)
        site.cluster.sleep(100)
        site.report(node)
        assert site.daemon(lease).run_once()
        if not site.slurm.node(node).in_service:  # so that only the history knows of that drain
            site.slurm.resume_node(node, "")
    assert site.slurm.reservations().tripped


def test_a_daemon_that_was_frozen_in_a_pass_takes_none_of_its_remaining_steps(site):
    job, _, _ = hit(site)
    primary = site.daemon

    def freeze():
        site.cluster.sleep(40)
        Lease(site.shared, 15, site, "backup").take()

    frozen = iter([freeze])
    site.at_each_write = lambda: next(frozen, lambda: None)()
    with pytest.raises(Superseded, match="backup"):
        primary(on(site, "primary")).one_pass()
    assert (site.steps()[-1].kind, site.job(job.id).nodes) == ("Drain", job.nodes)


def test_a_daemon_that_cannot_reach_slurm_lets_the_lease_go(site):
    def unreachable():
        raise NoAnswer("munge is down here")

    site.slurm.snapshot = unreachable
    site.run_for(31, on(site, "primary"))
    assert Lease(site.shared, 15, site, "backup").require_free().host == "primary"


def test_under_cron_the_lease_stays_with_one_host_until_it_misses_a_run(site):
    site.report("r01n01")
    for in_service in (True, False):
        site.cluster.sleep(60)
        assert site.daemon(on(site, "backup")).run_once()
        assert site.slurm.node("r01n01").in_service == in_service


def test_of_two_that_find_the_lease_free_at_once_one_gets_it(site, monkeypatch):
    site.cluster.sleep(100)
    first, second, link = on(site, "a"), on(site, "b"), os.link

    def lose_the_race(*paths):
        monkeypatch.setattr(os, "link", link)
        second.take()
        link(*paths)

    monkeypatch.setattr(os, "link", lose_the_race)
    with pytest.raises(Superseded, match="on b "):
        first.take()
    assert sorted(os.listdir(site.shared)) == ["history.json", "lease.2"]


def with_slurms_state_of_now(site):
    """Gives what makes Slurm forget all that it learns from now on, as a crash may."""
    cluster = site.cluster
    saved = copy.deepcopy((cluster.nodes, cluster.jobs, cluster.reservations, cluster._ending))

    def forget():
        cluster.nodes, cluster.jobs, cluster.reservations, cluster._ending = saved

    return forget


@pytest.mark.parametrize("found", ["RUNNING", "FAILED"])
def test_a_recovery_that_the_next_controller_knows_nothing_of_is_made_again(site, found):
    job, rival = site.start(8), site.start(8)
    forget = with_slurms_state_of_now(site)
    site.report(victim := min(job.nodes))
    site.daemon(on(site, "primary")).one_pass()
    assert site.job(job.id).state != "RUNNING"
    forget()
    site.cluster.now += 100
    if found == "FAILED":  # its script's end has reached the new controller
        site.cluster.epilog = lambda variables: None
        site.cluster.end_job(job.id, "FAILED")
    site.run_for(20, on(site, "backup"))
    assert_recovered(site, job, rival, victim)
    history = json.loads((site.shared / "history.json").read_text())
    assert (len(history["drains"][victim]), history["unsaved"]) == (1, {})


def fence_as_an_epilog_does(site, job):
    now = int(site.time())
    site.slurm.create_fence(Fence(job.id, job.user, job.nodes, job.nodes, now, now + 120))


def test_an_epilogs_fence_is_not_taken_for_the_one_that_slurm_has_lost(site):
    job, rival = site.start(8), site.start(8)
    forget = with_slurms_state_of_now(site)
    site.report(victim := min(job.nodes))
    site.daemon(on(site, "primary")).one_pass()
    forget()
    site.cluster.now += 100
    fence_as_an_epilog_does(site, job)
    site.run_for(20, on(site, "backup"))
    assert_recovered(site, job, rival, victim)


def restart_and_forget(site):
    """Slurm forgets the owner's request, and the requeue that has ended the job's processes."""
    job, rival = site.start(8), site.start(8)
    forget = with_slurms_state_of_now(site)
    site.ask(job, Cause.OWNER)
    site.daemon(on(site, "primary")).one_pass()
    forget()
    site.cluster.now += 100
    return job, rival


@pytest.mark.parametrize("fenced", [False, True])
@pytest.mark.parametrize("found", ["RUNNING", "FAILED"])
def test_a_requested_restart_that_slurm_has_lost_is_made_again(site, found, fenced):
    job, rival = restart_and_forget(site)
    if fenced:
        fence_as_an_epilog_does(site, job)
    if found == "FAILED":
        site.cluster.epilog = lambda variables: None
        site.cluster.end_job(job.id, "FAILED")
    site.run_for(20, on(site, "backup"))
    now = site.job(job.id)
    assert (now.state, now.nodes, now.marks.restarts) == ("RUNNING", job.nodes, 1)
    assert (site.slurm.reservations().fences, site.job(rival.id).state) == ({}, "PENDING")


@pytest.mark.parametrize("why", ["never requeued", "cancelled", "succeeded by another"])
def test_a_lost_request_requeues_no_job_that_may_not_be_due_a_restart(site, why):
    if why == "never requeued":
        site.refusing.add("requeue")
    job, _ = restart_and_forget(site)
    site.refusing.clear()
    site.cluster.epilog = lambda variables: None
    if why == "cancelled":
        site.cluster.end_job(job.id, "CANCELLED")
    if why == "succeeded by another":
        site.start(8, dependency=f"afterany:{job.id}(unfulfilled)")
        site.cluster.end_job(job.id, "FAILED")
    site.run_for(20, on(site, "backup"))
    assert "Requeue" not in [step.kind for step in site.steps()]


def test_a_lost_fence_that_slurm_refuses_holds_up_no_other_work(site):
    job, _ = restart_and_forget(site)
    site.cluster.epilog = lambda variables: None
    site.cluster.end_job(job.id, "FAILED")
    site.refusing.add("create_fence")
    site.report("r03n01")
    site.shared.with_name("backup").mkdir()
    backup = site.daemon(on(site, "backup"))
    backup.one_pass()
    backup.one_pass()
    assert (site.job(job.id).state, site.slurm.node("r03n01").in_service) == ("COMPLETING", False)


def test_a_fence_that_is_deleted_after_slurm_has_saved_it_stays_deleted(site):
    job, _, victim = hit(site)
    site.refusing.add("requeue")
    site.run_for(11, on(site, "primary"))
    site.slurm.delete_fence(site.slurm.reservations().fences[job.id])
    site.slurm.resume_node(victim, "")
    site.run_for(20, on(site, "primary"))
    assert (site.slurm.node(victim).in_service, site.slurm.reservations().fences) == (True, {})
