"""A swap and then a requeue, after which older releases of Slurm can stop their own accounting."""

import json

import pytest
from test_administration import findings
from test_topology import rename_rack, topology

from harness.standby import StandbyJob


def swapped_and_requeued(lab):
    """The job stays COMPLETING until the result is called."""
    release = lab.stall_epilogs()
    job = StandbyJob(lab, nodes=2)
    lab.wait_for_age(job.id, 2)
    lab.lab.fail(job.first[1])
    job.wait_until_without(job.first[1])
    lab.lab.fail(job.standbys[0])
    lab.wait_state(job.id, "COMPLETING")
    return release


def notes(lab):
    return " ".join(json.loads(lab.run("slurm-nvl", "report", "--json", root=True))["notes"])


def test_a_topology_waits_for_such_a_job_and_the_runbook_mends_a_forced_one(small_site, release):
    lab, exposed = small_site, release == "24.11"
    let_it_end = swapped_and_requeued(lab)
    apply = ("apply", "--inventory", "/etc/slurm/inventory.csv")
    assert topology(lab, *apply).returncode == 0  # with no change there is no reconfigure
    rename_rack(lab, "renamed")
    done = topology(lab, *apply)
    assert (done.returncode != 0, "could stop Slurm's accounting" in done.stderr) == (exposed,) * 2
    assert lab.mend_accounting() == 0

    assert topology(lab, *apply, "--force").returncode == 0
    let_it_end()
    if exposed:
        lab.run("sh", "-c", "for n in $(seq 100); do sbatch --hold --wrap=true; done")
        assert "accounting" in findings(lab) and "records behind" in notes(lab)
    assert lab.mend_accounting() == exposed
    assert "accounting" not in findings(lab) and "records behind" not in notes(lab)


@pytest.mark.parametrize("default_time", [True, False])
def test_doctor_asks_for_the_default_time_that_keeps_accounting_going(
    small_site, release, default_time
):
    lab, exposed = small_site, release == "24.11" and not default_time
    lab.run("sacctmgr", "-i", "modify", "user", "researcher", "set", "MaxWall=2000", root=True)
    if not default_time:
        lab.run("sed", "-i", "s/DefaultTime=12:00:00//", "/etc/slurm/partitions.conf", root=True)
    swapped_and_requeued(lab)()
    assert (lab.mend_accounting(), "DefaultTime" in findings(lab)) == (exposed, exposed)
