"""What the controller is asked, by its own counts. scripts/benchmark load has the rates."""

import time

import pytest

from harness.calls import calls, reset_calls
from harness.cluster import LONG_HOLD, wait
from harness.story import Story


def test_a_wake_up_starts_a_recovery_that_no_poll_would(small_site):
    lab = small_site
    lab.configure("daemon: {idle_interval: 120, glance_interval: 120}")
    lab.wait_for_roll_call()  # which follows the new daemon's first pass
    story = Story(lab, nodes=4)
    reset_calls(lab)
    lab.run("bash", "-c", "for n in {1..500}; do echo drain r01n01 >/dev/udp/lab/6829; done")
    wait("a glance", lambda: calls(lab)["REQUEST_RESERVATION_INFO"])
    assert (calls(lab)["REQUEST_JOB_INFO"], lab.drained()) == (0, set())
    lab.lab.fail(min(story.nodes))
    job = lab.wait_running(story.job, restarts=1, limit=60)
    assert story.nodes - job.nodes == {min(story.nodes)}


@pytest.mark.parametrize("order", [pytest.param("probe", marks=pytest.mark.thorough), "job"])
def test_with_wake_ups_switched_off_a_job_is_recovered_all_the_same(small_site, order):
    small_site.configure(f"daemon: {{wake_port: 0}}\n{LONG_HOLD}")
    assert ":6829" not in small_site.run("ss", "-Hlun")
    assert Story(small_site, nodes=4).fail(1, order).kept_racks


def test_a_watcher_asks_slurm_only_while_something_is_on_record_about_its_node(small):
    lab = small
    lab.write("/etc/slurm/count.sh", '#!/bin/sh\necho "$SLURMD_NODENAME" >>/tmp/checks\n', "755")
    lab.configure("health: {interval: 1, scripts: {count: /etc/slurm/count.sh}}")
    lab.lab.service("daemon", "stop")  # whose own calls would be counted

    def check_each_node(times):
        lab.write("/tmp/checks", "")
        wait("checks", lambda: all(map(lab.read("/tmp/checks").count, lab.lab.spec.nodes)))
        enough = times * len(lab.lab.spec.nodes)
        wait("more checks", lambda: len(lab.read("/tmp/checks").split()) >= enough)

    check_each_node(3)
    reset_calls(lab)
    check_each_node(5)
    assert calls(lab).total() <= 4  # for the nodes whose turn it was, and not two for each check
    lab.admin("update", "NodeName=r01n05", "State=DRAIN", "Reason=nvl: lost by Slurm")
    lab.cron().check_returncode()
    wait("clean checks", lambda: "[nvl clean: 3]" in lab.admin("show", "node", "r01n05"), limit=20)


def test_a_job_that_fails_by_itself_has_no_one_fetch_every_node(small_site):
    lab = small_site
    lab.lab.service("daemon", "stop")  # whose own calls would be counted
    job = lab.start(lab.slices())
    lab.wait_for_age(job, 3)
    reset_calls(lab)
    lab.crash_application(job)
    lab.wait_state(job, "FAILED")
    made = calls(lab)
    assert (made["REQUEST_NODE_INFO"], made["REQUEST_JOB_INFO"]) == (0, 0), made
    assert lab.slice <= made["REQUEST_NODE_INFO_SINGLE"] <= 2 * lab.slice, made


@pytest.mark.parametrize("found_by", ["watcher", pytest.param("NHC", marks=pytest.mark.thorough)])
def test_a_large_job_is_held_for_crons_next_run_if_one_node_is_in_trouble(small_site, found_by):
    lab = small_site
    lab.configure("recovery: {fault_grace: 20}")  # of which so young a job gets half
    lab.lab.service("daemon", "stop")
    story = Story(lab)
    victim = sorted(story.nodes)[-2]
    if found_by == "NHC":
        lab.admin("update", f"NodeName={victim}", "State=DRAIN", "Reason=NHC: a drill")
    lab.die_first(story.job)
    died = time.time()
    if found_by == "watcher":
        wait("a clean probe", lambda: lab.run("ls", f"/run/lab/checks/{victim}/checked"))
        lab.lab.fail(victim)
    reset_calls(lab)
    wait("twice the hold's usual time", lambda: time.time() > died + 20)
    assert (lab.job(story.job).state, calls(lab)["REQUEST_NODE_INFO"]) == ("RUNNING", 0)
    lab.cron().check_returncode()
    assert story.nodes - lab.wait_running(story.job, restarts=1).nodes == {victim}
