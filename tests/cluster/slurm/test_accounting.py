"""Slurm's accounting, which older releases stop when a job that was resized is requeued."""

import json

import pytest

from administrator import findings
from harness.cluster import wait
from harness.standby import StandbyJob


def notes(lab):
    return " ".join(json.loads(lab.run("slurm-nvl", "report", "--json", root=True))["notes"])


def runs(lab, job):
    """Their states, once slurmdbd has every record or has refused one."""

    def refused():
        return "Duplicate entry" in lab.read("/var/log/slurm/slurmdbd.log")

    wait("slurmdbd", lambda: refused() or "queue size: 0" in lab.run("sdiag", root=True))
    assert not refused()
    return lab.run("sacct", "-XDn", f"--jobs={job}", "--format=State").split()


@pytest.mark.both_releases
@pytest.mark.full_racks
def test_accounting_is_whole_after_a_swap_and_a_requeue(small_site, release):
    lab = small_site
    let_them_end = lab.stall_epilogs()
    struck, requeued, downed = jobs = [StandbyJob(lab, nodes=2) for _ in range(3)]
    lab.configure("guardrails: {drains_per_rack: 9, percent_drained: 50}")
    lab.wait_for_age(downed.id, 2)
    for job in (struck, requeued):
        lab.lab.fail(job.first[1])
        job.wait_until_without(job.first[1])
    lab.admin("update", f"NodeName={downed.first[1]}", "State=DOWN", "Reason=a drill")

    lab.lab.fail(struck.standbys[0])
    lab.run("scontrol", "requeue", requeued.id)
    lab.run("scontrol", "update", f"JobId={requeued.id}", "StartTime=now")
    lab.wait_state(struck.id, "COMPLETING")
    lab.admin("reconfigure")
    let_them_end()

    assert runs(lab, struck.id)
    for job in jobs:
        assert job.first[1] not in job.ranks(
            "0.1" if job is downed and release != "24.11" else "1.0"
        )
        job.finish()
    for job in jobs:
        wait("its last record", lambda job=job: runs(lab, job.id)[-1] == "COMPLETED")
        assert ("RESIZING" in runs(lab, job.id)) == (release != "24.11")


@pytest.mark.parametrize("release", ["24.11"])
def test_a_site_that_is_jammed_is_told_so_and_the_runbook_mends_it(small_site, release):
    lab = small_site
    let_it_end = lab.stall_epilogs()
    job = lab.start("-N2", "--segment=1")
    lab.wait_for_age(job, 2)
    lab.admin("update", f"JobId={job}", f"NodeList={lab.field(job, 'BatchHost')}")
    lab.wait_for_age(job, 4)
    lab.admin("requeue", job)
    lab.admin("reconfigure")
    let_it_end()
    lab.run("sh", "-c", "for n in $(seq 100); do sbatch --hold --wrap=true; done")
    assert "accounting" in findings(lab) and "records behind" in notes(lab)
    assert lab.mend_accounting() == 1
    assert "accounting" not in findings(lab) and "records behind" not in notes(lab)
