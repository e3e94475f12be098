"""Following a job's output wherever it goes, and telling a hang from a pause with no help."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import pausing
from harness.cluster import wait
from harness.lockstep import install

# Each has the steps go somewhere else than the script's output.
ELSEWHERE = {
    "srun": "srun --output=train-%j-${SLURM_RESTART_COUNT:-0}.log ./work.sh",
    "labelled": "srun --label --output=train-%j-%t.log ./work.sh",
    "each-task": "srun bash -c 'exec ./work.sh >>train-$SLURM_JOB_ID-$SLURM_PROCID.log'",
    "last-node": "srun bash -c 'export SLURM_PROCID=$((1 - SLURM_PROCID)); "
    "exec ./work.sh >>train-$SLURM_JOB_ID-$SLURM_PROCID.log'",
    "late": "echo a banner; sleep 4; exec >>train-$SLURM_JOB_ID.log; srun ./work.sh",
    "private": "srun unshare -rm sh -c 'mount -t tmpfs own /tmp; exec ./work.sh >/tmp/train.log'",
}
UNSEEN = """srun sh -c 'i=0; while sleep 1; do echo step $((i += 1)) >>$SLURM_JOB_ID.log; done'"""


@pytest.mark.full_racks
def test_output_is_followed_wherever_it_goes_and_a_job_that_shows_none_is_left_alone(small_site):
    site = small_site
    install(site)
    site.configure("stalls: {startup: 12}")

    def submit(launch, *flags):
        script = f"#!/bin/bash\n{launch}\n"
        return site.submit("-N2", "--nvl-stall=6s", *flags, script=script, using="nvl-sbatch")

    jobs = {name: submit(launch) for name, launch in ELSEWHERE.items()}
    unseen, no_beat = submit(UNSEEN), submit("srun ./work.sh", "--nvl-heartbeat=never-made")
    for job, why in ((unseen, "has never advanced"), (no_beat, "has never existed")):
        wait("the word to its owner", lambda job=job: "cannot be watched" in site.output(job))
        assert why in site.why(job)
    for job in jobs.values():
        site.wait_for_age(job, 30)
    assert [view.restarts for view in site.jobs().values()] == [0] * (len(jobs) + 2)

    site.run("touch", "deadlock")
    for name, job in jobs.items():
        wait(f"the restart of the job {name!r}", lambda job=job: site.job(job).restarts)
    assert "taken to have hung, so it is to be restarted" in site.output(jobs["srun"])
    assert site.job(unseen).restarts == site.job(no_beat).restarts == 0


@pytest.mark.skipif(not shutil.which("micromamba"), reason="PyTorch comes from conda-forge")
@pytest.mark.parametrize(
    "kinds",
    [
        ("deadlock", "save"),
        pytest.param(("freeze", "spin", "evaluate", "compile", "load"), marks=pytest.mark.thorough),
    ],
    ids=["some", "the-rest"],
)
def test_auto_restarts_a_job_that_hangs_and_none_that_pauses(small_site, kinds):
    pausing.install(small_site)
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda kind: pausing.run(small_site, kind), kinds))
    for kind, outcome in zip(kinds, outcomes, strict=True):
        assert outcome.restarts == (kind in pausing.HANGS), outcome.output
        assert ("its nodes were still" in outcome.output) == (kind in pausing.HANGS)
