"""Scripts and checks that several tests of restarts and moves have in common."""

from pathlib import Path

from harness.cluster import by_rack, wait

PATIENT = """#!/bin/bash
trap 'echo script signalled' USR1
srun bash -c 'trap "echo task signalled" USR1; sleep infinity & while :; do wait; done' &
while :; do wait; done
"""
OURS = ("StartTime=now", "Duration=3-0", "Users=researcher")


def wait_for_reason(site, job, words):
    wait(f"job {job} to wait for {words}", lambda: words in site.job(job).reason)


def assert_restarts_in_place(site, job):
    before = site.wait_for_tasks(job).nodes
    site.lab.fail(min(before))
    after = site.wait_running(job, restarts=1, limit=30).nodes
    assert (before - after, by_rack(after)) == ({min(before)}, by_rack(before))
    site.wait_no_fence()


def run_until_killed(cluster, point):
    """The kind of step at which the daemon died, or nothing if it finished first."""
    script = Path(__file__).with_name("killed_daemon.py").read_text()
    done = cluster.attempt("python3", "-", str(point), root=True, stdin=script)
    assert bool(done.returncode) == bool(done.stdout), done.stderr
    return done.stdout.strip()


def without_daemon(cluster, config=""):
    if config:
        cluster.configure(config)
    cluster.lab.service("daemon", "stop")
