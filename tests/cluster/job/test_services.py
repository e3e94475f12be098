"""Several steps of nvl-srun in one job: a fault restarts only the one that it hits."""

import time

import pytest

from harness.cluster import wait
from harness.service import WORKERS, Service
from harness.standby import StandbyJob

GENEROUS = "guardrails: {drains_per_rack: 9, percent_drained: 100}"


@pytest.mark.parametrize("release", ["26.05"])  # where a job can lose a node
def test_three_workers_drop_no_request_while_the_fourth_is_replaced_after_a_crash(small_site):
    replace_a_worker(small_site, "crash")


def test_nor_do_they_after_an_xid(small_site):
    replace_a_worker(small_site, "xid")


def replace_a_worker(lab, how):
    lab.configure("recovery: {silence: 8}")
    service = Service(lab)
    lab.wait_for_roll_call()
    assert len(set(service.nodes.values())) == 4
    # For an Xid it is the node of the script and the router, which cannot be lost to a crash.
    hit = (min if how == "xid" else max)(WORKERS, key=service.nodes.get)
    began = time.time()
    lab.lab.fail(service.nodes[hit], how)
    assert service.next_answer(hit, began).node == "r01n09"
    wait("the swap's close", lambda: ",left=" in lab.job(service.job).comment)
    lab.wait_for_a_pass()
    assert [service.dropped(worker, began) for worker in WORKERS if worker != hit] == [0, 0, 0]
    assert lab.job(service.job).restarts == 0 and "script runs again" not in lab.output(service.job)


@pytest.mark.parametrize(
    "options", [pytest.param([], marks=pytest.mark.thorough), ["--no-requeue"]]
)
def test_a_monitor_and_a_shell_on_the_failed_node_cost_only_a_swap(small_site, options):
    lab = small_site
    script = (
        "#!/bin/bash\nsrun --overlap sleep infinity &\nnvl-srun ./task.sh\nsrun hostname >after\n"
    )
    job = StandbyJob(lab, *options, nodes=2, script=script)
    shell = f"srun --jobid={job.id} --overlap -N1 -w {job.first[1]} tail -f /dev/null"
    lab.run("sh", "-c", f"{shell} </dev/null >/dev/null 2>&1 &")
    wait("both", lambda: len(lab.tasks()) == 2 and lab.tasks(".*tail -f /dev/null"))
    lab.lab.fail(job.first[1])
    assert job.ranks("0.1") == [job.first[0], *job.standbys]
    wait("their end", lambda: not (lab.tasks() or lab.tasks(".*tail -f /dev/null")))
    job.wait_until_without(job.first[1])
    job.finish()
    assert sorted(lab.run("cat", "after").split()) == [job.first[0], *job.standbys]
    assert (lab.job(job.id).restarts, sorted(job.starts())) == (0, ["0.0", "0.1"])


def test_a_fault_under_a_plain_step_beside_them_has_the_script_run_again(small_site):
    lab = small_site
    script = "#!/bin/bash\nlast=$(scontrol show hostnames | tail -1)\n"
    script += "srun -N1 -w $last sleep infinity &\nnvl-srun -N2 -x $last ./task.sh\n"
    job = StandbyJob(lab, nodes=4, standby=2, ranks=2, script=script)
    idle, router = sorted(job.held)[2:4]
    wait("the plain step", lambda: lab.tasks() == {router})
    lab.configure(GENEROUS)
    lab.lab.fail(idle)
    job.wait_until_without(idle)
    assert list(job.starts()) == ["0.0"]
    lab.lab.fail(router)
    assert job.ranks("1.0") == job.first
    assert lab.job(job.id).restarts == 0
