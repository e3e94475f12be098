"""The runbook's rolling upgrade, on four racks, under a job of two slices."""

from __future__ import annotations

import re
from itertools import pairwise
from pathlib import Path

from harness.cluster import Cluster, wait
from harness.kept import KeptJob

_RUNBOOK = Path(__file__).parents[2] / "docs/admin/runbook.md"
# As a reboot does, it empties the nodes' memory. As in a real upgrade, the job has time to work.
_UPGRADE = """#!/bin/sh
jobs=$(squeue -h -w "$1n[01-{size:02}]") && [ -z "$jobs" ] || exit 1
for pid in $(pgrep -f "^tini -- slurmd -D -N $1n"); do rm -rf /proc/$pid/root/dev/shm/*; done
echo "$1" >>/tmp/upgraded
before=$(wc -l <{steps})
until [ $(wc -l <{steps}) -gt $((before + 1)) ]; do sleep 0.5; done
"""


def start_the_job(cluster: Cluster) -> KeptJob:
    """It saves only at its checkpoint signal."""
    options = ("--signal=USR1", "--time=60", "--qos=normal")
    job = KeptJob(cluster, *options, nodes=2 * cluster.slice, step_time=0.3, save_every=10**6)
    first = job.start(0, limit=180)
    wait("a few steps", lambda: job.last_step(first) > 3)
    return job


def roll(cluster: Cluster, job: KeptJob) -> str:
    """Run the runbook's lines, and return what they print. /tmp/upgraded lists the racks."""
    script = _UPGRADE.format(steps=f"{job.folder}/steps", size=cluster.lab.spec.rack_size)
    cluster.write("/usr/local/bin/upgrade-rack", script, "755")
    (lines,) = re.findall(r"^```bash\n(.*?--evacuate.*?)^```", _RUNBOOK.read_text(), re.S | re.M)
    return cluster.run("timeout", "400", "bash", "-ec", lines, root=True)


def stops(job: KeptJob) -> list[float]:
    """Return the seconds from each run's last step to the next run's first."""
    rows = map(str.split, job.cluster.read(f"{job.folder}/steps").splitlines())
    return [float(b[2]) - float(a[2]) for a, b in pairwise(rows) if a[0] != b[0]]
