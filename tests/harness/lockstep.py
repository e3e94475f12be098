"""A job whose ranks wait for one another at every step, as those of a training job do."""

from __future__ import annotations

from harness.cluster import Cluster, JobView, wait
from slurm_nvl.lab.layout import USER_HOME

# The first rank logs each step until any rank is stopped, or the file "deadlock" exists.
WORK = """#!/bin/bash
exec 3<>never
beats=beats-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}-${SLURM_NVL_ATTEMPT:-0}
mkdir -p $beats
for ((step = 1; ; step++)); do
    echo >$beats/$step-$SLURM_PROCID
    for ((rank = 0; rank < SLURM_NTASKS; rank++)); do
        until [ -e $beats/$step-$rank ] && [ ! -e deadlock ]; do read -t 0.3 -u 3; done
    done
    [ $SLURM_PROCID = 0 ] && echo "step $step of $beats" && touch beat-$SLURM_JOB_ID
    read -t 0.5 -u 3
done
"""
PLAIN = "#!/bin/bash\nsrun ./work.sh\n"


def install(cluster: Cluster) -> None:
    cluster.write(f"{USER_HOME}/work.sh", WORK, "755")
    cluster.run("mkfifo", "never")


def under_way(
    cluster: Cluster, job: str, restarts: int = 0, attempt: int = 0, step: int = 8
) -> JobView:
    line = f"step {step} of beats-{job}-{restarts}-{attempt}"
    wait(line, lambda: line in cluster.output(job))
    return cluster.job(job)


def watched(cluster: Cluster, job: str) -> JobView:
    """Wait until the job has advanced under its watchdog's eyes.

    A job that hangs before then may still be starting, and so gets all of `stalls.startup`. On a
    busy machine the watchdog's first look can come after many steps.
    """
    under_way(cluster, job, step=1)
    wait(f"the watchdog of job {job}", lambda: "It is restarted after" in cluster.why(job))
    return under_way(cluster, job, step=cluster.output(job).count(" of beats-") + 8)
