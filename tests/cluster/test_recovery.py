"""Recoveries with a complication."""

import re
import subprocess
import time

import pytest

from harness.cluster import by_rack, wait
from harness.story import Story


def in_rack(nodes, rack):
    return sorted(node for node in nodes if node.startswith(rack))


def use_up_spares(cluster, rack):
    nodes = ",".join(in_rack(cluster.spares(), rack))
    cluster.admin("update", f"NodeName={nodes}", "State=DRAIN", "Reason=cabling")
    wait("the rack to have no spares", lambda: not in_rack(cluster.spares(), rack))


def fill_third_rack(cluster):
    return cluster.start("-N16", "-J", "filler")


def test_several_faults_at_once_in_two_racks(cluster):
    story = Story(cluster)
    story.add_rival()
    victims = {sorted(story.nodes)[rank] for rank in (0, 7, 30)}
    cluster.lab.service("daemon", "stop")
    for node in victims:
        cluster.lab.fail(node)
    wait("the reports", lambda: all(map(cluster.reported, victims)))
    cluster.lab.service("daemon", "start")
    job = cluster.wait_running(story.job, restarts=1)
    assert story.nodes - job.nodes == victims == cluster.drained()
    assert by_rack(job.nodes) == by_rack(story.nodes)
    assert (job.restarts, cluster.job(story.rival).state) == (1, "PENDING")


@pytest.mark.parametrize("second", ["survivor", "spare"])
def test_fault_during_a_recovery(cluster, second):
    resume = cluster.stall_epilogs()
    story = Story(cluster)
    story.add_rival()
    first = min(story.nodes)
    cluster.lab.fail(first)
    cluster.wait_state(story.job, "COMPLETING")
    (fence,) = cluster.fences().values()
    other = min(fence - story.nodes if second == "spare" else fence & story.nodes)
    cluster.lab.fail(other)
    wait("the second drain", lambda: other in cluster.drained())
    resume()
    job = cluster.wait_running(story.job, restarts=1)
    assert job.nodes.isdisjoint({first, other})
    assert by_rack(job.nodes) == by_rack(story.nodes)
    assert (job.restarts, cluster.job(story.rival).state) == (1, "PENDING")


@pytest.mark.parametrize("defect", ["prolog", "dead", "dead batch host"])
def test_spare_that_cannot_launch_gives_way_to_the_other(cluster, defect):
    if defect == "prolog":
        prolog = '#!/bin/sh\n[ ! -e "/tmp/bad-$SLURMD_NODENAME" ]\n'
        cluster.write("/etc/slurm/prolog.sh", prolog, "755")
        cluster.add_to_slurm_conf("Prolog=/etc/slurm/prolog.sh", "PrologFlags=Alloc")
    if defect == "dead batch host":  # a job's first node runs its script
        # Slurm kills this hook as it starts, and sometimes it gets away. Here it never does.
        cluster.write("/etc/slurm/nvl-epilog-controller.sh", "#!/bin/sh\n", "755")
        cluster.lab.service("daemon", "stop")
        cluster.admin(
            "update", "ReservationName=nvl-spares", "Nodes=r01n[01-02],r02n[01-02],r03n[01-02]"
        )
        cluster.lab.service("daemon", "start")
    # A lab's nodes share their cores, so 31 waiting hooks would starve the one that fences.
    story = Story.small(cluster) if defect == "dead batch host" else Story(cluster)
    story.add_rival()
    victim = sorted(story.nodes)[2]
    bad, good = in_rack(cluster.spares(), victim[:3])
    if defect == "prolog":
        cluster.write(f"/tmp/bad-{bad}", "")
    else:
        cluster.lab.fail(bad, "crash")
    cluster.lab.fail(victim)
    wait("the good spare", lambda: good in cluster.job(story.job).nodes, limit=120)
    job = cluster.wait_for_tasks(story.job, restarts=1)
    assert job.nodes == story.nodes - {victim} | {good}
    assert cluster.job(story.rival).state == "PENDING"
    cluster.wait_no_fence()


def test_site_prolog_runs_again_with_the_spare_in_its_list(cluster):
    prolog = '#!/bin/sh\necho "$SLURM_JOB_NODELIST" >"/tmp/imex-$SLURMD_NODENAME"\n'
    cluster.write("/etc/slurm/prolog.sh", prolog, "755")
    cluster.add_to_slurm_conf("Prolog=/etc/slurm/prolog.sh", "PrologFlags=Alloc")
    story = Story(cluster)
    outcome = story.fail()
    cluster.wait_for_tasks(story.job, restarts=1)
    listed = cluster.read(f"/tmp/imex-{min(outcome.after)}").strip()
    assert set(cluster.run("scontrol", "show", "hostnames", listed).split()) == outcome.after


def test_higher_priority_wins_the_last_spare(cluster):
    cluster.admin(
        "update", "NodeName=r01n17,r02n[01-18],r03n[01-18]", "State=DRAIN", "Reason=cabling"
    )
    wait("one spare", lambda: cluster.spares() == {"r01n18"})
    low, high = cluster.start("-N8"), cluster.start("-N8")
    cluster.admin("update", f"JobId={low}", "Priority=10")
    cluster.admin("update", f"JobId={high}", "Priority=20")
    victims = [min(cluster.job(job).nodes) for job in (low, high)]
    survivors = cluster.job(high).nodes - set(victims)
    cluster.lab.service("daemon", "stop")
    for node in victims:
        cluster.lab.fail(node)
    wait("the reports", lambda: all(map(cluster.reported, victims)))
    cluster.lab.service("daemon", "start")
    assert cluster.wait_running(high, restarts=1).nodes == survivors | {"r01n18"}
    cluster.wait_state(low, "PENDING")
    cluster.lab.repair(victims[0])
    assert victims[0] in cluster.wait_running(low, restarts=1).nodes


@pytest.mark.parametrize("task", [0, 1])  # the last task keeps the array's own id
def test_only_the_array_task_that_was_hit_restarts(cluster, task):
    array = cluster.submit("-N16", "--array=0-1")
    hit, other = f"{array}_{task}", f"{array}_{1 - task}"
    before = cluster.wait_for_tasks(hit).nodes
    cluster.wait_for_tasks(other)
    cluster.lab.fail(min(before))
    assert before - cluster.wait_running(hit, restarts=1).nodes == {min(before)}
    cluster.wait_no_fence()
    assert (cluster.job(other).state, cluster.job(other).restarts) == ("RUNNING", 0)


@pytest.mark.parametrize("how", ["xid", "down"])
def test_heterogeneous_job_restarts_whole(cluster, how):
    cluster.add_to_slurm_conf("SchedulerParameters=batch_sched_delay=1,bf_interval=2")
    script = "#!/bin/sh\nsrun --het-group=0 sleep infinity &\nsrun --het-group=1 sleep infinity\n"
    job = cluster.submit("-N16", ":", "-N16", script=script)
    parts = [f"{job}+0", f"{job}+1"]
    before = [cluster.wait_for_tasks(part).nodes for part in parts]
    rival = cluster.submit("-N32")
    victim = max(before[1])
    if how == "xid":
        cluster.lab.fail(victim)
    else:
        cluster.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=smoke")
    after = [cluster.wait_running(part, restarts=1).nodes for part in parts]
    assert (after[0], before[1] - after[1]) == (before[0], {victim})
    cluster.wait_no_fence()
    assert cluster.job(rival).state == "PENDING"


@pytest.mark.parametrize("command", [["scancel"], ["scontrol", "uhold"]], ids=["cancel", "hold"])
def test_job_cancelled_or_held_half_way(cluster, command):
    story = Story(cluster)
    fill_third_rack(cluster)
    victim = min(story.nodes)
    use_up_spares(cluster, victim[:3])
    cluster.lab.fail(victim)
    wait("the job to wait in its fence", lambda: cluster.job(story.job).reservation)
    cluster.run(*command, story.job)
    cluster.wait_no_fence()
    job = cluster.job(story.job)
    if command == ["scancel"]:
        assert job.state == "CANCELLED"
    else:
        assert (job.state, job.reason, job.reservation) == ("PENDING", "JobHeldUser", "")


@pytest.mark.parametrize("order", ["probe", "job"])
def test_job_keeps_its_site_reservation(cluster, order):
    create = "create reservation ReservationName=team StartTime=now Duration=600"
    cluster.admin(*create.split(), "Users=researcher", "Nodes=r01n[01-16],r02n[01-16]")
    before = cluster.admin("show", "reservation", "team")
    story = Story(cluster, "--reservation=team", "--time=60")
    story.rival = cluster.submit("-N16", "--reservation=team", "--time=60")
    cluster.admin("update", f"JobId={story.rival}", "Priority=1000")
    assert story.fail(order=order).kept_racks
    cluster.wait_no_fence()
    assert cluster.job(story.job).reservation == "team"
    assert cluster.admin("show", "reservation", "team") == before
    assert int(cluster.run("squeue", "-hj", story.job, "-o", "%Q")) < 1000
    assert "TimeLimit=01:00:00" in cluster.admin("show", "job", story.job)


def test_without_a_spare_only_the_broken_segment_moves(cluster):
    story = Story(cluster)
    story.add_rival()
    broken, healthy = by_rack(story.nodes)
    use_up_spares(cluster, broken)
    after = story.fail().after
    assert in_rack(after, healthy) == in_rack(story.nodes, healthy)
    assert sorted(by_rack(after).values()) == [16, 16]
    assert broken not in by_rack(after)


@pytest.mark.parametrize("ending", ["fails", "is set down"])
def test_a_job_that_waits_for_room_leaves_a_failing_job_its_rack(cluster, ending):
    story = Story(cluster)
    filler = fill_third_rack(cluster)
    before = cluster.wait_for_tasks(filler).nodes
    use_up_spares(cluster, min(story.nodes)[:3])
    cluster.lab.fail(min(story.nodes))
    wait("the job to wait in its fence", lambda: cluster.job(story.job).reservation)
    # A slow hook gives the daemon every chance to take the nodes first.
    hook = "/etc/slurm/nvl-epilog-controller.sh"
    cluster.write(hook, cluster.read(hook).replace("cd / &&", "sleep 1; cd / &&"), "755")
    if ending == "fails":
        cluster.crash_application(filler)
        cluster.wait_state(filler, "FAILED")
        cluster.lab.fail(max(before))
    else:
        cluster.admin("update", f"NodeName={max(before)}", "State=DOWN", "Reason=smoke")
    assert before - cluster.wait_running(filler, restarts=1).nodes == {max(before)}


def test_without_room_the_job_takes_the_first_rack_that_frees(cluster):
    story = Story(cluster)
    filler = fill_third_rack(cluster)
    rival = cluster.submit("-N16")
    broken, healthy = by_rack(story.nodes)
    use_up_spares(cluster, broken)
    cluster.lab.fail(min(story.nodes))
    wait("the job to wait in its fence", lambda: cluster.job(story.job).reservation)
    # It may not start in the second of its requeue, and until then is ahead of nobody.
    eligible = int(re.search(r"moved=(\d+)", cluster.job(story.job).comment)[1]) + 2
    wait("its start time to pass", lambda: time.time() > eligible)
    cluster.run("scancel", filler)
    after = cluster.wait_running(story.job, restarts=1).nodes
    assert in_rack(after, healthy) == in_rack(story.nodes, healthy)
    assert cluster.job(rival).state == "PENDING"


def test_without_room_everything_is_released_in_time(cluster):
    cluster.configure("recovery: {give_up_after: 6}")
    story = Story(cluster)
    fill_third_rack(cluster)
    use_up_spares(cluster, min(story.nodes)[:3])
    cluster.lab.fail(min(story.nodes))
    wait("the job to wait in its fence", lambda: cluster.job(story.job).reservation)
    cluster.wait_no_fence()
    job = cluster.job(story.job)
    assert (job.state, job.reservation) == ("PENDING", "")
    assert "now queues as usual" in job.comment
    cluster.lab.repair(min(story.nodes))
    assert cluster.wait_running(story.job, restarts=1).nodes == story.nodes


def test_no_requeue_job_is_told_and_never_restarted(cluster):
    story = Story(cluster, "--no-requeue")
    victim = min(story.nodes)
    cluster.lab.fail(victim)
    told = f"{victim} failed; slurm-nvl does not restart this job, as it may not be requeued"
    wait("the message", lambda: told in cluster.run("cat", f"slurm-{story.job}.out"))
    assert cluster.job(story.job).state == "RUNNING"
    cluster.crash_application(story.job)
    cluster.wait_state(story.job, "FAILED")
    cluster.wait_no_fence()
    job = cluster.job(story.job)
    assert (job.state, job.restarts, told in job.comment) == ("FAILED", 0, True)


def test_no_requeue_job_that_slurm_ends_stays_ended(cluster):
    story = Story(cluster, "--no-requeue")
    victim = max(story.nodes)
    cluster.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=smoke")
    wait("the log", lambda: f"{victim} failed" in cluster.read("/var/log/slurm/daemon.out"))
    wait("Slurm's own word", lambda: "NODE FAILURE" in cluster.run("cat", f"slurm-{story.job}.out"))
    cluster.wait_no_fence()
    assert (cluster.job(story.job).state, cluster.reason(victim)) == ("NODE_FAIL", "smoke")


def test_interactive_job_is_told_and_never_restarted(cluster):
    command = cluster.lab.command(["srun", "-N4", "sleep", "infinity"])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as srun:
        try:
            (job,) = wait("the job", cluster.jobs)
            cluster.lab.fail(min(cluster.wait_for_tasks(job).nodes))
            wait("the note", lambda: "it is interactive" in cluster.job(job).comment)
            wait("the message", lambda: "tell the" in cluster.read("/var/log/slurm/daemon.out"))
            assert (cluster.job(job).state, cluster.job(job).restarts) == ("RUNNING", 0)
        finally:
            cluster.attempt("scancel", "--me")
        assert "it is interactive" in srun.stderr.read()


def test_restarts_are_capped(cluster):
    cluster.configure("recovery: {max_restarts: 1}")
    story = Story(cluster)
    outcome = story.fail()
    assert outcome.kept_racks
    cluster.wait_no_fence()
    cluster.lab.fail(max(outcome.after))
    wait("the note", lambda: "limit of 1 restarts" in cluster.job(story.job).comment)
    assert (cluster.job(story.job).state, cluster.job(story.job).restarts) == ("RUNNING", 1)


def test_administrators_drain_keeps_its_reason_and_lets_the_job_run(cluster):
    story = Story(cluster)
    node = min(story.nodes)
    cluster.admin("update", f"NodeName={node}", "State=DRAIN", "Reason=firmware", "Comment=bay 7")
    cluster.lab.service("daemon", "stop")
    assert cluster.cron().returncode == 0
    assert (cluster.job(story.job).state, cluster.job(story.job).restarts) == ("RUNNING", 0)
    cluster.lab.service("daemon", "start")
    assert story.fail(rank=0).kept_racks  # a real fault there still starts a recovery
    wait("the report to be cleared", lambda: not cluster.reported(node))
    assert cluster.reason(node) == "firmware"
    assert "Comment=bay 7\n" in cluster.admin("show", "node", node)


def test_failed_node_that_cannot_finish_its_job_is_set_down(cluster):
    cluster.configure("recovery: {stuck_after: 2}")
    epilog = '#!/bin/sh\n[ ! -e "/tmp/stuck-$SLURMD_NODENAME" ] || exec /bin/sleep 1000\n'
    cluster.write("/etc/slurm/stuck.sh", epilog, "755")
    cluster.add_to_slurm_conf("Epilog=/etc/slurm/stuck.sh")
    story = Story(cluster)
    cluster.write(f"/tmp/stuck-{sorted(story.nodes)[4]}", "")
    outcome = story.fail(rank=4)
    assert outcome.kept_racks
    assert {"down", "drain"} <= cluster.node_states()[outcome.victim]


def test_users_text_cannot_confuse_the_daemon(cluster):
    nasty = "a|b\nnvl:borrow,restarts=99 $(reboot) \udcff"
    story = Story(cluster, f"--job-name={nasty}", f"--comment={nasty}")
    assert story.fail().kept_racks
