"""A swap harms no array and no next job, and is not tried where it cannot work."""

import time

import pytest

from harness.cluster import wait
from harness.standby import SCRIPT, StandbyJob, install_task
from slurm_nvl.lab.layout import USER_HOME
from slurm_nvl.model.marks import Marks

SILENCE = 8  # seconds


def test_an_array_keeps_its_limit_and_its_dependents(small_site):
    lab = small_site
    install_task(lab)
    script = "#!/bin/bash\n#SBATCH --array=1-2%1\n#NVL --nvl-standby=1\n"
    script += '[ "$SLURM_ARRAY_TASK_ID" = 2 ] || nvl-srun ./task.sh\n'
    array = lab.submit("-N2", script=script, using="nvl-sbatch")
    after = lab.submit("-N1", f"--dependency=afterok:{array}", script="#!/bin/sh\n")
    first, second = f"{array}_1", f"{array}_2"
    wait("the first task", lambda: len(lab.tasks("/bin/bash ./task.sh")) == 2)
    _, victim, standby = sorted(lab.job(first).nodes)
    lab.lab.fail(victim)
    wait("the swap", lambda: Marks.parse(lab.job(first).comment).swaps.left)
    assert standby in lab.tasks("/bin/bash ./task.sh")
    lab.wait_state(lab.submit("-N1", script="#!/bin/sh\n"), "COMPLETED")  # the scheduler has run
    assert (lab.job(second).state, victim in lab.job(first).nodes) == ("PENDING", True)

    # Slurm would resize it, had it --no-kill.
    lab.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=a drill")
    assert lab.job(first).restarts == 1
    lab.run("touch", f"finish-{lab.field(first, 'JobID')}")
    lab.wait_state(after, "COMPLETED")


def test_a_node_that_is_left_in_service_goes_to_no_job_before_its_epilog(small_site):
    lab = small_site
    let_them_end = lab.stall_epilogs()
    job = StandbyJob(lab, nodes=2)
    lab.run("slurm-nvl", "restart", job.id, "--without", left := job.first[1])
    job.wait_until_without(left)
    assert job.ranks("0.1") == [job.first[0], *job.standbys]
    assert lab.node_states()[left] & {"allocated", "completing"}
    lab.run("touch", f"finish-{job.id}")
    wait("its Epilog", lambda: "completing" in lab.node_states()[left])
    let_them_end()
    lab.wait_state(job.id, "COMPLETED")
    assert lab.drained() == set()


@pytest.mark.both_releases
@pytest.mark.full_racks
def test_a_dead_node_that_a_job_cannot_lose_means_as_early_a_requeue_as_any(small_site, release):
    lab = small_site
    guardrails = "guardrails: {drains_per_rack: 9, percent_drained: 50}"
    lab.configure(f"{{recovery: {{silence: {SILENCE}}}, {guardrails}}}")
    ranked, idle, holding = (StandbyJob(lab, nodes=2) for _ in range(3))
    plain = lab.start("-N2")
    lab.run("slurm-nvl", "restart", idle.id, "--without", idle.first[0])
    idle.wait_until_without(idle.first[0])  # so the script's node has no rank
    lab.lab.fail(holding.first[1])
    holding.wait_until_without(holding.first[1])
    lab.wait_for_roll_call()
    dead = {ranked: ranked.first[0], idle: idle.first[0]}
    if release == "24.11":
        dead[holding] = holding.first[1]
    for node in (*dead.values(), lab.field(plain, "BatchHost")):
        lab.lab.fail(node, "crash")
    wait("the plain job's requeue", lambda: lab.job(plain).restarts)
    wait("the others'", lambda: all(lab.job(job.id).restarts for job in dead), limit=5)
    for job, node in dead.items():
        assert node not in job.ranks("1.0")
        job.finish()


def test_a_swap_at_the_time_limit_ends_as_a_time_out(small_site):
    lab = small_site
    # Slurm looks for jobs that are past their limit every 30 s, and may find this one first.
    for _ in range(3):
        job = StandbyJob(lab, nodes=2, script=f"{SCRIPT}exit $?\n")
        lab.admin("update", f"JobId={job.id}", "EndTime=now+2")
        end = int(lab.field(job.id, "EndTime"))
        wait("its limit", lambda end=end: time.time() > end)
        lab.lab.fail(job.first[1])
        wait("its end", lambda job=job: lab.job(job.id).state not in ("RUNNING", "COMPLETING"))
        assert lab.job(job.id).state == "TIMEOUT"
        if "takes rank 1" in lab.output(job.id):
            return
    pytest.fail("no swap came before Slurm had ended the job")


@pytest.mark.both_releases
def test_a_swap_closes_after_the_daemon_was_away(small_site, release):
    lab = small_site
    job = StandbyJob(lab, nodes=2, script=f"{SCRIPT[:-1]} &\necho $! >pid; wait $!\n")
    supervisor = lab.process_id(job.first[0], lab.read(f"{USER_HOME}/pid"))
    lab.run("kill", "-STOP", supervisor)  # which keeps the swap open
    lab.lab.fail(victim := job.first[1])
    opened = wait("the swap", lambda: Marks.parse(lab.job(job.id).comment).swaps.ends)
    lab.lab.service("daemon", "kill")
    lab.run("kill", "-CONT", supervisor)
    assert job.ranks("0.1") == [job.first[0], *job.standbys]
    wait("the swap to be overdue", lambda: time.time() > opened + 40)
    lab.lab.service("daemon", "start")
    job.wait_until_without(victim)
    if release != "24.11":
        wait("the node to be given back", lambda: victim not in lab.job(job.id).nodes, limit=15)
    job.finish()
    assert lab.job(job.id).restarts == 0


def test_a_step_that_starts_again_gets_the_same_input(small_site):
    lab = small_site
    lab.configure("guardrails: {drains_per_rack: 9, percent_drained: 50}")
    given = StandbyJob(lab, nodes=2, script="#!/bin/bash\nnvl-srun bash <<END\n./task.sh\nEND\n")
    stream = "#!/bin/bash\nnvl-srun bash < <(echo exec ./task.sh; sleep infinity)\n"
    streamed = StandbyJob(lab, nodes=2, script=stream)
    for job, run in ((given, "0.1"), (streamed, "1.0")):
        lab.lab.fail(job.first[1])
        assert job.first[1] not in job.ranks(run)
        job.finish()


def test_in_a_pause_a_job_whose_script_has_died_is_requeued_as_by_slurm(small_site):
    lab = small_site
    job = StandbyJob(lab, nodes=2)
    lab.run("slurm-nvl", "pause", root=True)
    lab.lab.fail(job.first[0], "crash")
    lab.admin("update", f"NodeName={job.first[0]}", "State=DOWN", "Reason=a drill")
    wait("its requeue", lambda: lab.job(job.id).restarts, limit=30)


def test_a_job_that_requeues_itself_at_a_swaps_signal_restarts_at_once(small_site):
    lab = small_site
    script = "#!/bin/bash\ntrap 'scontrol requeue $SLURM_JOB_ID' USR1\n"
    script += "nvl-srun ./task.sh &\nwait || wait\n"
    job = StandbyJob(lab, "--signal=B:USR1", nodes=2, script=script)
    lab.run("slurm-nvl", "restart", job.id, "--without", left := job.first[1])
    assert left not in job.ranks("1.0")  # Slurm alone would wait for 120 s
    job.finish()
