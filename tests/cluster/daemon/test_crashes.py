"""The daemon, its journal and the controller fail; the job must not."""

import itertools
import subprocess

import pytest

from harness.cluster import by_rack, wait
from harness.story import Story
from restarts import run_until_killed, without_daemon

JOURNAL = "/var/lib/slurm-nvl/journal.sqlite"


def report_fault(cluster, node):
    cluster.lab.fail(node)
    wait("the report", lambda: cluster.reported(node))


@pytest.mark.all_spares
def test_kill_at_every_journalled_step(small):
    """For a job that dies first. tests/unit/daemon has the other orders, in memory."""
    without_daemon(small, "recovery: {max_restarts: 100, fault_grace: 60}")
    story = Story.small(small)
    story.add_rival()
    kinds = []
    for point in itertools.count(1):
        before = small.wait_for_tasks(story.job, restarts=point - 1).nodes
        victim = min(before)
        small.die_first(story.job)
        report_fault(small, victim)
        kind = run_until_killed(small, point)

        next_run = small.cron()

        assert next_run.returncode == 0, next_run.stderr
        assert ("the last run ended at" in next_run.stderr) == bool(kind)
        job = small.job(story.job)
        assert (job.state, job.restarts, job.reservation) == ("RUNNING", point, "")
        assert f"restarts={point}," in job.comment
        assert (before - job.nodes, by_rack(job.nodes)) == ({victim}, by_rack(before))
        assert (small.fences(), small.job(story.rival).state) == ({}, "PENDING")
        if not kind:
            break
        kinds.append(kind)
        small.lab.repair(victim)
        small.cron()
    of_recoveries = set(kinds) - {"Mark"}  # which notes a run's progress, if it lasts long enough
    assert of_recoveries == {"Drain", "SetFence", "Requeue", "SetSpares", "Assign", "DropFence"}


def test_kill_around_an_eviction(cluster):
    story = Story(cluster)
    cluster.start(cluster.slices())
    array = cluster.submit("--nvl-borrow", "-N1", "--array=1-6", using="nvl-sbatch")
    for task in range(1, 7):
        cluster.wait_for_tasks(f"{array}_{task}")
    wait("the offers to end", lambda: not any(j.reservation for j in cluster.jobs().values()))
    without_daemon(cluster)
    report_fault(cluster, min(story.nodes))
    # Each run goes on from the last, and gets one step further.
    kinds = list(iter(lambda: run_until_killed(cluster, 2), ""))
    assert kinds.count("Requeue") == 2
    assert story.nodes - cluster.job(story.job).nodes == {min(story.nodes)}
    assert sorted(job.restarts for job in cluster.jobs().values()) == [0] * 6 + [1, 1]
    assert cluster.fences() == {}


@pytest.mark.parametrize("state", ["RUNNING", pytest.param("PENDING", marks=pytest.mark.thorough)])
@pytest.mark.all_spares
def test_fence_of_a_daemon_that_never_returns_expires_harmlessly(cluster, state):
    without_daemon(cluster, "recovery: {fence_lease: 8}")
    story = Story(cluster, "--time=60")
    if state == "PENDING":  # nowhere to go
        cluster.start(cluster.slices())
        cluster.admin("update", f"NodeName={','.join(cluster.spares())}", "State=DRAIN", "Reason=x")
    report_fault(cluster, min(story.nodes))
    while not cluster.job(story.job).reservation:
        assert run_until_killed(cluster, 2)
    cluster.wait_state(story.job, state)

    cluster.wait_no_fence(limit=120)

    job = cluster.job(story.job)
    assert (job.state, job.restarts, job.reservation) == (state, 1, "")
    cluster.lab.repair(min(story.nodes))
    cluster.wait_for_tasks(story.job, restarts=1)
    assert "TimeLimit=01:00:00" in cluster.admin("show", "job", story.job)


@pytest.mark.parametrize("point", [4, 6])  # once fenced; once requeued
def test_controller_restart_half_way(small, point):
    without_daemon(small)
    story = Story(small)
    story.add_rival()
    report_fault(small, min(story.nodes))
    assert run_until_killed(small, point)
    small.lab.service("slurmctld", "restart")
    small.lab.service("daemon", "start")
    job = small.wait_running(story.job, restarts=1, limit=120)
    assert (story.nodes - job.nodes, job.restarts) == ({min(story.nodes)}, 1)
    small.wait_no_fence()
    assert small.job(story.rival).state == "PENDING"
    assert "hold no nodes" not in small.read("/var/log/slurm/daemon.out")


@pytest.mark.thorough
def test_a_job_whose_restart_is_forgotten_keeps_its_nodes_though_slurms_own_delay_is_short(cluster):
    cluster.add_to_slurm_conf("AuthInfo=cred_expire=10")
    job, state = cluster.start(cluster.slices()), "/var/spool/slurmctld"  # other racks are free
    before = cluster.job(job).nodes
    cluster.lab.service("slurmctld", "stop")
    cluster.run("cp", "-a", state, "/tmp/saved", root=True)
    cluster.lab.service("slurmctld", "start")
    cluster.lab.fail(victim := min(before))
    cluster.wait_running(job, restarts=1)
    cluster.lab.service("slurmctld", "kill")
    cluster.run("cp", "-a", "/tmp/saved/.", state, root=True)
    cluster.lab.service("slurmctld", "start")
    after = cluster.wait_running(job, restarts=1, limit=120).nodes
    assert before - after == {victim}


def test_daemon_outlasts_a_controller_that_does_not_answer(small):
    small.configure("daemon: {command_timeout: 1}")
    story = Story(small)
    story.add_rival()
    small.lab.service("slurmctld", "stop")
    small.lab.fail(min(story.nodes))
    wait("the complaint", lambda: "no answer" in small.read("/var/log/slurm/daemon.out"))
    small.lab.service("slurmctld", "start")
    job = small.wait_running(story.job, restarts=1, limit=120)
    assert story.nodes - job.nodes == {min(story.nodes)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        pytest.param(f"rm {JOURNAL}", "starting a new journal", marks=pytest.mark.thorough),
        (f"yes | head -c 9999 >{JOURNAL}", "is corrupt"),
    ],
    ids=["lost", "corrupt"],
)
def test_recovery_survives_its_journal(small, damage, message):
    without_daemon(small)
    story = Story(small)
    story.add_rival()
    report_fault(small, min(story.nodes))
    assert run_until_killed(small, 6) == "Requeue"
    small.run("sh", "-c", damage, root=True)
    done = small.cron()
    assert (done.returncode, message in done.stderr) == (0, True)
    assert story.nodes - small.job(story.job).nodes == {min(story.nodes)}
    assert small.fences() == {}


def test_unwritable_journal_means_no_step(small):
    without_daemon(small)
    story = Story(small)
    report_fault(small, min(story.nodes))
    small.run("chmod", "400", JOURNAL, root=True)
    done = small.cron()
    assert done.returncode == 1
    assert f"cannot write {JOURNAL}" in done.stderr
    assert "Traceback" not in done.stderr
    assert (small.drained(), small.job(story.job).restarts) == (set(), 0)


def test_overlapping_runs_recover_once_and_a_dry_run_not_at_all(small):
    without_daemon(small)
    story = Story(small)
    victim = min(story.nodes)
    report_fault(small, victim)
    plan = small.run("slurm-nvl", "daemon", "--once", "--dry-run")
    assert f"would drain {victim}" in plan
    assert f"would requeue job {story.job}" in plan
    assert (small.drained(), small.fences()) == (set(), {})

    command = small.lab.command(["slurm-nvl", "daemon", "--once"], root=True)
    runs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(4)]
    log = "".join(run.communicate()[1] for run in runs)

    assert [run.returncode for run in runs] == [0] * 4
    assert [log.count(step) for step in (" requeue job", " drain ", " remove the fence")] == [1] * 3
    assert (small.job(story.job).state, small.job(story.job).restarts) == ("RUNNING", 1)


@pytest.mark.parametrize(
    ("module", "bug"),
    [("epilog", "raise SystemExit(3)"), ("fence", "import time; time.sleep(999)")],
)
def test_a_bug_in_our_hook_neither_drains_nor_stalls_a_node(small, module, bug):
    small.write(f"/opt/slurm-nvl/slurm_nvl/agent/{module}.py", bug)
    # So that a job which is this short gets a fence.
    small.run("sed", "-i", "/^TaskEpilog=/d", "/etc/slurm/slurm.conf", root=True)
    small.write("/opt/slurm-nvl/slurm_nvl/job/hold.py", "raise SystemExit(3)")
    story = Story(small)
    small.wait_for_age(story.job, 3)
    story.add_rival()
    small.crash_application(story.job)
    wait("the rival to get the nodes", lambda: small.job(story.rival).state != "PENDING")
    small.wait_state(story.job, "FAILED")
    assert small.drained() == set()


def test_a_job_whose_fence_slurm_refuses_is_requeued_without_one(small):
    small.configure(
        "recovery: {fault_grace: 2}\nalerts: {command: 'tee -a /tmp/alerts', gather: 0, gap: 0}"
    )
    story = Story(small)
    taken = f"ReservationName=nvl-fence-{story.job} StartTime=now+300days Duration=1 Users=root"
    small.admin("create", *taken.split(), "Nodes=r01n01", "Flags=OVERLAP,IGNORE_JOBS")
    small.lab.fail(min(story.nodes))
    small.wait_state(story.job, "PENDING")
    wait("the alert", lambda: "Slurm refuses the fence of job 1" in small.read("/tmp/alerts"))
    assert "and Slurm refuses a fence" in small.run("slurm-nvl", "events", root=True)


def test_drains_that_a_controller_died_with_are_made_again(small_site):
    lab, victims = small_site, {"r01n03", "r01n04"}
    state = "/var/spool/slurmctld/node_state"
    lab.lab.service("slurmctld", "restart")  # which saves its state
    lab.run("cp", "-p", state, "/tmp/node_state", root=True)
    wait("the controller", lambda: "is UP" in lab.attempt("scontrol", "ping").stdout)
    for node in victims:
        lab.lab.fail(node)
    wait("both drains", lambda: lab.drained() == victims)
    lab.lab.service("slurmctld", "kill")
    lab.run("cp", "-p", "/tmp/node_state", state, root=True)  # in case its five seconds were up
    lab.lab.service("slurmctld", "start")
    wait("the controller", lambda: "is UP" in lab.attempt("scontrol", "ping").stdout)
    wait("both drains again", lambda: lab.drained() == victims, limit=30)
    assert {lab.reason(node)[:11] for node in victims} == {"nvl: Xid 79"}
    assert sorted(fault["nodes"] for fault in lab.report()["faults"]) == [["r01n03"], ["r01n04"]]
