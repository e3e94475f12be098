"""Gathering free nodes on real Slurm."""

import json

import pytest

from harness.cluster import by_rack, wait
from restarts import PATIENT, run_until_killed, without_daemon

pytestmark = pytest.mark.full_racks

# The script and its tasks each say that they got the signal, and carry on.
OBLIVIOUS = "#!/bin/bash\nsrun sleep infinity\n"
QUITTER = "#!/bin/bash\ntrap 'exit 0' USR1\nsrun sleep infinity &\nwait\n"


def scatter(cluster, *layout, script=PATIENT):
    """Small jobs as (rack, nodes, movable), with the rest of each rack free."""
    jobs = []
    for rack, nodes, movable in layout:
        cluster.admin("update", "NodeName=r0[1-3]n[01-18]", "Weight=9")
        cluster.admin("update", f"NodeName=r0{rack}n[01-18]", "Weight=1")
        options = [
            f"-N{nodes}",
            "--job-name=$(scancel -u researcher)\n\x1b[2J",
            *["--nvl-movable"] * movable,
        ]
        jobs.append(cluster.submit(*options, script=script, using="nvl-sbatch"))
        assert by_rack(cluster.wait_for_tasks(jobs[-1]).nodes) == {f"r0{rack}": nodes}
    cluster.admin("update", "NodeName=r0[1-3]n[01-18]", "Weight=1")
    return jobs


def blocked(cluster, *options):
    job = cluster.submit("-N16", *options)
    wait("the job to queue", lambda: any(j.reason != "None" for j in cluster.jobs().values()))
    return job


def switch_on(cluster, grace):
    cluster.configure(f"defrag: {{enabled: true, grace: {grace}, min_wait: 0, interval: 0.5}}")


def output(cluster, job):
    return cluster.read(f"/home/researcher/slurm-{job}.out")


@pytest.mark.both_releases
@pytest.mark.all_spares
def test_how_slurm_packs_small_jobs(cluster, release):
    def rack(*options):
        return min(cluster.wait_running(cluster.submit(*options)).nodes)[:3]

    scatter(cluster, (2, 10, False), (3, 4, False))  # 16, 6 and 12 nodes are free
    assert [rack("-N2"), rack("-N8"), rack("--gpus=1")] == ["r02", "r03", "r03"]
    assert rack("-N1") == ("r03" if release < "26.05" else "r01")
    cluster.admin("update", "NodeName=r0[2-3]n[01-18]", "Weight=2")
    assert rack("-N2") == "r01"


def test_the_daemon_moves_small_jobs_and_the_blocked_one_runs(cluster):
    layout = [(1, 3, True), (1, 3, True), (2, 4, True), (2, 4, False), (3, 8, True), (3, 1, True)]
    small = scatter(cluster, *layout)
    big = blocked(cluster)
    rival = cluster.submit("-N16")
    before = cluster.jobs()

    switch_on(cluster, grace=2)

    assert by_rack(cluster.wait_for_tasks(big).nodes) == {"r01": 16}
    for job in small[:2]:
        view = cluster.wait_for_tasks(job, restarts=1)
        assert (view.restarts, list(by_rack(view.nodes).values())) == (1, [len(before[job].nodes)])
        assert f"moved to make room for job {big}" in view.comment
        assert output(cluster, job).count("script signalled") == 1
        assert output(cluster, job).count("task signalled") == len(view.nodes)
    # The rival could have a rack only if the jobs just moved were moved again.
    cluster.wait_no_fence()
    after = cluster.jobs()
    assert not any(view.reservation for view in after.values())
    assert [after[job] for job in small[2:]] == [before[job] for job in small[2:]]
    assert not any("signalled" in output(cluster, job) for job in small[2:])
    assert after[rival].state == "PENDING"


@pytest.mark.all_spares
def test_by_hand_for_an_array_task_with_jobs_that_stop_at_the_signal(cluster):
    cluster.configure("defrag: {grace: 600}")
    (dies,) = scatter(cluster, (1, 2, True), script=OBLIVIOUS)
    (quits,) = scatter(cluster, (1, 1, True), script=QUITTER)
    scatter(cluster, (2, 4, False), (3, 4, False))
    array = blocked(cluster, "--array=1-3")

    drawn = cluster.run("slurm-nvl", "defrag")
    assert "r01  mmm.............ss    WWWWWWWWWWWWWWWWss" in drawn
    assert "node-hours" in drawn
    assert (cluster.fences(), cluster.job(dies).restarts) == ({}, 0)
    done = json.loads(cluster.run("slurm-nvl", "defrag", "--apply", "--json", root=True))

    assert (done["job"], done["started"]) == (f"{array}_1", True)
    assert [move["job"] for move in done["moves"]] == [dies, quits]
    assert by_rack(cluster.job(f"{array}_1").nodes) == {"r01": 16}
    assert [cluster.wait_for_tasks(job, restarts=1).restarts for job in (dies, quits)] == [1, 1]
    assert cluster.fences() == {}


@pytest.mark.parametrize(
    "mishap",
    [pytest.param("cancelled", marks=pytest.mark.thorough), "new home fails", "own node fails"],
)
def test_a_move_is_undone_cleanly(cluster, mishap):
    mover, *others = scatter(cluster, (1, 3, True), (2, 4, False), (3, 4, False))
    home, big = cluster.job(mover).nodes, blocked(cluster)
    switch_on(cluster, grace=8)
    wait("the signal", lambda: "task signalled" in output(cluster, mover))
    if mishap == "cancelled":
        cluster.run("scancel", big)
    else:
        cluster.lab.fail(min(home if "own" in mishap else cluster.fences()[f"nvl-fence-{mover}"]))

    cluster.wait_running(mover, restarts="own" in mishap)
    cluster.wait_no_fence()

    view = cluster.job(mover)
    assert (view.state, view.reservation, by_rack(view.nodes)) == ("RUNNING", "", {"r01": 3})
    assert (view.restarts, len(view.nodes & home)) == ((1, 2) if "own" in mishap else (0, 3))
    assert cluster.job(big).state == ("CANCELLED" if mishap == "cancelled" else "PENDING")
    assert [cluster.job(job).restarts for job in others] == [0, 0]
    assert not cluster.job(big).reservation


@pytest.mark.all_spares
def test_a_move_survives_a_kill_after_every_step(cluster):
    mover, *_ = scatter(cluster, (1, 2, True), (2, 4, False), (3, 4, False))
    without_daemon(cluster, "defrag: {enabled: true, grace: 1, min_wait: 0}")
    big = blocked(cluster)
    assert run_until_killed(cluster, 2) == "SetFence"  # the move has not begun, and is undone
    assert cluster.cron().returncode == 0
    assert (cluster.fences(), output(cluster, mover)) == ({}, "")
    # Each run goes on from the last, and is killed at the next point that it has not yet passed.
    kinds = [run_until_killed(cluster, point) for point in (4, 2, 2, 4, 2, 2, 2)]
    assert kinds[:5] == ["SetFence", "Assign", "Warn", "SetFence", "Requeue"]
    assert cluster.cron().returncode == 0
    assert by_rack(cluster.job(big).nodes) == {"r01": 16}
    view = cluster.job(mover)
    assert (view.state, view.restarts, "moves=1," in view.comment) == ("RUNNING", 1, True)
    assert ("task signalled" in output(cluster, mover), cluster.fences()) == (True, {})
