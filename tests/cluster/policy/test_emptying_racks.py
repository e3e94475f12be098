"""rack close --evacuate, and the runbook's rolling upgrade."""

import re
import subprocess
from itertools import pairwise

import pytest

from harness import rolling_upgrade
from harness.cluster import by_rack, wait


@pytest.fixture
def four_racks(boot, pytestconfig):
    """Each move starts three programs on each of the job's nodes, so a slice is only four."""
    yield from boot(4, site="production", **({} if pytestconfig.is_thorough else {"rack_size": 5}))


def test_the_runbook_rolls_an_upgrade_under_a_job_that_loses_no_step(four_racks):
    site = four_racks
    job = rolling_upgrade.start_the_job(site)
    said = rolling_upgrade.roll(site, job)

    assert site.read("/tmp/upgraded").split() == ["r01", "r02", "r03", "r04"]
    starts = [job.start(index) for index in range(job.start_count())]
    assert len(starts) - 1 == said.count("after its signal to checkpoint") >= 2
    for before, after in pairwise(starts):
        assert after.from_kept and after.step == job.last_step(before), site.output(job.id)
        assert list(by_rack(after.nodes).values()) == [site.slice] * 2
        assert len(set(before.nodes) & set(after.nodes)) == site.slice
    assert site.field(job.id, "TimeLimit") == "1:00:00"
    assert "its rack was being emptied" in site.why(job.id)
    job.finish()


def test_jobs_that_cannot_move_are_named_and_a_killed_wait_or_daemon_leaves_nothing(site):
    movable, fixed = site.start("-N4"), site.start("-N2", "--no-requeue", "--time=30")
    rack = min(site.job(movable).nodes)[:3]
    assert min(site.job(fixed).nodes)[:3] == rack
    close = ("slurm-nvl", "rack", "close", rack, "--evacuate")
    plan = site.run(*close, "--dry-run", root=True)
    assert f"Job {movable} of researcher, on 4 of its nodes, moves to " in plan
    assert re.search(f"Job {fixed} .* runs on until 20.* may not be requeued", plan)
    assert "node-hours" in plan and f"nvl-closed-{rack}" not in site.reservations()

    site.lab.service("daemon", "kill")
    interrupted = f"""{" ".join(close)} --wait &
        until scontrol show reservation nvl-closed-{rack}; do sleep 0.1; done
        kill $!; wait $!"""
    assert site.attempt("timeout", "60", "sh", "-c", interrupted, root=True).returncode == 143
    site.lab.service("daemon", "start")
    wait("the move to begin", lambda: site.fences() or site.job(movable).restarts)
    site.lab.service("daemon", "kill")
    site.lab.service("daemon", "start")
    assert rack not in by_rack(site.wait_for_tasks(movable, restarts=1).nodes)
    site.wait_no_fence()

    waiting = site.submit(site.slices(3))
    wait("why to name the rack", lambda: f"Rack {rack} is closed" in site.why(waiting))
    command = site.lab.command([*close, "--wait"], root=True)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as cli:
        assert f"job {fixed}, which runs there" in cli.stderr.readline()
        assert site.job(fixed).restarts == 0
        site.run("scancel", fixed)
        assert cli.communicate(timeout=90)[0].endswith(f"Rack {rack} is empty.\n")


@pytest.fixture
def two_racks(boot):
    yield from boot(2, site="production")


def test_people_are_told_of_whole_racks_idle_spares_and_who_has_asked(two_racks):
    site = two_racks
    refused = site.attempt("sbatch", f"-N{len(site.lab.spec.nodes)}", "--wrap=true")
    assert refused.returncode and "for 2 whole racks, add --nvl-full-rack" in refused.stderr
    job = site.start(site.slices(2))
    wait("the spares", site.spares)
    waiting = site.submit("-N2", "--time=60")
    wait("why to name them", lambda: "--nvl-borrow" in site.why(waiting))
    site.run("slurm-nvl", "restart", job, root=True)
    site.wait_running(job, restarts=1)
    assert "an administrator asked for a restart" in site.why(job)
