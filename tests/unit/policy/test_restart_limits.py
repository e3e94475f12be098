"""Which restarts use up a limit, and when a requeued job may start, on the cluster in memory."""

import copy
from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import Config, GuardrailSettings, RecoverySettings
from stories import survives_a_fault, with_spares

UNCAPPED = Config(guardrails=GuardrailSettings(drains_per_hour=1000, percent_drained=100))
LAUNCH_FAILED = "launch failed requeued held"
TOO_MANY_LAUNCHES = "launch failure limit exceeded requeued held"


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path, UNCAPPED))


def fail_launch(site, job, reason):
    site.cluster.requeue(job.id)
    site.cluster.change_job(job.id, priority=0, reason=reason)


def test_a_job_that_gets_back_to_work_survives_fifty_faults(site):
    job = site.start(4)
    for fault in range(50):
        assert survives_a_fault(site, job), fault
        site.run_for(4)
    assert site.job(job.id).marks.restarts == 50


def test_a_job_that_breaks_a_node_at_each_start_is_given_up(site):
    job = site.start(4)
    assert [survives_a_fault(site, job) for _ in range(11)] == [True] * 10 + [False]
    assert "limit of 10 restarts" in site.job(job.id).marks.note


def test_short_runs_meet_a_wider_limit_which_a_lasting_run_clears(tmp_path):
    site = with_spares(Site(tmp_path, replace(UNCAPPED, recovery=RecoverySettings(max_restarts=1))))
    job, survived = site.start(4), []
    for seconds in [*[4] * 8, 620, *[4] * 11]:
        survived.append(survives_a_fault(site, job))
        site.run_for(seconds)
    assert survived == [True] * 19 + [False]


def test_a_job_that_keeps_asking_for_restarts_meets_the_limit(site):
    job = site.start(4)
    site.at_each_sleep = lambda: site.job(job.id).request or site.ask(job, Cause.STALL)
    site.run_for(800)
    assert site.job(job.id).marks.restarts == 10


@pytest.mark.parametrize("hold", [LAUNCH_FAILED, TOO_MANY_LAUNCHES])
def test_slurms_hold_for_a_failed_launch_is_lifted_after_the_fence_has_gone(site, hold):
    job = site.start(4)
    assert survives_a_fault(site, job)
    site.run_for(30)
    fail_launch(site, job, hold)
    site.run_for(30)
    assert site.job(job.id).state == "RUNNING"


@pytest.mark.parametrize(("hold", "launches"), [(LAUNCH_FAILED, 10), (TOO_MANY_LAUNCHES, 1)])
def test_a_job_whose_every_launch_fails_stays_held(site, hold, launches):
    job = site.start(4)
    assert survives_a_fault(site, job)
    site.run_for(30)
    site.at_each_sleep = lambda: site.job(job.id).on_nodes and fail_launch(site, job, hold)
    site.run_for(300)
    assert [step.kind for step in site.steps()].count("Release") == launches
    assert site.job(job.id).priority == 0


def test_the_node_that_refused_a_borrowers_launch_is_resumed_and_no_other(site):
    site.cluster.epilog = lambda variables: None
    job = site.start(1, marks=Marks(borrow=True))
    (own,), other = job.nodes, max(site.cluster.nodes)
    site.cluster.change_node(other, add={"drain"}, reason="Duplicate jobid")
    site.run_for(60)
    site.cluster.change_node(own, add={"drain"}, reason="Duplicate jobid")
    fail_launch(site, job, LAUNCH_FAILED)
    site.run_for(30)
    assert [name for name, node in site.cluster.nodes.items() if not node.in_service] == [other]


def test_the_hold_of_a_job_that_we_have_never_requeued_is_left_to_slurm(site):
    site.cluster.epilog = lambda variables: None
    job = site.start(4)
    fail_launch(site, job, LAUNCH_FAILED)
    site.run_for(60)
    assert site.job(job.id).priority == 0


def test_a_limit_that_grows_in_a_requeue_is_set_back(site):
    job = site.start(4, time_limit=600)
    site.at_each_sleep = lambda: (
        site.job(job.id).state == "COMPLETING" and site.cluster.change_job(job.id, time_limit=5400)
    )
    assert survives_a_fault(site, job)
    assert site.job(job.id).time_limit == 600


def lose_without_proof(site, job):
    """Slurm sets a node down of which the roll call cannot say that its jobs have stopped."""
    victim = min(job.nodes)
    site.silent[victim] = (site.cluster.now + 10_000, True)
    site.cluster.change_node(victim, add={"down", "not_responding"}, reason="Not responding")
    return victim


def test_no_second_run_starts_while_the_first_may_work(site):
    job = site.start(8)
    victim = lose_without_proof(site, job)
    site.run_for(60)
    assert site.job(job.id).state == "PENDING"
    site.silent[victim] = (0, True)
    site.run_for(4)
    assert (site.job(job.id).state, job.nodes - site.job(job.id).nodes) == ("RUNNING", {victim})


def test_nor_beside_a_node_that_is_set_down_before_the_roll_call_can_have_missed_it(site):
    job = site.start(8)
    site.cluster.change_node(victim := min(job.nodes), add={"down"}, reason="smoke")
    site.run_for(2)
    site.silent[victim] = (site.cluster.now + 10_000, True)
    site.run_for(20)
    assert site.job(job.id).state == "PENDING"


@pytest.mark.parametrize("slurms_delay", [120, 10])  # which follows AuthInfo=cred_expire
def test_nor_while_slurm_ends_a_run_whose_start_its_controller_has_forgotten(
    tmp_path, monkeypatch, slurms_delay
):
    monkeypatch.setattr("slurm_nvl.slurm.memory.cluster.REQUEUE_DELAY", slurms_delay)
    site = Site(tmp_path, replace(UNCAPPED, recovery=RecoverySettings(give_up_after=10)))
    job, cluster = site.start(4), site.cluster
    saved = copy.deepcopy((cluster.jobs, cluster.nodes, cluster.reservations))
    assert survives_a_fault(site, job)
    cluster.jobs, cluster.nodes, cluster.reservations = saved
    cluster.started = cluster.now
    site.run_for(20)
    assert site.job(job.id).state == "PENDING"
    site.run_for(15)
    assert site.job(job.id).state == "RUNNING"


def test_a_borrower_waits_for_that_proof_too(site):
    job = site.start(4, marks=Marks(4, borrow=True))
    lose_without_proof(site, job)
    site.run_for(60)
    assert site.job(job.id).state == "PENDING"


def test_without_proof_the_job_starts_when_slurm_would_start_it(site):
    job, lost_at = site.start(12), site.cluster.now
    lose_without_proof(site, job)
    site.run_for(130)
    assert site.job(job.id).state == "RUNNING"
    assert 120 <= site.job(job.id).started - lost_at <= 121


def test_no_held_borrower_keeps_the_last_spare_from_a_recovery(site):
    """Slurm deletes no reservation that a job names, and starts no job on a node of two."""
    for name in site.slurm.reservations().spare_nodes - {"r01n05"}:
        site.slurm.drain_node(name, "firmware", "")
    job = site.start(4)
    site.run_for(15)
    site.cluster.submit(1, priority=0, reservation="nvl-spares", state="REQUEUE_HOLD")
    assert survives_a_fault(site, job)
