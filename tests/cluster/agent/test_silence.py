"""The roll call, on a site whose SlurmdTimeout is Slurm's 300 s. No wait here is that long."""

import time

import pytest

from harness.cluster import wait
from harness.story import Story
from harness.ticks import TICKING, Ticks

MISSES_A_RANK = """#!/bin/bash
srun --kill-on-bad-exit=1 sh -c 'until [ -e "missed-${SLURM_RESTART_COUNT:-0}" ]; do sleep 0.2; done
exit 1'
"""
ANSWER_FROM_ANOTHER_ADDRESS = """ip address add 198.19.1.1 dev eth0
ip route add 198.18.0.1 via 198.18.0.254 dev eth0 onlink src 198.19.1.1 table 9
ip rule add ipproto udp table 9
"""
SILENCE = 8  # seconds
LONGER = SILENCE + 7
PAUSE = 3  # seconds between two ticks, which no load explains


@pytest.fixture
def lab(small_site):
    small_site.configure(f"recovery: {{silence: {SILENCE}}}")
    small_site.wait_for_roll_call()
    return small_site


def start(lab, *options):
    ticks = Ticks(lab, lab.submit("-N4", *options, script=TICKING))
    ticks.wait_for_run(0)
    return ticks


def assert_undisturbed(lab, ticks):
    view = lab.job(ticks.job)
    assert (view.state, view.restarts, lab.drained()) == ("RUNNING", 0, set())


def test_a_dead_node_is_left_at_once_if_its_step_has_failed_too(small_site):
    lab = small_site
    lab.configure("recovery: {silence: 250, fault_grace: 200}")
    story = Story(lab, "--comment=my own", nodes=8)
    lab.wait_for_roll_call()
    lab.wait_for_age(story.job, 3)
    victim = sorted(story.nodes)[4]
    lab.lab.fail(victim, "crash")
    lab.attempt("scancel", "--ctld", "--batch", "--signal=USR1", story.job)
    assert story.nodes - lab.wait_running(story.job, restarts=1, limit=100).nodes == {victim}
    assert (lab.drained(), lab.reason(victim)) == ({victim}, "nvl: not responding to the roll call")
    wait("its own comment", lambda: lab.field(story.job, "Comment") == "my own")


def test_likewise_while_srun_still_waits_for_that_node(small_site):
    """Its other tasks have failed, but neither srun nor the script ends."""
    lab = small_site
    lab.configure("recovery: {silence: 250}")
    flags = ("-N4", "--comment=my own", "--nvl-stall=1h")
    job = lab.submit(*flags, script=MISSES_A_RANK, using="nvl-sbatch")
    nodes = lab.wait_running(job).nodes
    wait("its watchdog", lambda: not lab.attempt("pgrep", "-f", "job.watchdog").returncode)
    lab.wait_for_age(job, 5)
    victim = sorted(nodes)[2]
    lab.lab.fail(victim, "crash")
    lab.run("touch", "missed-0")
    assert nodes - lab.wait_running(job, restarts=1, limit=100).nodes == {victim}
    assert "srun: Terminating" in lab.output(job)
    wait("its own comment", lambda: lab.field(job, "Comment") == "my own")


def test_a_node_that_loses_only_the_controller_runs_on_until_its_job_is_requeued(lab):
    ticks = start(lab)
    cut_off, victim = ticks.nodes[1:3]
    lab.lab.fail(cut_off, "cut-controller")
    ticks.wait_until(time.time() + LONGER)
    assert_undisturbed(lab, ticks)
    assert ticks.longest_pause(cut_off) < PAUSE

    lab.lab.fail(victim)  # Slurm cannot tell the first node of this requeue

    assert ticks.wait_for_run(1).isdisjoint({cut_off, victim})
    ticks.wait_until(time.time() + 2)
    assert not ticks.overlap()


def test_with_the_controller_cut_off_and_three_mates_off_a_job_runs_on(lab):
    ticks = Ticks(lab, lab.submit("-N1", "-w", "r01n05", script=TICKING))
    ticks.wait_for_run(0)
    for node in lab.lab.spec.nodes:
        lab.lab.fail(node, "crash" if node in ("r01n06", "r01n07", "r01n08") else "cut-controller")
    ticks.wait_until(time.time() + LONGER)
    assert ticks.longest_pause("r01n05") < PAUSE


def test_nothing_is_stopped_that_we_would_not_restart(lab):
    batch = start(lab, "--no-requeue")
    lab.write("/tmp/ticking.sh", TICKING, "755")
    lab.run("sh", "-c", "salloc -N4 --exclusive /tmp/ticking.sh </dev/null >/dev/null 2>&1 &")
    interactive = Ticks(lab, str(int(batch.job) + 1))
    interactive.wait_for_run(0)
    for ticks in (interactive, batch):
        lab.lab.fail(ticks.nodes[1], "cut")
    batch.wait_until(time.time() + LONGER)
    for ticks in (interactive, batch):
        assert_undisturbed(lab, ticks)
        assert ticks.longest_pause(ticks.nodes[1]) < PAUSE


@pytest.mark.parametrize(
    ("how", "rank"),
    [
        ("cut", 0),
        ("cut-in", 1),
        pytest.param("cut-out", 1, marks=pytest.mark.thorough),
    ],
)
def test_a_node_that_is_cut_off_never_works_beside_the_new_run_and_returns_unblamed(lab, how, rank):
    ticks = start(lab)
    victim = ticks.nodes[rank]
    lab.lab.fail(victim, how)
    assert victim not in ticks.wait_for_run(1, limit=120)
    ticks.wait_until(time.time() + 2)

    lab.lab.reconnect(victim)

    wait("its return", lambda: not lab.drained(), limit=30)
    spool = f"/var/spool/slurmd/{victim}"
    wait("its steps to go", lambda: f"{victim}_" not in lab.run("ls", spool, root=True))
    ticks.wait_until(time.time() + 2)
    assert not ticks.overlap()
    assert (lab.job(ticks.job).state, lab.job(ticks.job).restarts) == ("RUNNING", 1)
    assert lab.report()["faults"] == []


def test_a_node_that_has_crashed_does_not_pass_for_one_that_was_cut_off(lab):
    ticks = start(lab)
    lab.lab.fail(victim := ticks.nodes[1], "crash")
    ticks.wait_for_run(1)
    lab.lab.repair(victim, resume=False)
    lab.configure("health: {interval: 1}")
    wait("its checks", lambda: "clean: 3" in lab.admin("show", "node", victim))
    assert (lab.drained(), len(lab.report()["faults"])) == ({victim}, 1)


def test_a_dead_switch_pauses_its_jobs_and_they_go_on_at_its_return(lab):
    ticks = start(lab)
    lab.lab.fail("r01", "cut")
    lab.wait_for_age(ticks.job, LONGER)
    lab.lab.reconnect("r01")
    back = time.time()
    for node in ticks.nodes:
        ticks.wait_until(back, node, limit=20)
    assert_undisturbed(lab, ticks)
    assert "fell silent together" in lab.read("/var/log/slurm/daemon.out")


def test_a_job_that_fails_before_slurm_has_heard_that_its_node_is_back_is_not_restarted(lab):
    job = lab.submit("-N2", script=MISSES_A_RANK)
    wait("its step", lambda: f"{job}.0" in lab.run("squeue", "--steps"))
    node = max(lab.job(job).nodes)

    def ends_while_flagged():
        """A cut leaves the flag until the next ping. A new controller's pings come too soon."""
        lab.admin("update", f"NodeName={node}", "State=NoResp")
        return lab.job(job).state == "FAILED" or lab.job(job).restarts

    lab.run("touch", "/home/researcher/missed-0")
    wait("its end", ends_while_flagged)

    assert lab.job(job).restarts == 0
    assert f"drain {node}" not in lab.read("/var/log/slurm/daemon.out")


def test_a_node_that_answers_through_another_interface_is_heard(small_site):
    lab = small_site
    lab.configure(f"recovery: {{silence: {SILENCE}}}")
    ticks = start(lab)
    victim = ticks.nodes[1]
    lab.run("srun", "-Zw", victim, "sh", "-ec", ANSWER_FROM_ANOTHER_ADDRESS, root=True)
    lab.restart_daemon()
    lab.wait_for_roll_call()
    lab.lab.fail(victim, "crash")
    assert victim not in ticks.wait_for_run(1)


def test_a_blip_and_a_restart_of_the_watchers_restart_nothing(lab):
    ticks = start(lab)
    lab.lab.fail(ticks.nodes[0], "cut")
    wait("its pause", lambda: "is cut off" in lab.read("/var/log/slurm/watcher.out"))
    lab.lab.reconnect(ticks.nodes[0])
    ticks.wait_until(time.time() + 1, ticks.nodes[0])

    lab.lab.fail(ticks.nodes[1], "cut-controller")
    lab.lab.service("watcher", "restart")  # which leaves that node with none that knows its rack
    ticks.wait_until(time.time() + LONGER, ticks.nodes[1])
    assert_undisturbed(lab, ticks)
