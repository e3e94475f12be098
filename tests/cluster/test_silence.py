"""The roll call, on a site whose SlurmdTimeout is Slurm's 300 s. No wait here is that long."""

import pytest

from harness.cluster import wait
from harness.story import Story

TICKING = """#!/bin/bash
srun sh -c 'while sleep 0.1; do echo "${SLURM_RESTART_COUNT:-0}" >>ticks; done'
"""
MISSES_A_RANK = """#!/bin/bash
srun --kill-on-bad-exit=1 sh -c 'until [ -e "missed-${SLURM_RESTART_COUNT:-0}" ]; do sleep 0.2; done
exit 1'
"""
PAUSE_SLURMD = """
import signal, sys, time
from slurm_nvl.lab import services
slurmd = services.running(sys.argv[1]).descendants()[1]  # after the node's init
assert open(f"/proc/{slurmd.pid}/comm").read() == "slurmd\\n"
slurmd.send(signal.SIGSTOP), time.sleep(9), slurmd.send(signal.SIGCONT)
"""


def start_daemon(lab):
    """And wait until it has heard the nodes, as it misses no others."""

    def first_calls():
        return lab.read("/var/log/slurm/daemon.out").count("nodes answer the roll call")

    before = first_calls()
    lab.lab.service("daemon", "start")
    wait("its first roll call", lambda: first_calls() > before)


@pytest.mark.both_releases
def test_a_dead_node_is_left_at_once_if_its_step_has_failed_too(small_site):
    lab = small_site
    lab.configure("recovery: {silence: 250, fault_grace: 200}")
    story = Story(lab, "--comment=my own", nodes=8)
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
    wait("its watchdog", lambda: not lab.attempt("pgrep", "-f", "supervisor.watchdog").returncode)
    lab.wait_for_age(job, 5)
    victim = sorted(nodes)[2]
    lab.lab.fail(victim, "crash")
    lab.run("touch", "missed-0")
    assert nodes - lab.wait_running(job, restarts=1, limit=100).nodes == {victim}
    assert "srun: Terminating" in lab.output(job)
    wait("its own comment", lambda: lab.field(job, "Comment") == "my own")


def test_a_node_that_was_cut_off_cannot_disturb_the_new_run(small_site):
    lab = small_site
    lab.configure("recovery: {silence: 12}")
    job = lab.submit("-N4", script=TICKING)
    wait("ticks", lambda: lab.read("/home/researcher/ticks"))
    lab.wait_for_age(job, 3)
    host = lab.field(job, "BatchHost")
    lab.lab.fail(host, "hang")
    assert host not in lab.wait_running(job, restarts=1, limit=100).nodes
    wait("the new run's ticks", lambda: "1" in lab.read("/home/researcher/ticks"))

    lab.lab.blip([host], 0)  # which ends the freeze

    wait("the old run's end", lambda: "what is left of" in lab.read("/var/log/slurm/watcher.out"))
    spool = f"/var/spool/slurmd/{host}"
    wait("its steps to go", lambda: f"{host}_" not in lab.run("ls", spool, root=True))
    count = len(lab.read("/home/researcher/ticks"))
    wait("more ticks", lambda: len(lab.read("/home/researcher/ticks")) > count + 400)
    ticks = "".join(lab.read("/home/researcher/ticks").split())
    assert "0" not in ticks[ticks.index("1") :]
    assert (lab.job(job).state, lab.job(job).restarts, lab.drained()) == ("RUNNING", 1, {host})


def test_a_crowd_that_began_before_the_daemon_did_restarts_nothing(small_site):
    lab = small_site
    job = lab.submit("-N8", script=TICKING)
    nodes = sorted(lab.wait_running(job).nodes)
    lab.configure("recovery: {silence: 4}")
    lab.lab.service("daemon", "stop")
    for node in nodes[1:4]:
        lab.lab.fail(node, "hang")
    start_daemon(lab)

    lab.lab.blip(nodes[1:7], 10)

    assert (lab.job(job).state, lab.job(job).restarts, lab.drained()) == ("RUNNING", 0, set())
    assert "fell silent together" in lab.read("/var/log/slurm/daemon.out")


def test_a_blip_a_crowd_and_a_restart_of_slurmd_or_the_watchers_restart_nothing(small_site):
    lab = small_site
    job = lab.submit("-N8", script=TICKING)
    nodes = sorted(lab.wait_running(job).nodes)
    lab.wait_for_age(job, 3)
    lab.lab.blip(nodes[:1], 12)
    assert "is cut off" in lab.read("/var/log/slurm/watcher.out")

    lab.configure("recovery: {silence: 4}")
    lab.lab.service("daemon", "stop")
    start_daemon(lab)
    lab.lab.blip(nodes[1:7], 9)
    assert "fell silent together" in lab.read("/var/log/slurm/daemon.out")

    lab.run("python3", "-c", PAUSE_SLURMD, nodes[7], root=True)
    lab.lab.service("watcher", "stop")
    lab.wait_for_age(job, 50)

    stopped = lab.run("sh", "-c", "ps -u researcher -o stat= | grep -c T; true", root=True)
    assert (lab.job(job).state, lab.job(job).restarts, lab.drained()) == ("RUNNING", 0, set())
    assert int(stopped) == 0
