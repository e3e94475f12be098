"""The quota guard holds everyone's jobs back, so no user may raise it, and its time is bounded."""

from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.settings import Config, GuardrailSettings, RecoverySettings
from slurm_nvl.model.spans import HOUR
from stories import survives_a_fault, with_spares

HOLD = 10


@pytest.fixture
def site(tmp_path):
    """A job always waits there for the share of a limit that any other would give up."""
    recovery = RecoverySettings(quota_hold=HOLD, max_restarts=100)
    site = with_spares(
        Site(
            tmp_path,
            Config(
                recovery=recovery,
                guardrails=GuardrailSettings(drains_per_hour=1000, percent_drained=100),
            ),
        )
    )
    rival, listed = site.cluster.submit(4, priority=0), site.slurm.jobs
    waiting = replace(site.job(rival), priority=1, reason="QOSGrpNodeLimit")
    site.slurm.jobs = lambda: listed() | {rival: waiting}
    return site


def guarded_seconds(site):
    """Return a set that gains each second in which the guard stands."""
    seconds = set()
    site.at_each_sleep = lambda: site.slurm.reservations().guard and seconds.add(int(site.time()))
    return seconds


@pytest.mark.parametrize("kind", [Cause.STALL, Cause.OWNER])
@pytest.mark.parametrize("names_a_node", [False, True])
def test_no_guard_stands_for_a_restart_that_a_job_asks_for(site, kind, names_a_node):
    job, seconds = site.start(4), guarded_seconds(site)
    site.ask(job, kind, min(job.nodes) if names_a_node else "")
    site.run_for(30)
    assert (site.job(job.id).marks.restarts, seconds) == (1, set())


def test_the_guard_stands_for_no_longer_than_its_share_of_an_hour(site):
    job, seconds = site.start(4), guarded_seconds(site)
    for _ in range(15):
        assert survives_a_fault(site, job)
        site.run_for(2)
    assert HOLD / 2 < len(seconds) <= HOLD * 1.5  # which counts each part of a second as a whole
    site.cluster.sleep(HOUR)
    seconds.clear()
    assert survives_a_fault(site, job) and seconds


def test_a_job_that_asks_for_a_restart_and_grows_is_not_put_ahead_of_the_queue(site):
    job = site.start(4)
    site.ask(job, Cause.OWNER)
    site.at_each_sleep = lambda: (
        site.job(job.id).state == "COMPLETING" and site.cluster.change_job(job.id, size=16)
    )
    site.run_for(10)
    assert (site.job(job.id).reservation, site.slurm.reservations().fences) == ("", {})


def test_a_restart_in_the_last_minute_wins_no_more_time_in_the_fence(site):
    job = site.start(12, time_limit=120)
    other = site.start(12, user="bob")
    site.run_for(80)
    site.ask(job, Cause.OWNER)
    site.cluster.change_job(other.id, priority=2)
    site.run_for(20)
    assert (site.job(job.id).state, site.job(other.id).state) == ("PENDING", "RUNNING")
