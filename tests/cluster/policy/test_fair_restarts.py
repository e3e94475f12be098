"""A restart takes nothing from other users, gains its job nothing, and leaves no job held."""

import pytest

from harness.cluster import wait
from restarts import OURS, assert_restarts_in_place, wait_for_reason

RESTARTS_ITSELF = """#!/bin/bash
trap "" TERM
srun sleep infinity &
while [ ! -e /tmp/go ]; do sleep 0.2; done
slurm-nvl restart "$SLURM_JOB_ID"
wait
"""
ENDS_WHEN_TOLD = """#!/bin/bash
trap 'while [ ! -e /tmp/go ]; do sleep 0.2; done; exit' TERM
srun sleep infinity &
wait
"""


@pytest.mark.full_racks  # six tasks wait in their fences while six others run
def test_an_array_that_restarts_itself_keeps_no_other_user_waiting(small_site):
    site = small_site
    array = site.submit("-N1", "--array=0-99%6", script=RESTARTS_ITSELF)
    wait("six tasks", lambda: len(site.tasks()) == 6)
    wait_for_reason(site, f"{array}_99", "JobArrayTaskLimit")
    site.write("/tmp/go", "")
    wait("a restart", lambda: any(task.restarts for task in site.jobs().values()))
    assert "nvl-quota" not in site.reservations()
    site.wait_running(site.submit("-N2", user="bob"), limit=15)
    assert "keeps its quota" not in site.run("slurm-nvl", "events", root=True)


def test_a_shortened_time_limit_does_not_become_the_max_wall(small_site):
    site = small_site
    site.run("sacctmgr", "-i", "modify", "user", "researcher", "set", "MaxWall=90", root=True)
    wait("the limit", lambda: "MaxWallPJ=90" in site.admin("show", "assoc_mgr", "flags=assoc"))
    job = site.start("-N4", "--time=10")
    site.wait_for_age(job, 1)
    site.run("slurm-nvl", "restart", job)
    nodes = site.wait_for_tasks(job, restarts=1).nodes
    site.wait_no_fence()
    assert site.field(job, "TimeLimit") == "9:00"
    site.lab.fail(min(nodes))
    site.wait_for_tasks(job, restarts=2)
    assert site.field(job, "TimeLimit") == "9:00"

    site.wait_no_fence()
    site.lab.service("daemon", "stop")
    site.run("scontrol", "requeue", job)
    site.wait_state(job, "PENDING")
    assert site.field(job, "TimeLimit") == "9:00"


def test_a_job_restarts_though_slurm_is_reconfigured_while_its_old_run_ends(small_site):
    site = small_site
    job = site.start("-N4", script=ENDS_WHEN_TOLD)
    before = site.job(job).nodes
    site.lab.fail(max(before))
    site.wait_state(job, "COMPLETING")
    site.add_to_slurm_conf()
    site.write("/tmp/go", "")
    wait("its tasks", lambda: len(site.tasks() - {max(before)}) == 4)
    assert (site.job(job).state, site.drained()) == ("RUNNING", {max(before)})


def test_failed_launches_with_progress_between_them_do_not_add_up_to_a_hold(small_site):
    site = small_site
    prolog = '#!/bin/sh\n! rm "/tmp/bad/$SLURMD_NODENAME"\n'
    site.write("/etc/slurm/site-prolog.sh", prolog, "755")
    site.add_to_slurm_conf("MaxBatchRequeue=2", "PrologFlags=Alloc")
    site.configure("guardrails: {drains_per_rack: 9, percent_drained: 100}")
    site.run("mkdir", "/tmp/bad", root=True)
    job = site.start("-N4")
    for restarts in (2, 4):
        nodes = site.job(job).nodes
        site.write(f"/tmp/bad/{min(nodes)}", "")
        site.lab.fail(max(nodes))
        site.wait_for_tasks(job, restarts, limit=40)
        site.wait_for_age(job, 5)


@pytest.mark.parametrize("nice", [0, pytest.param(2000, marks=pytest.mark.thorough)])
def test_a_priority_that_was_raised_for_a_restart_is_the_jobs_own_again(small_site, nice):
    site = small_site
    site.admin("create", "ReservationName=a", "Nodes=r01n[05-10]", *OURS)
    job = site.start("-N4", "--reservation=a", "--qos=capped", f"--nice={nice}")
    rival = site.submit("-N6", "--reservation=a", "--qos=capped", "--nice=0")
    site.admin("update", f"JobId={rival}", "Priority=500000")
    before = int(site.field(job, "PriorityLong"))
    assert_restarts_in_place(site, job)
    assert int(site.field(job, "PriorityLong")) == pytest.approx(before, rel=0.05)
    if not nice:  # Slurm never works a fixed priority out again
        site.admin("update", f"JobId={job}", "SiteFactor=1000")
        site.admin("requeue", job)
        wait("a higher priority", lambda: int(site.field(job, "PriorityLong")) > before + 500)


@pytest.mark.all_spares
def test_a_borrower_that_is_requeued_and_held_keeps_no_restart_from_the_last_spare(small_site):
    site = small_site
    *_, spare, last = site.rack("r01")
    site.admin("update", f"NodeName={last}", "State=DRAIN", "Reason=firmware")
    job = site.start(site.slices())
    wait("one spare", lambda: site.spares() == {spare})
    site.lab.service("daemon", "stop")
    borrower = site.submit("-N1", "--nvl-borrow", using="nvl-sbatch")
    site.admin("update", f"JobId={borrower}", "ReservationName=nvl-spares")  # as the daemon does
    site.wait_for_tasks(borrower)
    site.run("scontrol", "requeuehold", "State=SpecialExit", borrower)
    site.wait_state(borrower, "SPECIAL_EXIT")
    site.lab.service("daemon", "start")
    assert_restarts_in_place(site, job)
