"""Recoveries with a complication."""

import re
import subprocess
import time

import pytest

from harness.cluster import LONG_HOLD, by_rack, wait
from harness.story import Story


def in_rack(nodes, rack):
    return sorted(node for node in nodes if node.startswith(rack))


def use_up_spares(cluster, rack):
    idle = (node for node, states in cluster.node_states().items() if "idle" in states)
    nodes = ",".join(in_rack(set(idle), rack))
    cluster.admin("update", f"NodeName={nodes}", "State=DRAIN", "Reason=cabling")
    wait("the rack to have no spares", lambda: not in_rack(cluster.spares(), rack))


def fill_third_rack(cluster):
    return cluster.start(cluster.slices(), "-J", "filler")


def test_several_faults_at_once_in_two_racks(site):
    story = Story(site)
    story.add_rival()
    victims = {sorted(story.nodes)[rank] for rank in (0, 3, -2)}
    site.lab.service("daemon", "stop")
    for node in victims:
        site.lab.fail(node)
    wait("the reports", lambda: all(map(site.reported, victims)))
    site.lab.service("daemon", "start")
    job = site.wait_running(story.job, restarts=1)
    assert story.nodes - job.nodes == victims == site.drained()
    assert by_rack(job.nodes) == by_rack(story.nodes)
    assert (job.restarts, site.job(story.rival).state) == (1, "PENDING")


@pytest.mark.parametrize("second", ["survivor", "spare"])
def test_fault_during_a_recovery(small_site, second):
    resume = small_site.stall_epilogs()
    story = Story(small_site)
    story.add_rival()
    first = min(story.nodes)
    small_site.lab.fail(first)
    small_site.wait_state(story.job, "COMPLETING")
    (fence,) = small_site.fences().values()
    other = min(fence - story.nodes if second == "spare" else fence & story.nodes)
    small_site.lab.fail(other)
    wait("the second drain", lambda: other in small_site.drained())
    resume()
    job = small_site.wait_running(story.job, restarts=1)
    assert job.nodes.isdisjoint({first, other})
    assert by_rack(job.nodes) == by_rack(story.nodes)
    assert (job.restarts, small_site.job(story.rival).state) == (1, "PENDING")


@pytest.mark.parametrize("defect", ["prolog", "dead", "dead batch host"])
@pytest.mark.all_spares
def test_spare_that_cannot_launch_gives_way_to_the_other(impatient_site, defect):
    site = impatient_site
    if defect == "prolog":
        # Like a real one it takes a while, in which Slurm shows the job as RUNNING.
        prolog = '#!/bin/sh\n[ ! -e "/tmp/bad-$SLURMD_NODENAME" ] || ! /bin/sleep 3\n'
        site.write("/etc/slurm/prolog.sh", prolog, "755")
        site.add_to_slurm_conf("Prolog=/etc/slurm/prolog.sh", "PrologFlags=Alloc")
    if defect == "dead batch host":  # a job's first node runs its script
        site.lab.service("daemon", "stop")
        site.admin(
            "update", "ReservationName=nvl-spares", "Nodes=r01n[01-02],r02n[01-02],r03n[01-02]"
        )
        site.lab.service("daemon", "start")
    # A lab's nodes share their cores, so 31 waiting hooks would starve the one that fences.
    story = Story.small(site) if defect == "dead batch host" else Story(site)
    story.add_rival()
    victim = sorted(story.nodes)[2]
    bad, good = in_rack(site.spares(), victim[:3])
    if defect == "prolog":
        site.write(f"/tmp/bad-{bad}", "")
    else:
        site.lab.fail(bad, "crash")
    site.lab.fail(victim)
    wait("the good spare", lambda: good in site.job(story.job).nodes, limit=120)
    job = site.wait_for_tasks(story.job, restarts=1)
    assert job.nodes == story.nodes - {victim} | {good}
    assert site.job(story.rival).state == "PENDING"
    site.wait_no_fence()


@pytest.mark.all_spares
def test_a_spare_that_answers_but_cannot_start_tasks_is_blamed_and_the_other_is_used(small_site):
    lab, story = small_site, Story(small_site)
    bad, good = sorted(lab.spares())
    lab.run("mv", f"/var/spool/slurmd/{bad}", "/var/spool/slurmd/gone", root=True)
    lab.lab.fail(victim := sorted(story.nodes)[2])
    wait("the good spare", lambda: good in lab.job(story.job).nodes, limit=100)
    assert lab.wait_for_tasks(story.job, restarts=1).nodes == story.nodes - {victim} | {good}
    assert lab.drained() == {victim, bad}
    assert "spool" in lab.reason(bad)


def test_site_prolog_runs_again_with_the_spare_in_its_list(small_site):
    prolog = '#!/bin/sh\necho "$SLURM_JOB_NODELIST" >"/tmp/imex-$SLURMD_NODENAME"\n'
    small_site.write("/etc/slurm/prolog.sh", prolog, "755")
    small_site.add_to_slurm_conf("Prolog=/etc/slurm/prolog.sh", "PrologFlags=Alloc")
    story = Story(small_site)
    outcome = story.fail()
    small_site.wait_for_tasks(story.job, restarts=1)
    listed = small_site.read(f"/tmp/imex-{min(outcome.after)}").strip()
    assert set(small_site.run("scontrol", "show", "hostnames", listed).split()) == outcome.after


@pytest.mark.all_spares
def test_higher_priority_wins_the_last_spare(small_site):
    *_, drained, spare = small_site.rack("r01")
    small_site.admin("update", f"NodeName={drained}", "State=DRAIN", "Reason=cabling")
    wait("one spare", lambda: small_site.spares() == {spare})
    low, high = (small_site.start(f"-N{small_site.slice // 2}") for _ in range(2))
    small_site.admin("update", f"JobId={low}", "Priority=10")
    small_site.admin("update", f"JobId={high}", "Priority=20")
    victims = [min(small_site.job(job).nodes) for job in (low, high)]
    survivors = small_site.job(high).nodes - set(victims)
    small_site.lab.service("daemon", "stop")
    for node in victims:
        small_site.lab.fail(node)
    wait("the reports", lambda: all(map(small_site.reported, victims)))
    small_site.lab.service("daemon", "start")
    assert small_site.wait_running(high, restarts=1).nodes == survivors | {spare}
    small_site.wait_state(low, "PENDING")
    small_site.lab.repair(victims[0])
    assert victims[0] in small_site.wait_running(low, restarts=1).nodes


@pytest.mark.parametrize("task", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_only_the_array_task_that_was_hit_restarts(small_site, task):
    """The last task keeps the array's own id."""
    array = small_site.submit("-N4", "--array=0-1")
    hit, other = f"{array}_{task}", f"{array}_{1 - task}"
    before = small_site.wait_for_tasks(hit).nodes
    small_site.wait_for_tasks(other)
    small_site.lab.fail(min(before))
    assert before - small_site.wait_running(hit, restarts=1).nodes == {min(before)}
    small_site.wait_no_fence()
    assert (small_site.job(other).state, small_site.job(other).restarts) == ("RUNNING", 0)


@pytest.mark.parametrize("how", ["xid", "down", "dies first"])
def test_heterogeneous_job_restarts_whole(site, how, release):
    if (release, how) == ("25.11", "down"):
        pytest.skip("Slurm's own requeue cancels the job")
    site.add_to_slurm_conf("SchedulerParameters=batch_sched_delay=1,bf_interval=1")
    script = "#!/bin/sh\nsrun --het-group=0 sleep infinity &\nsrun --het-group=1 sleep infinity\n"
    job = site.submit(site.slices(), ":", site.slices(), script=script)
    parts = [f"{job}+0", f"{job}+1"]
    before = [site.wait_for_tasks(part).nodes for part in parts]
    rival = site.submit(site.slices(2))
    victim = max(before[1])
    if how == "down":
        site.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=smoke")
    elif how == "xid":
        site.lab.fail(victim)
        if release == "25.11":  # where a requeue must wait until no srun runs
            wait("the owner to be told", lambda: "not be requeued" in site.job(parts[0]).comment)
            site.crash_application(job)
    else:
        site.lab.fail(victim, "gpu")
        site.crash_application(job)
    after = [site.wait_running(part, restarts=1).nodes for part in parts]
    assert (after[0], before[1] - after[1]) == (before[0], {victim})
    site.wait_no_fence()
    assert site.job(rival).state == "PENDING"


@pytest.mark.parametrize("command", [["scancel"], ["scontrol", "uhold"]], ids=["cancel", "hold"])
def test_job_cancelled_or_held_half_way(small_site, command):
    story = Story(small_site)
    victim = min(story.nodes)
    use_up_spares(small_site, victim[:3])
    small_site.lab.fail(victim)
    wait("the job to wait in its fence", lambda: small_site.job(story.job).reservation)
    small_site.run(*command, story.job)
    small_site.wait_no_fence()
    job = small_site.job(story.job)
    if command == ["scancel"]:
        assert job.state == "CANCELLED"
    else:
        assert (job.state, job.reason, job.reservation) == ("PENDING", "JobHeldUser", "")


@pytest.mark.parametrize("order", [pytest.param("probe", marks=pytest.mark.thorough), "job"])
def test_job_keeps_its_site_reservation(small_site, order):
    if order == "job":
        small_site.configure(LONG_HOLD)
    create = "create reservation ReservationName=team StartTime=now Duration=600"
    small_site.admin(*create.split(), "Users=researcher", f"Nodes=r01n[01-{small_site.slice:02}]")
    before = small_site.admin("show", "reservation", "team")
    story = Story(small_site, "--reservation=team", "--time=60")
    story.rival = small_site.submit(small_site.slices(), "--reservation=team", "--time=60")
    small_site.admin("update", f"JobId={story.rival}", "Priority=1000000")
    assert story.fail(order=order).kept_racks
    small_site.wait_no_fence()
    assert small_site.job(story.job).reservation == "team"
    assert small_site.admin("show", "reservation", "team") == before
    assert int(small_site.run("squeue", "-hj", story.job, "-o", "%Q")) < 1000000
    assert "TimeLimit=01:00:00" in small_site.admin("show", "job", story.job)


def test_without_a_spare_only_the_broken_segment_moves(site):
    story = Story(site)
    story.add_rival()
    broken, healthy = by_rack(story.nodes)
    use_up_spares(site, broken)
    after = story.fail().after
    assert in_rack(after, healthy) == in_rack(story.nodes, healthy)
    assert sorted(by_rack(after).values()) == [site.slice] * 2
    assert broken not in by_rack(after)


@pytest.mark.parametrize(
    "ending", ["fails", pytest.param("is set down", marks=pytest.mark.thorough)]
)
def test_a_job_that_waits_for_room_leaves_a_failing_job_its_rack(site, ending):
    site.configure(LONG_HOLD)  # the fence must outlast a busy machine's Epilogs
    story = Story(site)
    filler = fill_third_rack(site)
    before = site.wait_for_tasks(filler).nodes
    use_up_spares(site, min(story.nodes)[:3])
    site.lab.fail(min(story.nodes))
    wait("the job to wait in its fence", lambda: site.job(story.job).reservation)
    # A slow hook gives the daemon every chance to take the nodes first.
    hook = "/etc/slurm/nvl-epilog-node.sh"
    site.write(hook, site.read(hook).replace("\ncd / ", "\nsleep 1; cd / "), "755")
    if ending == "fails":
        site.without_task_epilog()
        site.wait_for_age(filler, 3)
        site.crash_application(filler)
        site.wait_state(filler, "FAILED")
        site.lab.fail(max(before))
    else:
        site.admin("update", f"NodeName={max(before)}", "State=DOWN", "Reason=smoke")
    assert before - site.wait_running(filler, restarts=1).nodes == {max(before)}


def test_without_room_the_job_takes_the_first_rack_that_frees(site):
    story = Story(site)
    filler = fill_third_rack(site)
    rival = site.submit(site.slices())
    broken, healthy = by_rack(story.nodes)
    use_up_spares(site, broken)
    site.lab.fail(min(story.nodes))
    wait("the job to wait in its fence", lambda: site.job(story.job).reservation)
    # It may not start in the second of its requeue, and until then is ahead of nobody.
    eligible = int(re.search(r"moved=(\d+)", site.job(story.job).comment)[1]) + 2
    wait("its start time to pass", lambda: time.time() > eligible)
    site.run("scancel", filler)
    after = site.wait_running(story.job, restarts=1).nodes
    assert in_rack(after, healthy) == in_rack(story.nodes, healthy)
    assert site.job(rival).state == "PENDING"


def test_without_room_everything_is_released_in_time(small_site):
    small_site.configure("recovery: {give_up_after: 12}")
    story = Story(small_site)
    use_up_spares(small_site, min(story.nodes)[:3])
    small_site.lab.fail(min(story.nodes))
    wait("the job to wait in its fence", lambda: small_site.job(story.job).reservation)
    small_site.wait_no_fence()
    job = small_site.job(story.job)
    assert (job.state, job.reservation) == ("PENDING", "")
    assert "it stays first in line until it runs" in job.comment
    small_site.lab.repair(min(story.nodes))
    assert small_site.wait_running(story.job, restarts=1).nodes == story.nodes


def test_no_requeue_job_is_told_and_never_restarted(small_site):
    story = Story(small_site, "--no-requeue")
    victim = min(story.nodes)
    small_site.lab.fail(victim)
    told = f"{victim} failed; slurm-nvl does not restart this job, as it may not be requeued"
    wait("the message", lambda: told in small_site.run("cat", f"slurm-{story.job}.out"))
    assert small_site.job(story.job).state == "RUNNING"
    small_site.crash_application(story.job)
    small_site.wait_state(story.job, "FAILED")
    small_site.wait_no_fence()
    job = small_site.job(story.job)
    assert (job.state, job.restarts, told in job.comment) == ("FAILED", 0, True)


def test_no_requeue_job_that_slurm_ends_stays_ended(small_site):
    story = Story(small_site, "--no-requeue")
    victim = max(story.nodes)
    small_site.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=smoke")
    wait("the log", lambda: f"{victim} failed" in small_site.read("/var/log/slurm/daemon.out"))
    wait(
        "Slurm's own word",
        lambda: "NODE FAILURE" in small_site.run("cat", f"slurm-{story.job}.out"),
    )
    small_site.wait_no_fence()
    assert (small_site.job(story.job).state, small_site.reason(victim)) == ("NODE_FAIL", "smoke")


def test_interactive_job_is_told_and_never_restarted(small_site):
    command = small_site.lab.command(["srun", "-N4", "sleep", "infinity"])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as srun:
        try:
            (job,) = wait("the job", small_site.jobs)
            small_site.lab.fail(min(small_site.wait_for_tasks(job).nodes))
            wait("the note", lambda: "it is interactive" in small_site.job(job).comment)
            wait("the message", lambda: "tell the" in small_site.read("/var/log/slurm/daemon.out"))
            assert (small_site.job(job).state, small_site.job(job).restarts) == ("RUNNING", 0)
        finally:
            small_site.attempt("scancel", "--me")
        assert "it is interactive" in srun.stderr.read()


def test_restarts_are_capped(small_site):
    small_site.configure("recovery: {max_restarts: 1}")
    story = Story(small_site)
    small_site.run(
        "slurm-nvl", "restart", story.job
    )  # which counts until a run has lasted ten minutes
    nodes = small_site.wait_for_tasks(story.job, restarts=1).nodes
    small_site.wait_no_fence()
    small_site.lab.fail(max(nodes))
    wait("the note", lambda: "limit of 1 restarts" in small_site.job(story.job).comment)
    assert (small_site.job(story.job).state, small_site.job(story.job).restarts) == ("RUNNING", 1)


def test_administrators_drain_keeps_its_reason_and_lets_the_job_run(small_site):
    story = Story(small_site)
    node = min(story.nodes)
    small_site.admin(
        "update", f"NodeName={node}", "State=DRAIN", "Reason=firmware", "Comment=bay 7"
    )
    small_site.lab.service("daemon", "stop")
    assert small_site.cron().returncode == 0
    assert (small_site.job(story.job).state, small_site.job(story.job).restarts) == ("RUNNING", 0)
    small_site.lab.service("daemon", "start")
    assert story.fail(rank=0).kept_racks  # a real fault there still starts a recovery
    wait("the report to be cleared", lambda: not small_site.reported(node))
    assert small_site.reason(node) == "firmware"
    assert "Comment=bay 7\n" in small_site.admin("show", "node", node)


def test_failed_node_that_cannot_finish_its_job_is_set_down(small_site):
    small_site.configure("recovery: {stuck_after: 2}")
    epilog = '#!/bin/sh\n[ ! -e "/tmp/stuck-$SLURMD_NODENAME" ] || exec /bin/sleep 1000\n'
    small_site.write("/etc/slurm/stuck.sh", epilog, "755")
    small_site.add_to_slurm_conf("Epilog=/etc/slurm/stuck.sh")
    story = Story(small_site)
    small_site.write(f"/tmp/stuck-{sorted(story.nodes)[4]}", "")
    outcome = story.fail(rank=4)
    assert outcome.kept_racks
    assert {"down", "drain"} <= small_site.node_states()[outcome.victim]


def test_users_text_cannot_confuse_the_daemon(small_site):
    nasty = "a|b\nnvl:borrow,restarts=99 $(reboot) \udcff"
    story = Story(small_site, f"--job-name={nasty}", f"--comment={nasty}")
    assert story.fail().kept_racks
