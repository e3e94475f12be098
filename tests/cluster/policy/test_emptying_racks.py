"""rack close --evacuate, and the runbook's rolling upgrade."""

import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from harness.cluster import by_rack, wait
from harness.kept import KeptJob

RUNBOOK = Path(__file__).parents[3] / "docs/admin/runbook.md"
# As a reboot does, it empties the nodes' memory.
UPGRADE = """#!/bin/sh
[ -z "$(squeue -h -w "$1n[01-18]")" ] || exit 1
for pid in $(pgrep -f "^tini -- slurmd -D -N $1n"); do rm -rf /proc/$pid/root/dev/shm/*; done
echo "$1" >>/tmp/upgraded
"""


@pytest.fixture
def four_racks(boot):
    yield from boot(4, site="production")


@pytest.mark.both_releases
def test_the_runbook_rolls_an_upgrade_under_a_job_that_loses_no_step(four_racks):
    site = four_racks
    options = ("--signal=USR1", "--time=60", "--qos=normal")
    job = KeptJob(site, *options, nodes=32, step_time=0.3, save_every=10**6)
    first = job.start(0, limit=180)
    wait("a few steps", lambda: job.last_step(first) > 3)
    # The job is given time to get to work again, as a real upgrade takes.
    works = f"\nn=$(wc -l <{job.folder}/steps); "
    works += f"until [ $(wc -l <{job.folder}/steps) -gt $((n + 1)) ]; do sleep 0.5; done\n"
    site.write("/usr/local/bin/upgrade-rack", UPGRADE + works, "755")
    (lines,) = re.findall(r"^```bash\n(.*?--evacuate.*?)^```", RUNBOOK.read_text(), re.S | re.M)
    said = site.run("timeout", "400", "bash", "-ec", lines, root=True)

    assert site.read("/tmp/upgraded").split() == ["r01", "r02", "r03", "r04"]
    starts = [job.start(index) for index in range(job.start_count())]
    assert len(starts) - 1 == said.count("after its signal to checkpoint") >= 2
    for before, after in pairwise(starts):
        assert after.from_kept and after.step == job.last_step(before), site.output(job.id)
        assert list(by_rack(after.nodes).values()) == [16, 16]
        assert len(set(before.nodes) & set(after.nodes)) == 16
    rows = [line.split() for line in site.read(f"{job.folder}/steps").splitlines()]
    stops = [float(b[2]) - float(a[2]) for a, b in pairwise(rows) if a[0] != b[0]]
    print("it stopped for", [round(seconds, 1) for seconds in stops], "seconds")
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
    assert site.attempt("timeout", "3", *close, "--wait", root=True).returncode == 124
    site.lab.service("daemon", "start")
    wait("the move to begin", lambda: site.fences() or site.job(movable).restarts)
    site.lab.service("daemon", "kill")
    site.lab.service("daemon", "start")
    assert rack not in by_rack(site.wait_for_tasks(movable, restarts=1).nodes)
    site.wait_no_fence()

    waiting = site.submit("-N48")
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
    refused = site.attempt("sbatch", "-N36", "--wrap=true")
    assert refused.returncode and "for 2 whole racks, add --nvl-full-rack" in refused.stderr
    job = site.start("-N32")
    wait("the spares", site.spares)
    waiting = site.submit("-N2", "--time=60")
    wait("why to name them", lambda: "--nvl-borrow" in site.why(waiting))
    site.run("slurm-nvl", "restart", job, root=True)
    site.wait_running(job, restarts=1)
    assert "an administrator asked for a restart" in site.why(job)
