"""Settings that real sites have, and that a plain lab does not."""

import json
import subprocess
import time

import pytest

from harness.cluster import SLOW_TO_END, wait
from harness.story import Story
from slurm_nvl.model.hostlist import fold


def test_a_fence_starts_at_once_in_the_last_hour_of_summer_time(small):
    # A zone whose summer time began half a year ago and ends in half an hour, by its own clock.
    end = time.gmtime(time.time() + 3600 + 1800)
    day = end.tm_yday - 1
    zone = f"WIN0SUM,{(day + 180) % 365}/0,{day}/{end.tm_hour}:{end.tm_min:02}"
    small.lab.service("daemon", "stop")
    resume = small.stall_epilogs()
    story = Story(small)
    small.lab.fail(min(story.nodes))
    wait("the report", lambda: small.reported(min(story.nodes)))
    command = ["env", f"TZ={zone}", "slurm-nvl", "daemon", "--once"]
    with subprocess.Popen(small.lab.command(command, root=True)):
        try:
            wait("the fence", small.fences)
            assert "State=ACTIVE" in small.admin("show", "reservation", f"nvl-fence-{story.job}")
        finally:
            resume()
    assert story.nodes - small.wait_running(story.job, 1).nodes == {min(story.nodes)}


def test_json_in_admin_comment_stays_json(small):
    plugin = """
function slurm_job_submit(job) job.admin_comment = '{"team": {"id": 7}}' return 0 end
function slurm_job_modify() return 0 end"""
    small.write("/etc/slurm/job_submit.site.lua", plugin)
    small.configure("{}")
    small.add_to_slurm_conf()
    story = Story(small)
    assert json.loads(small.job(story.job).comment)["team"] == {"id": 7}
    assert story.fail().kept_racks
    stored = json.loads(small.job(story.job).comment)
    assert (stored["team"], "restarts=1" in stored["nvl"]) == ({"id": 7}, True)
    assert json.loads(small.run("slurm-nvl", "why", story.job, "--json"))["restarts"] == 1


def test_under_private_data_a_user_gets_true_figures_and_is_told_what_is_hidden(small):
    small.add_to_slurm_conf("PrivateData=jobs,usage,users,reservations")
    options = ("--parsable", small.slices(), "--chdir=/tmp", "--wrap=sleep 999")
    roots = small.run("sbatch", *options, root=True).strip()
    wait("root's job", lambda: "RUNNING" in small.run("squeue", "-ho", "%T", root=True))
    own = small.submit("-N4")
    status = json.loads(small.run("slurm-nvl", "status", "--json"))
    assert status["nodes"]["busy"] == small.slice
    assert status["hidden"] == ["other users' jobs", "reservations"]
    assert "Slurm hides other users' jobs and reservations" in small.run("slurm-nvl", "status")
    assert "Slurm hides other users' jobs" in " ".join(small.run("slurm-nvl", "why", own).split())
    assert "PrivateData" in small.attempt("slurm-nvl", "why", roots).stderr
    assert json.loads(small.run("slurm-nvl", "status", "--json", root=True))["hidden"] == []


def test_where_slurm_hides_the_nodes_a_job_that_fails_is_held_no_longer(small):
    small.add_to_slurm_conf("PrivateData=nodes")
    small.configure("recovery: {fault_grace: 2}")
    job = small.submit("-N4", script="#!/bin/sh\nexit 1\n")
    wait("its end", lambda: small.job(job).state == "FAILED", limit=50)  # and not after 77 s


@pytest.mark.all_spares
def test_a_node_that_is_powered_down_is_the_last_choice_of_spare_and_replacement(small):
    small.add_to_slurm_conf(
        "SuspendProgram=/bin/true", "ResumeProgram=/bin/true", "SuspendTime=86400"
    )
    story = Story(small, nodes=4)
    asleep = set(small.rack("r01")[-2:])
    assert small.spares() == asleep
    small.admin("update", f"NodeName={fold(asleep)}", "State=POWER_DOWN")
    wait("other spares", lambda: len(small.spares() - asleep) == 2, limit=30)
    assert story.fail(rank=0).after.isdisjoint(asleep)


def test_srun_lives_until_its_tasks_have_ended_where_slurm_would_kill_it_first(small):
    """Without it each step daemon calls srun in vain, and its node stays COMPLETING meanwhile."""
    small.add_to_slurm_conf("ProctrackType=proctrack/pgid")
    own_task_ends_first = SLOW_TO_END.replace("sleep 2", "sleep $((SLURM_PROCID ? 2 : 1))")
    story = Story(small, nodes=8, script=own_task_ends_first)  # so its step daemons form a tree
    assert story.fail(rank=1).kept_racks
    assert small.output(story.job).count("last words") == 8


def test_a_restarted_jobs_task_that_outlives_the_script_does_not_wait_for_srun(small):
    """srun is waiting for that task, so the two would keep the job COMPLETING for a minute."""
    small.add_to_slurm_conf("KillWait=100")
    job = small.start("-N4", script=SLOW_TO_END)
    for restarts in (1, 2):
        small.lab.fail(max(small.job(job).nodes))
        small.wait_for_tasks(job, restarts, limit=45)


def test_a_shell_that_outlives_its_script_gets_no_time_for_its_next_command(small):
    small.add_to_slurm_conf("ProctrackType=proctrack/pgid")
    # It takes no notice of SIGTERM, as under proctrack/cgroup, where only the script gets that.
    script = SLOW_TO_END.replace("srun", "(trap : TERM; srun") + "echo went on)\n"
    story = Story(small, nodes=4, script=script)
    assert story.fail(rank=1).kept_racks
    assert "went on" not in small.output(story.job)
