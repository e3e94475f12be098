"""Whoever notices the fault first, the job keeps its racks."""

import pytest

from harness.cluster import by_rack, wait
from harness.story import ORDERS, Story


@pytest.mark.parametrize("form", ["resident", "cron"])
@pytest.mark.parametrize("order", ORDERS)
def test_job_keeps_its_racks_against_a_rival(cluster, order, form):
    if form == "cron":
        cluster.lab.service("daemon", "stop")
    spares = cluster.spares()
    story = Story(cluster)
    assert list(by_rack(story.nodes).values()) == [16, 16]
    story.add_rival()

    outcome = story.fail(order=order, cron=form == "cron")

    assert outcome.before - outcome.after == {outcome.victim}
    (replacement,) = outcome.after - outcome.before
    assert replacement in spares
    assert replacement[:3] == outcome.victim[:3]
    cluster.wait_no_fence()
    job = cluster.wait_for_tasks(story.job, restarts=1)
    assert (job.restarts, job.reservation) == (1, "")
    assert cluster.job(story.rival).state == "PENDING"
    assert cluster.drained() == {outcome.victim}
    assert cluster.reason(outcome.victim).startswith("nvl: ")
    output = cluster.run("cat", f"slurm-{story.job}.out").splitlines()
    assert [line for line in output if line.startswith("run ")] == ["run 0", "run 1"]
    # An srun left from the first run would time out, and kill the second run's step of that number.
    left = (
        "for p in $(pgrep -x srun); do grep -Las SLURM_RESTART_COUNT /proc/$p/environ; done; true"
    )
    assert cluster.run("sh", "-c", left) == ""
    if order == "slurm":  # Slurm would have logged that it gave up on the dead node's report
        assert "no longer waits for" in cluster.read("/var/log/slurm/watcher.out")


@pytest.mark.parametrize(("how", "rank"), [("crash", 0), ("hang", 20)])
def test_lost_batch_host_and_frozen_node(cluster, how, rank):
    story = Story(cluster)
    story.add_rival()
    victim = sorted(story.nodes)[rank]
    cluster.lab.fail(victim, how)
    job = cluster.wait_running(story.job, restarts=1, limit=180)
    assert story.nodes - job.nodes == {victim}
    assert by_rack(job.nodes) == by_rack(story.nodes)
    assert cluster.job(story.rival).state == "PENDING"
    assert cluster.drained() == {victim}


def test_job_dies_of_a_crash_before_slurm_misses_the_node(cluster):
    story = Story(cluster)
    story.add_rival()
    victim = sorted(story.nodes)[4]
    cluster.lab.fail(victim, "crash")
    cluster.attempt("scancel", "--batch", "--signal=USR1", story.job)
    job = cluster.wait_running(story.job, restarts=1, limit=180)
    assert story.nodes - job.nodes == {victim}
    assert cluster.job(story.rival).state == "PENDING"
    assert cluster.drained() == {victim}


def test_job_that_fails_by_itself_is_left_alone(cluster):
    story = Story(cluster)
    story.add_rival()
    cluster.admin("update", f"NodeName={min(story.nodes)}", "State=DRAIN", "Reason=firmware")
    cluster.crash_application(story.job)
    wait("the rival to get the racks", lambda: cluster.job(story.rival).state != "PENDING")
    job = cluster.job(story.job)
    assert (job.state, job.restarts) == ("FAILED", 0)
    assert cluster.drained() == {min(story.nodes)}
    assert cluster.fences() == {}
