"""A job that has done its work stays finished, and has met nothing of ours on the way."""

import re

import pytest

from harness.cluster import LONG_HOLD, wait

BETWEEN_LOOKS = "grep nanosleep /proc/$(pgrep -f '[j]ob.watchdog')/wchan"
UNTIL_TOLD = "until [ -e {0} ]; do sleep 0.1; done"


def xid_after_the_script(site, job, node):
    site.run("touch", f"end-{job}")
    site.fail_after_the_script(job, node)
    wait("the drain", lambda: node in site.drained())


def ends_on_cue(site, job, restarts):
    wait("its last step", lambda: f"waiting {restarts}" in site.output(job))
    xid_after_the_script(site, job, max(site.job(job).nodes))


# In its first run, only the last step's task on the second node fails.
HIDES_FAILURES = """#!/bin/bash
{0} false || true
{0} sh -c 'echo waiting ${{SLURM_RESTART_COUNT:-0}}
    until [ -e end-$SLURM_JOB_ID ]; do sleep 0.1; done
    [ "$SLURM_RESTART_COUNT" -gt 0 ] 2>/dev/null || [ $SLURM_PROCID != {1} ]'
rm end-$SLURM_JOB_ID
echo done
"""


def outcome(site, job):
    def settled():
        view = site.job(job)
        is_over = view.state not in ("PENDING", "RUNNING", "COMPLETING")
        return view if is_over or view.restarts > 1 else None

    view = wait("its end", settled)
    return view.state, view.restarts


@pytest.mark.both_releases
def test_only_a_last_step_that_failed_restarts_a_script_that_exits_with_0(small_site):
    site = small_site
    site.configure(LONG_HOLD)
    finishes = site.submit("-N2", script=HIDES_FAILURES.format("srun", "none"))
    ends_on_cue(site, finishes, 0)
    assert outcome(site, finishes) == ("COMPLETED", 0)
    dies = site.submit("-N2", script=HIDES_FAILURES.format("srun", 1))
    ends_on_cue(site, dies, 0)
    ends_on_cue(site, dies, 1)
    assert outcome(site, dies) == ("COMPLETED", 1)


def test_nor_does_an_old_runs_step_that_ends_when_its_node_is_back(small_site):
    site = small_site
    site.configure("recovery: {silence: 5}")
    site.wait_for_roll_call()
    work = "echo waiting ${SLURM_RESTART_COUNT:-0}; " + UNTIL_TOLD.format("end-$SLURM_JOB_ID")
    job = site.submit("-N2", script=f"#!/bin/sh\nsrun sh -c '{work}'\n")
    wait("its tasks", lambda: site.output(job).count("waiting 0") == 2)
    site.lab.fail(cut_off := max(site.job(job).nodes), "cut")
    wait("its next run", lambda: site.output(job).count("waiting 1") == 2, limit=120)
    site.lab.reconnect(cut_off)
    spool = f"/var/spool/slurmd/{cut_off}"
    wait("the old step to go", lambda: f"{cut_off}_" not in site.run("ls", spool, root=True))

    ends_on_cue(site, job, 1)

    assert outcome(site, job) == ("COMPLETED", 1), site.run("sacct", "-Dj", job, root=True)


def test_a_step_that_outlasts_a_later_one_is_the_last(small_site):
    site, half = small_site, "srun -N1 -n1"
    site.configure(LONG_HOLD)
    work = f"touch began; {UNTIL_TOLD.format('end-$SLURM_JOB_ID')}; exit 1"
    script = f"""#!/bin/bash
        [ "$SLURM_RESTART_COUNT" ] && exit
        {half} -r1 sh -c '{work}' &
        {UNTIL_TOLD.format("began")}
        {half} true; sleep 3; echo waiting 0; wait"""
    job = site.submit("-N2", script=script)
    ends_on_cue(site, job, 0)
    assert outcome(site, job) == ("COMPLETED", 1)


def test_a_finished_job_does_not_wait_for_an_old_failure_or_a_background_step(small_site):
    """Calls are counted, as a busy machine stretches every time."""
    site = small_site
    site.configure("recovery: {fault_grace: 2}")
    counts = '#!/bin/sh\necho >>/home/researcher/calls\nexec /usr/bin/sacct "$@"\n'
    site.write("/usr/local/bin/sacct", counts, "755")
    hook = "/etc/slurm/nvl-task-epilog.sh"
    alone = re.sub("(?m)^chained=.*", "chained=", site.read(hook))  # a slow one adds a call
    site.write(hook, alone.replace("export PATH=", "export PATH=/usr/local/bin:"), "755")

    def calls_after(commands):
        site.run("truncate", "--size=0", "calls")
        job = site.submit("-N2", script=f"#!/bin/bash\n{commands}\n")
        assert outcome(site, job) == ("COMPLETED", 0)
        return site.read("/home/researcher/calls").count("\n")

    assert calls_after("srun true; srun true") == 0
    assert calls_after("srun false; sleep 9") == 1
    assert calls_after("srun false; srun -N1 -n1 -r1 sleep 99 & sleep 9") in (1, 2)


def test_so_it_is_on_a_site_with_no_accounting(small):
    small.configure(LONG_HOLD)
    job = small.submit("-N2", script=HIDES_FAILURES.format("srun", 0))
    ends_on_cue(small, job, 0)
    ends_on_cue(small, job, 1)
    assert outcome(small, job) == ("COMPLETED", 1)
    assert small.attempt("sh", "-c", "ls /tmp/slurm-nvl-*").returncode


def test_so_it_is_with_standbys(small_site):
    site, script = small_site, HIDES_FAILURES.format("nvl-srun", "none")
    job = site.submit("-N2", "--nvl-standby=1", script=script, using="nvl-sbatch")
    wait("its last step", lambda: "waiting 0" in site.output(job))
    xid_after_the_script(site, job, min(site.job(job).nodes))
    assert outcome(site, job) == ("COMPLETED", 0)


def test_a_fault_during_a_slow_task_epilog_of_the_sites_restarts_no_finished_job(small_site):
    site = small_site
    (chained,) = re.findall("^chained=(.+)", site.read("/etc/slurm/nvl-task-epilog.sh"), re.M)
    site.write(chained, f"#!/bin/sh\n{UNTIL_TOLD.format('/home/researcher/clean')}\n", "755")
    script = f"#!/bin/sh\necho waiting 0\n{UNTIL_TOLD.format('end-$SLURM_JOB_ID')}\n"
    job = site.submit("-N2", script=script)
    ends_on_cue(site, job, 0)
    wait("the daemon's decision", lambda: site.run("slurm-nvl", "events", "--job", job, root=True))
    site.run("touch", "clean")
    assert outcome(site, job) == ("COMPLETED", 0)
    assert site.field(job, "Requeue") == "1"


RESUBMITS = """#!/bin/bash
trap 'sbatch --parsable -N2 -J work {} --wrap "sleep infinity" >heir; exit 1' USR1
srun sleep infinity &
wait
"""


@pytest.mark.parametrize(
    ("option", "restarts"),
    [("", 0), pytest.param("--dependency=singleton", 1, marks=pytest.mark.thorough)],
)
def test_a_job_that_submits_itself_at_its_signal_does_not_run_twice(small_site, option, restarts):
    site = small_site
    job = site.start("-N2", "-Jwork", "--signal=B:USR1", script=RESUBMITS.format(option))
    site.lab.fail(max(site.job(job).nodes))
    wait("its end or restart", lambda: site.job(job).restarts or site.job(job).state == "FAILED")
    site.wait_no_fence()
    heir = site.run("cat", "heir").strip()
    assert site.job(job).restarts == restarts
    site.wait_running(job if restarts else heir)
    assert site.job(heir if restarts else job).state == ("PENDING" if restarts else "FAILED")
    assert (f"has submitted job {heir}" in site.output(job)) == (not restarts)


SUBMITS_AND_GOES_ON = """#!/bin/bash
#SBATCH -N2 --signal=B:USR1
trap 'sbatch --parsable -J next {} >heir' USR1
srun sleep infinity &
wait; wait
"""


@pytest.mark.parametrize("script", ["work.sh", pytest.param('"$0"', marks=pytest.mark.thorough)])
def test_nor_does_one_that_submits_its_script_under_another_name_and_goes_on(small_site, script):
    site = small_site
    site.configure("recovery: {checkpoint_wait: 4}")
    site.write("/home/researcher/work.sh", SUBMITS_AND_GOES_ON.format(script))
    job = site.run("sbatch", "--parsable", "work.sh").strip()
    site.lab.fail(max(site.wait_for_tasks(job).nodes))
    wait("its heir", lambda: site.read("/home/researcher/heir"))
    wait("its requeue", lambda: site.job(job).restarts)
    site.wait_no_fence()
    heir = site.run("cat", "heir").strip()
    assert site.job(job).state == "CANCELLED"
    site.wait_running(heir)
    assert f"has submitted job {heir}" in site.output(job)


def test_a_job_with_no_flag_can_remove_its_log_folder(small_site):
    site = small_site
    site.configure("stalls: {learn_after: 1}\nhealth: {interval: 299}")
    site.run("mkdir", "logs")
    work = "until [ -e end ]; do echo step $((n += 1)); sleep 0.2; done"
    job = site.submit("-ologs/out", script=f"#!/bin/sh\n{work}\nrm logs/out\nrmdir logs\n")
    site.wait_for_rhythm(job)
    site.run("touch", "end")
    assert outcome(site, job) == ("COMPLETED", 0)


def test_a_young_job_with_no_flag_says_that_its_step_has_failed(small_site):
    site = small_site
    step = f"srun --kill-on-bad-exit sh -c '{UNTIL_TOLD.format('end')}; exit 1'"
    job = site.submit(
        "-N2", "--comment=mine", script=f"#!/bin/sh\n{step}\n{UNTIL_TOLD.format('go')}\n"
    )
    wait("its watchdog", lambda: site.attempt("pgrep", "-f", "[j]ob.watchdog").stdout, 30)
    wait("its first look", lambda: site.attempt("sh", "-c", BETWEEN_LOOKS, root=True).stdout)
    site.run("touch", "end")
    wait("the tag", lambda: site.field(job, "Comment").startswith("nvl-failing="), limit=10)
    site.run("touch", "go")
    assert outcome(site, job) == ("COMPLETED", 0)
    assert site.field(job, "Comment") == "mine"


@pytest.mark.both_releases
def test_no_step_daemon_of_an_unknown_release_is_called(small_site):
    """Slurm seems to be upgraded under the running watchers, and no one runs init."""
    site = small_site
    site.add_to_slurm_conf("SlurmdDebug=debug3")

    def callers():
        """Slurm's own calls come from root, in the protocol of its release."""
        job = site.submit("-N1", script="#!/bin/sh\nsrun sleep 3\n")
        site.wait_state(job, "COMPLETED")
        log = site.read(f"/var/log/slurm/{min(site.job(job).nodes)}.log")
        calls = re.findall(rf"\[{job}\.\w+\] .*Protocol Version (\d+) from uid=(\d+)", log)
        own = {"24.11": "10752", "26.05": "11520"}[site.version[:5]]
        return {"owner" if uid != "0" else "root" for n, uid in calls if (n, uid) != (own, "0")}

    assert "owner" in callers()
    site.write("/home/slurmd", "#!/bin/sh\necho slurm 27.05.0\n", "755")
    # Each node has its own mounts, and tini is its first process.
    upgrade = "nsenter --target=$pid --mount --root mount --bind /home/slurmd /usr/sbin/slurmd"
    site.run("sh", "-ec", f"for pid in $(pgrep -x tini); do {upgrade}; done", root=True)
    assert callers() == set()
