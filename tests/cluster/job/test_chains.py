"""A restart is not an end: the jobs that wait for this one go on waiting."""

import pytest

from harness.cluster import LONG_HOLD, wait
from harness.story import Story
from slurm_nvl.lab.layout import checks_folder

# Its first run lasts until it fails. Later ones last until the file "finish" is there.
LINK = """#!/bin/bash
echo "run ${SLURM_RESTART_COUNT:-0}"
if [ -z "${SLURM_RESTART_COUNT:-}" ]; then srun sleep infinity || exit 1; fi
until [ -e finish ]; do sleep 0.2; done
"""
ECHO_DONE = "#!/bin/bash\nsrun sleep infinity\necho done\n"
DIES_ON_CUE = "until [ -e die ]; do sleep 0.1; done\nrm die\nexit 1\n"
QUICK = "#!/bin/sh\n"


def successor_of(site, job, kind):
    dependency = kind if kind == "singleton" else f"{kind}:{job}"
    return site.submit("-N1", "-J", "training", f"--dependency={dependency}", script=QUICK)


@pytest.mark.parametrize(
    "kind", ["singleton", pytest.param("afterany", marks=pytest.mark.thorough), "afterok"]
)
def test_a_successor_waits_for_the_real_end_of_a_job_that_dies_first(small_site, kind):
    site, story = small_site, Story(small_site, nodes=4, script=LINK)
    successor = successor_of(site, story.job, kind)
    site.wait_for_age(story.job, 10)  # from when the default settings give it their whole hold
    site.crash_application(story.job)
    site.fail_after_the_script(story.job, max(story.nodes))
    assert story.nodes - site.wait_running(story.job, 1, limit=30).nodes == {max(story.nodes)}
    site.wait_no_fence()
    assert (site.job(successor).state, site.job(successor).reason) == ("PENDING", "Dependency")
    site.run("touch", "finish")
    site.wait_state(successor, "COMPLETED")
    site.wait_state(story.job, "COMPLETED")


def test_a_script_that_fails_with_no_step_is_restarted(small_site):
    site, script = small_site, "#!/bin/sh\n" + DIES_ON_CUE
    site.configure(LONG_HOLD)
    job = site.submit("-N1", "-J", "training", script=script)
    (node,) = site.wait_running(job).nodes
    successor = successor_of(site, job, "singleton")
    site.run("touch", "die")
    site.fail_after_the_script(job, node)
    assert node not in site.wait_running(job, restarts=1, limit=30).nodes
    assert site.job(successor).state == "PENDING"


def test_a_script_that_hides_its_steps_failure_is_restarted_each_time(small_site):
    small_site.configure(LONG_HOLD)
    site, story = small_site, Story(small_site, nodes=4, script=ECHO_DONE)
    for restarts in (1, 2):  # Slurm keeps the first run's failure on record, beside the second's
        victim = max(site.wait_for_tasks(story.job, restarts - 1).nodes)
        site.crash_application(story.job)
        site.fail_after_the_script(story.job, victim)
        assert victim not in site.wait_running(story.job, restarts, limit=30).nodes
    assert site.output(story.job).count("done\n") == 2
    assert site.attempt("sh", "-c", "ls /tmp/slurm-nvl-*").returncode


def test_a_run_whose_steps_all_succeed_is_not_held_for_an_earlier_runs_failure(small_site):
    site = small_site
    site.configure("recovery: {fault_grace: 600}")  # a hold would outlast every wait of this test
    story = Story(site, nodes=4, script=LINK + "srun true\n")
    after = story.fail(rank=0, order="job").after
    site.run("touch", "finish")
    site.wait_state(story.job, "COMPLETED")
    site.lab.fail(min(after))
    wait("the drain", lambda: min(after) in site.drained())
    assert (site.job(story.job).state, site.job(story.job).restarts) == ("COMPLETED", 1)


def test_a_job_that_a_step_has_submitted_is_held_like_any_other(small_site):
    """It inherits that step's id, and its own step of that id outlasts its script."""
    site, options = small_site, ("--parsable", "-N2", "--exclusive")
    site.configure(LONG_HOLD)
    script = "#!/bin/sh\nsrun sleep infinity &\n" + DIES_ON_CUE
    job = site.run(
        "env", "SLURM_STEP_ID=0", "SLURM_LOCALID=0", "sbatch", *options, stdin=script
    ).strip()
    victim = max(site.wait_for_tasks(job).nodes)
    successor = successor_of(site, job, "afterany")
    site.run("touch", "die")
    site.fail_after_the_script(job, victim)
    site.wait_running(job, restarts=1, limit=30)
    assert site.job(successor).state == "PENDING"


@pytest.mark.parametrize(
    "kind", [pytest.param("singleton", marks=pytest.mark.thorough), "afterany"]
)
def test_a_job_that_has_reached_failed_is_not_revived_beside_its_successor(small_site, kind):
    site = small_site
    site.configure(LONG_HOLD)  # which is also how long its fence awaits a verdict
    site.without_task_epilog()
    story = Story(site, nodes=4, script=LINK)
    dependency = kind if kind == "singleton" else f"{kind}:{story.job}"
    name = "training" if kind == "singleton" else "next"
    successor = site.submit("-N4", "-J", name, f"--dependency={dependency}")
    site.wait_for_age(story.job, 3)
    site.crash_application(story.job)
    site.wait_running(successor)
    assert site.fences(), "the fault must come while the job's verdict is awaited"
    site.lab.fail(max(story.nodes))
    site.wait_no_fence()
    assert (site.job(story.job).state, site.job(story.job).restarts) == ("FAILED", 0)
    assert f"has let job {successor} go ahead" in site.run("slurm-nvl", "events", root=True)


def test_a_job_that_has_reached_failed_with_no_successor_is_revived(small_site):
    small_site.configure(LONG_HOLD)
    small_site.without_task_epilog()
    story = Story(small_site, nodes=4)
    small_site.wait_for_age(story.job, 3)
    small_site.crash_application(story.job)
    small_site.wait_state(story.job, "FAILED")
    assert story.fail(rank=0).kept_racks


def test_the_sites_own_task_epilog_still_runs_for_each_task_and_the_script(small_site):
    job = small_site.submit("-N2", script="#!/bin/sh\nsrun true\n")
    small_site.wait_state(job, "COMPLETED")
    assert len(small_site.read("/var/log/slurm/site/TaskEpilog-researcher").splitlines()) == 3


def fail_while_the_controller_is_away(cluster, meanwhile=lambda: None):
    """For a job that runs `once_told`."""
    wait("the script", lambda: cluster.attempt("pgrep", "-fx", "sleep 0.1").returncode == 0)
    meanwhile()
    cluster.lab.service("slurmctld", "stop")
    cluster.run("touch", "go")
    wait("the script to fail", lambda: cluster.attempt("test", "-e", "go").returncode, limit=120)
    cluster.lab.service("slurmctld", "start")


def once_told(command):
    return f"#!/bin/sh\nuntil [ -e go ]; do sleep 0.1; done\n{command} || {{ rm go; exit 1; }}\n"


@pytest.mark.parametrize(("command", "restarts"), [("srun true", 1), ("false", 0)])
def test_a_job_is_requeued_if_a_controllers_restart_cut_its_srun_off(small, command, restarts):
    job = small.submit("-N2", script=once_told(command))
    small.wait_running(job)
    successor = small.submit("-N1", f"--dependency=afterany:{job}", script=QUICK)
    fail_while_the_controller_is_away(small)
    small.wait_state(job, "PENDING" if restarts else "FAILED")
    assert (small.job(job).restarts, small.output(job).count("so this job is")) == (restarts,) * 2
    if restarts:
        assert small.job(successor).reason == "Dependency"


def test_a_task_that_is_cut_off_at_once_is_requeued_even_in_a_storm(small):
    task = small.submit("-N1", "--array=0", "-w", "r01n01", script=once_told("srun true")) + "_0"

    def seem_brief_in_a_storm():
        """The hold goes by the ages of the step's socket, and of the watcher's answers."""
        files = f"/var/spool/slurmd/r01n01/r01n01_* {checks_folder('r01n01')}/checked/9.9"
        small.run("sh", "-c", f"touch -d '1 hour' {files}", root=True)

    fail_while_the_controller_is_away(small, seem_brief_in_a_storm)
    wait("its end", lambda: small.job(task).state in ("PENDING", "FAILED"))
    assert (small.job(task).state, small.job(task).restarts) == ("PENDING", 1)


def test_an_arrays_task_that_dies_at_once_is_revived_if_its_node_then_fails(small_site):
    """It gets no hold, as there may be thousands like it."""
    site, script = small_site, '#!/bin/sh\n[ "$SLURM_RESTART_COUNT" ] && srun sleep infinity\n'
    site.configure(LONG_HOLD)
    task = site.submit("-N4", "--array=0", script=script) + "_0"
    wait("the task to fail", lambda: getattr(site.jobs().get(task), "state", "") == "FAILED")
    before = site.job(task).nodes
    site.lab.fail(max(before))
    assert before - site.wait_for_tasks(task, restarts=1, limit=30).nodes == {max(before)}
    site.wait_no_fence()
