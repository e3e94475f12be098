"""Jobs that hang, and restarts that their owners ask for."""

import json
import re

import pytest

from harness.cluster import wait
from harness.lockstep import PLAIN, install, under_way, watched
from harness.standby import StandbyJob

HOME = "/home/researcher"
RECORDS = f"{HOME}/.local/state/slurm-nvl"
FLAGS = ("--nvl-stall=6s", "--nvl-progress=^step [0-9]+")


@pytest.fixture
def lab(small_site):
    install(small_site)
    return small_site


def evidence(lab, job):
    return lab.run("sh", "-c", f"cat slurm-{job}.stall-*.txt")


def test_a_frozen_rank_is_named_and_left_and_the_job_keeps_only_its_time_left(lab):
    options = ("-N4", "--time=60", "--comment=mine", "--export=NIL", *FLAGS)
    job = lab.submit(*options, script=PLAIN, using="nvl-sbatch")
    before = watched(lab, job).nodes
    victim = sorted(before)[2]
    lab.lab.fail(victim, "stall")
    assert before - under_way(lab, job, restarts=1).nodes == {victim}
    assert f"{victim} is named: its tasks there are stopped." in evidence(lab, job)
    assert f"[nvl suspect: named by job {job} at " in lab.admin("show", "node", victim)
    lab.run("slurm-nvl", "health", "check", "--report", "--node", victim, root=True)
    assert "named by job" in lab.admin("show", "node", victim)
    lab.wait_no_fence()
    assert (lab.drained(), lab.field(job, "Comment")) == (set(), "mine")
    assert lab.field(job, "TimeLimit") == "59:00"
    why = lab.why(job)
    assert f"restarted because it stalled on {victim}" in why and f"{victim} was named" in why
    assert f"requeue job {job}: it stalled on {victim}" in lab.run("slurm-nvl", "events", root=True)


def test_a_job_with_a_standby_is_swapped(lab):
    script = "#!/bin/bash\n#NVL --nvl-standby=1 --nvl-stall 6s --nvl-heartbeat='beat-%j'\n"
    lab.write(f"{HOME}/job.sh", f"{script}nvl-srun ./work.sh\n")
    job = lab.submit("-N3", "job.sh")
    victim = sorted(watched(lab, job).nodes)[1]
    lab.lab.fail(victim, "stall")
    view = under_way(lab, job, attempt=1)
    assert (view.restarts, victim in view.nodes, lab.drained()) == (0, True, set())
    wait("the request to go", lambda: lab.field(job, "Comment") in ("", "(null)"))


def test_a_deadlock_names_no_node_and_is_given_up_when_restarts_bring_nothing(lab):
    lab.configure("stalls: {restart_gap: 0, startup: 8}")
    job = lab.submit("-N3", *FLAGS, script=PLAIN, using="nvl-sbatch")
    before = watched(lab, job).nodes
    lab.run("touch", "deadlock")
    wait("the end", lambda: "restarts bring no progress" in lab.job(job).comment, limit=120)
    view = lab.job(job)
    assert (view.state, view.restarts, view.nodes) == ("RUNNING", 2, before)
    assert evidence(lab, job).count("No node is named") == 3
    assert "[nvl" not in lab.admin("show", "nodes")


def test_a_suspension_a_slow_start_and_a_costly_pattern_restart_nothing(lab):
    suspended = lab.submit("-N2", *FLAGS, script=PLAIN, using="nvl-sbatch")
    slow = "#!/bin/bash\necho a banner\nsleep 15\nsrun ./work.sh\n"
    late = lab.submit("-N1", "--nvl-stall=5s", script=slow, using="nvl-sbatch")
    bait = f"#!/bin/bash\nwhile sleep 1; do echo {'a' * 60}b; done\n"
    flags = ("--nvl-stall=5s", "--nvl-startup=5s", "--nvl-progress=^(a+)+$")
    costly = lab.submit("-N1", *flags, script=bait, using="nvl-sbatch")
    under_way(lab, suspended)
    lab.admin("suspend", suspended)
    under_way(lab, late, step=10)
    lab.admin("resume", suspended)
    under_way(lab, suspended, step=20)
    wait("the word to its owner", lambda: "cannot be watched" in lab.job(costly).comment)
    assert "pattern is too slow" in lab.why(costly)
    assert [view.restarts for view in lab.jobs().values()] == [0, 0, 0]
    assert "stall" not in lab.run("ls")


def test_with_no_flags_the_owner_is_told_and_only_a_site_can_have_the_job_restarted(lab):
    stalls = "learn_after: 1, least_quiet: 5, least_stall: 8, restart_qos: urgent"
    lab.configure(f"stalls: {{{stalls}}}\nhealth: {{interval: 299}}")
    told = lab.submit("-N2", script=PLAIN)
    restarted = lab.submit("-N2", "--qos=urgent", script=PLAIN)
    for job in (told, restarted):
        lab.wait_for_rhythm(job)
    assert 0 < json.loads(lab.run("slurm-nvl", "why", "--json", told))["progress"]["usual_pace"] < 3
    for job in (told, restarted):
        lab.lab.fail(max(lab.job(job).nodes), "stall")

    def restarted_despite_notices():
        lab.attempt("scontrol", "notify", restarted, "slurm-nvl: this is no progress", root=True)
        return lab.job(restarted).restarts

    wait("the restart", restarted_despite_notices)
    under_way(lab, restarted, restarts=1)
    wait("the warning", lambda: "may have hung" in lab.output(told))
    assert "may have hung" in lab.run("slurm-nvl", "events", "--job", told, root=True)
    assert lab.job(told).restarts == 0
    assert not re.search("slurm-nvl|stall", lab.run("ls", "-a"))
    assert f"{told}-" in lab.run("ls", RECORDS)
    lab.run("scancel", told)
    wait("its record to go", lambda: not re.search(f"^{told}-", lab.run("ls", RECORDS), re.M))


def test_only_its_owner_restarts_a_job_and_not_again_at_once(lab):
    lab.configure("daemon: {idle_interval: 120, glance_interval: 120}")
    lab.wait_for_roll_call()  # which follows the new daemon's first pass
    job = lab.start("-N4", user="alice")
    before, own = lab.job(job).nodes, lab.start("-N1")
    victim = max(before)
    refused = lab.attempt("slurm-nvl", "restart", job)
    assert refused.returncode and "one of your own" in refused.stderr
    tag = f"Comment=nvl-restart={lab.field(job, 'StartTime')}:owner:1:{victim}"
    assert lab.attempt("scontrol", "update", f"JobId={job}", tag).returncode
    assert "has no node" in lab.attempt("slurm-nvl", "restart", own, "--without", victim).stderr

    lab.run("slurm-nvl", "restart", job, "--without", victim, user="alice")

    assert before - lab.wait_running(job, restarts=1).nodes == {victim}
    assert "only just been restarted" in lab.attempt("slurm-nvl", "restart", job, root=True).stderr
    assert (lab.drained(), lab.job(own).restarts) == (set(), 0)


def test_an_owner_leaves_a_straggler_with_a_checkpoint_and_no_requeue(lab):
    job = StandbyJob(lab, "--nvl-signal=USR2", nodes=2)
    assert "standby" in lab.run("slurm-nvl", "restart", job.id, "--without", job.first[1])
    assert job.ranks("0.1") == [job.first[0], *job.standbys]
    assert lab.read(f"{HOME}/saved-{job.id}").count("saved") == 2
    job.wait_until_without(job.first[1])
    job.finish()
