"""A restart keeps what the job had: its quota, its time, its reservations and its progress."""

import time

import pytest

from harness.cluster import LONG_HOLD, wait
from harness.story import Story
from restarts import OURS, assert_restarts_in_place, wait_for_reason


@pytest.mark.parametrize(
    ("qos", "user"),
    [("capped", "bob"), pytest.param("per-user", "researcher", marks=pytest.mark.thorough)],
)
def test_a_job_keeps_its_share_of_a_limit_and_the_rival_its_place(site, qos, user):
    job = site.start(site.slices(), f"--qos={qos}")
    rival = site.submit(site.slices(), f"--qos={qos}", user=user)
    wait_for_reason(site, rival, "QOS")
    place = [site.field(rival, name) for name in ("EligibleTime", "AccrueTime", "Reservation")]
    assert_restarts_in_place(site, job)
    wait("the guard to go", lambda: "nvl-quota" not in site.reservations())
    assert site.job(rival).state == "PENDING"
    assert [site.field(rival, n) for n in ("EligibleTime", "AccrueTime", "Reservation")] == place
    assert "keeps its quota" in site.run("slurm-nvl", "events", "--job", job, root=True)
    site.run("scancel", job)
    site.wait_running(rival)


def test_a_throttled_arrays_task_keeps_its_slot(site):
    array = site.submit(site.slices(), "--array=0-3%1")
    wait_for_reason(site, f"{array}_1", "JobArrayTaskLimit")
    assert_restarts_in_place(site, f"{array}_0")
    assert [job for job, view in site.jobs().items() if view.state != "PENDING"] == [f"{array}_0"]


def test_the_guard_of_a_daemon_that_dies_ends_by_itself(site):
    resume = site.stall_epilogs()
    job = site.start(site.slices(), "--qos=capped")
    rival = site.submit(site.slices(), "--qos=capped", user="bob")
    wait_for_reason(site, rival, "QOS")
    site.lab.fail(min(site.job(job).nodes))
    site.wait_state(job, "COMPLETING")
    site.lab.service("daemon", "kill")
    assert "nvl-quota" in site.reservations()
    resume()
    site.wait_running(rival, limit=100)

    site.lab.service("daemon", "start")
    site.wait_no_fence(limit=30)  # and not after the 180 s for which it would wait for room
    assert "a limit keeps it from starting: QOSGrpNodeLimit" in site.job(job).comment
    wait("why to name the limit", lambda: "holds it back (Slurm says: QOSGrpN" in site.why(job))
    assert "restarted" not in site.why(job)


@pytest.mark.parametrize("boundary", ["maintenance", "deadline"])
def test_a_job_restarts_for_the_time_that_it_has_left(small_site, boundary):
    site, end = small_site, int(time.time()) + 10 * 3600 + 15
    options = [f"--deadline=uts{end}"]
    if boundary == "maintenance":
        window = ("ReservationName=window", f"StartTime=uts{end}", "Duration=60", "Nodes=ALL")
        site.admin("create", *window, "Users=root", "Flags=MAINT,IGNORE_JOBS")
        options = []
    job = site.start(site.slices(), "--time=10:00:00", *options)
    wait("the whole limit to fit no longer", lambda: time.time() + 10 * 3600 > end)
    assert_restarts_in_place(site, job)
    assert end - 120 < int(site.field(job, "EndTime")) <= end
    assert "minutes that it has left" in site.why(job)


def test_a_job_whose_limit_comes_from_its_qos_gets_that_again_and_no_more(small_site):
    """A requeue unsets such a limit, so the job seems to reach into next week's maintenance."""
    site = small_site
    site.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxWall=90", root=True)
    site.run("sed", "-i", "s/DefaultTime=12.*//", "/etc/slurm/partitions.conf", root=True)
    site.add_to_slurm_conf()
    wait("the QOS", lambda: "MaxWallPJ=90" in site.admin("show", "assoc_mgr", "flags=qos"))
    job = site.start(site.slices())
    assert site.field(job, "TimeLimit") == "1:30:00"
    assert_restarts_in_place(site, job)
    assert site.field(job, "TimeLimit") == "1:30:00"


def test_a_job_keeps_each_of_its_reservations(site):
    for name, rack in (("a", "r02"), ("b", "r03")):
        site.admin("create", f"ReservationName={name}", f"Nodes={rack}n[01-{site.slice:02}]", *OURS)
    job = site.start(site.slices(), "--reservation=a,b")
    assert_restarts_in_place(site, job)
    assert site.job(job).reservation == "a,b"


@pytest.mark.parametrize("release", ["26.05"])
@pytest.mark.parametrize(
    "how",
    [
        "xid",
        "held by Slurm",
        *(pytest.param(x, marks=pytest.mark.thorough) for x in ("dies first", "down")),
    ],
)
def test_an_expedited_job_restarts_in_place(site, how):
    if site.version < "25.11":  # under --slurm-from
        pytest.skip("this Slurm has no expedited requeue")
    site.add_to_slurm_conf("SlurmctldParameters=enable_expedited_requeue")
    if how in ("dies first", "held by Slurm"):
        site.configure(LONG_HOLD)
    story = Story(site, "--requeue=expedite", nodes=site.slice)
    victim = max(story.nodes)
    if how == "held by Slurm":
        site.without_task_epilog()
        site.wait_for_age(story.job, 3)
        site.crash_application(story.job)
        site.wait_state(story.job, "REQUEUE_HOLD")
    elif how == "dies first":
        site.die_first(story.job)
    if how == "down":
        site.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=smoke")
    else:
        site.lab.fail(victim)
    assert story.nodes - site.wait_running(story.job, restarts=1, limit=30).nodes == {victim}


@pytest.mark.all_spares
def test_the_owner_is_told_when_slurm_holds_a_job_for_its_failed_launches(small_site):
    site = small_site
    site.write(
        "/etc/slurm/site-prolog.sh", '#!/bin/sh\n[ ! -e "/tmp/bad-$SLURMD_NODENAME" ]\n', "755"
    )
    site.add_to_slurm_conf("MaxBatchRequeue=1", "PrologFlags=Alloc")
    story = Story(site, nodes=4)
    for node in site.spares():
        site.write(f"/tmp/bad-{node}", "")
    site.lab.fail(min(story.nodes))
    wait("the note", lambda: "by MaxBatchRequeue" in site.job(story.job).comment, limit=40)
    assert "too many failed launches" in site.why(story.job)
    assert site.field(story.job, "PriorityLong") == "0"
    site.wait_no_fence()


def test_an_evicted_borrower_is_told_that_its_age_starts_anew(small_site):
    site, story = small_site, Story(small_site)
    borrower = site.start("--nvl-borrow", "-N2", using="nvl-sbatch")
    assert story.fail().kept_racks
    assert "Slurm counts its age from the requeue" in site.why(borrower)
    # Slurm's own doing, which no update can undo: its age counts only once it may start again.
    site.wait_state(borrower, "PENDING")
    assert site.field(borrower, "AccrueTime") == "N/A"


# As submitit's tasks do: they ignore SIGTERM, and on their signal save, requeue the job and exit.
SUBMITIT = """#!/bin/bash
srun bash -c 'trap "" TERM
    trap "echo saved; [ $SLURM_PROCID = 0 ] && scontrol requeue $SLURM_JOB_ID; exit 1" USR2
    (trap - TERM; exec sleep infinity) & until wait; do :; done; while :; do sleep 0.1; done'
"""
SAVES_AND_ENDS = "#!/bin/bash\ntrap 'echo saved; exit 0' USR1\nsrun sleep infinity &\nwait\n"
SAVES_AND_GOES_ON = SAVES_AND_ENDS.replace("; exit 0", "") + "wait\nwait\n"


@pytest.mark.parametrize(
    ("option", "script"),
    [
        ("--signal=USR2@90", SUBMITIT),
        ("--signal=B:USR1", SAVES_AND_ENDS),
        ("--nvl-signal=B:USR1", SAVES_AND_GOES_ON),
    ],
    ids=["requeues itself", "ends with 0", "goes on"],
)
def test_a_job_gets_its_own_signal_before_it_is_requeued(small_site, option, script):
    site = small_site
    # A job that answers must not have to wait this out.
    site.configure(f"recovery: {{checkpoint_wait: {2 if script is SAVES_AND_GOES_ON else 600}}}")
    using = "nvl-sbatch" if option.startswith("--nvl") else "sbatch"
    job = site.start("-N4", option, script=script, using=using)
    successor = site.submit("-N1", f"--dependency=afterany:{job}")
    assert_restarts_in_place(site, job)
    assert "saved" in site.output(job)
    assert (site.job(job).restarts, site.job(successor).state) == (1, "PENDING")


def test_a_task_of_an_array_with_others_waiting_is_probed_and_has_its_signal_once(small_site):
    site = small_site
    site.configure("recovery: {checkpoint_wait: 7}")  # scancel would repeat itself after 5 s
    task = site.submit("-N2", "--array=0-3%1", "--signal=B:USR1", script=SAVES_AND_GOES_ON) + "_0"
    assert_restarts_in_place(site, task)
    assert site.output(task).count("saved") == 1
    victim = min(site.wait_for_tasks(task, restarts=1).nodes)
    site.lab.fail(victim, "gpu")
    site.run("scancel", "--ctld", "--batch", "--signal=USR2", task)
    assert victim not in site.wait_running(task, restarts=2, limit=30).nodes


def test_a_no_kill_job_whose_batch_host_dies_is_recovered(small_site):
    site, story = small_site, Story(small_site, "--no-kill", nodes=4)
    host = site.field(story.job, "BatchHost")
    site.lab.fail(host, "crash")
    site.admin("update", f"NodeName={host}", "State=DOWN", "Reason=smoke")
    after = site.wait_running(story.job, restarts=1, limit=100).nodes
    assert (story.nodes - after, len(after)) == ({host}, 4)
