"""Jobs with standbys: how they are submitted, and how a failed node is swapped."""

import json
import re

import pytest

from harness.cluster import IMPATIENT_TIMEOUT, by_rack, wait
from harness.standby import SCRIPT, TASKS, StandbyJob, install_task
from slurm_nvl.lab.layout import kernel_log
from slurm_nvl.lab.production import SITE_LOG

CONTAINED_ERROR = "NVRM: Xid (PCI:0018:01:00): 94, pid=4242, Contained: SM (0x1). RST: No\n"


def swapped(ranks, changes):
    return [changes.get(node, node) for node in ranks]


def test_a_standby_takes_the_rank_and_the_next_fault_there_moves_the_segment(site, release):
    job = StandbyJob(site, nodes=2 * site.slice)
    assert sorted(by_rack(job.held).values()) == [site.slice + 1] * 2
    successor = site.submit(f"--dependency=afterany:{job.id}", "-N1")
    prologs = lambda: site.read(f"{SITE_LOG}/Prolog-researcher").split()  # noqa: E731
    wait("the standbys' Prologs", lambda: set(job.standbys) <= set(prologs()))
    free = len(site.lab.spec.nodes) - len(job.held)
    borrower = site.submit("--nvl-borrow", "-N1", f"--array=1-{free}", using="nvl-sbatch")
    wait("every spare to be lent", lambda: len(site.tasks()) == free)
    site.run("scancel", borrower)

    site.lab.fail(victim := job.first[4])
    assert job.ranks("0.1") == swapped(job.first, {victim: job.standbys[0]})
    job.wait_until_without(victim)
    assert (site.job(job.id).restarts, site.drained()) == (0, {victim})
    assert (site.job(successor).reason, site.fences()) == ("Dependency", {})
    assert f"{job.standbys[0]} takes rank 4 from {victim}" in site.output(job.id)
    assert re.search(
        rf"{victim} failed \(Xid 79\) .* and standby r0\w+ replaced it", site.why(job.id)
    )
    status = json.loads(site.run("slurm-nvl", "status", "--json"))
    assert status["standbys"] == {job.id: job.standbys[1:]}
    resized = release != "24.11"
    assert (victim not in site.job(job.id).nodes) == resized
    assert (f"take {victim} out of job" in site.run("slurm-nvl", "events", root=True)) == resized
    metrics = site.run("slurm-nvl", "metrics", root=True)
    assert ('nvl_steps_total{action="GiveBack",outcome="done"} 1' in metrics) == resized

    site.lab.fail(job.first[5])
    again = set(job.ranks("1.0"))
    assert again > set(job.first[site.slice :]) and again.isdisjoint(job.first[: site.slice])
    assert (len(site.job(job.id).nodes), site.job(successor).reason) == (
        len(job.held),
        "Dependency",
    )
    job.finish()


def test_every_way_of_asking_for_standbys(small_site):
    lab = small_site
    show = "nvl-srun sh -c 'echo $SLURM_PROCID $SLURM_NVL_NODE_RANK $SLURM_NVL_NNODES "
    show += "$SLURM_NVL_FIRST_NODE $SLURMD_NODENAME ${CUDA_VISIBLE_DEVICES:-none}' >ranks"
    body = f"squeue -hj $SLURM_JOB_ID -o %N >held\n{show}\nsrun true 2>refusal; true\n"
    lab.write("/tmp/plain.sh", f"#!/bin/bash\n{body}", "755")
    lab.write("/tmp/lines.sh", f"#!/bin/bash\n#NVL --nvl-standby 1\n{body}", "755")
    for command, tasks, gpus in [
        ("nvl-sbatch -W --nvl-standby=1 -N4 --ntasks-per-node=4 --gpus-per-task=1", 16, 1),
        ("sbatch -W --export=NIL -n8 --gpus-per-task=2 -N4 /tmp/lines.sh", 8, 2),
        ("env NVL_STANDBY=1 sbatch -W --gpus=16", 4, 4),
        ("nvl-salloc --nvl-standby=1 -N4 -n8 --gpus-per-node=4", 8, 4),
        ("env NVL_STANDBY=1 salloc -N4 --gpus-per-node=2", 4, 2),
    ]:
        lab.run("rm", "-f", "held", "ranks", "refusal")
        done = lab.attempt(
            "timeout", "60", *command.split(), *["/tmp/plain.sh"] * ("lines" not in command)
        )
        assert (done.returncode, done.stderr.count("holds 5 nodes")) == (0, 1), (command, done)
        held = lab.run("scontrol", "show", "hostnames", lab.run("cat", "held").strip()).split()
        rows = sorted(
            (line.split() for line in lab.run("cat", "ranks").splitlines()),
            key=lambda row: int(row[0]),
        )
        ranks = [task * 4 // tasks for task in range(tasks)]
        assert [row[1:5] for row in rows] == [[str(r), "4", held[0], held[r]] for r in ranks], (
            command
        )
        assert {len(row[5].split(",")) for row in rows if row[5] != "none"} == {gpus}, command
        refused = "nvl-srun" in lab.run("cat", "refusal")
        assert (len(held), refused) == (5, "salloc" in command), command
    lab.configure("submit: {max_standby: 0}")
    assert "allows no standbys" in lab.attempt("sbatch", "-N4", "/tmp/lines.sh").stderr


def test_status_signals_and_input_are_sruns_and_a_bug_is_not_run_again(small_site):
    lab = small_site
    lab.configure("recovery: {fault_grace: 2}")
    script = """#!/bin/bash
echo words | nvl-srun -lN1 -n1 cat
nvl-srun --nvl-off sh -c 'echo everywhere'
nvl-srun -N3 true; echo "too many: $?"
nvl-srun sh -c 'trap "echo got it; exit" USR1; touch up-$SLURM_PROCID; sleep 99 & wait' &
until [ -e up-0 -a -e up-1 ]; do sleep 0.1; done; kill -USR1 $!; wait $!
nvl-srun sh -c 'echo once; exit 7'
"""
    job = lab.submit("-N2", "--nvl-standby=1", script=script, using="nvl-sbatch")
    lab.wait_state(job, "FAILED")
    lines = lab.output(job).splitlines()
    counts = [lines.count(x) for x in ("0: words", "everywhere", "too many: 2", "got it", "once")]
    assert (counts, lab.field(job, "exit_code")[:1]) == ([1, 3, 1, 2, 2], "7"), lines
    assert (lab.job(job).restarts, lab.drained()) == (0, set())
    assert "nvl-" not in lab.field(job, "Comment")


@pytest.mark.full_racks
def test_a_standby_the_scripts_node_and_a_lost_gpu_and_then_the_job_completes(small_site):
    lab = small_site
    job = StandbyJob(lab, "--segment=4", nodes=8, standby=2)
    lab.lab.fail(job.standbys[0])
    job.wait_until_without(job.standbys[0])
    assert list(job.starts()) == ["0.0"]

    lab.lab.fail(host := job.first[0])  # which Slurm takes out of no job
    second = job.ranks("0.1")
    assert second == swapped(job.first, {host: job.standbys[1]})
    job.wait_until_without(job.standbys[0])

    lab.lab.fail(victim := second[6], "gpu")  # which is found only once the tasks have died
    lab.crash_application(job.id)
    assert job.ranks("0.2") == swapped(second, {victim: job.standbys[2]})
    job.wait_until_without(victim)
    job.finish()
    assert (lab.job(job.id).restarts, lab.drained()) == (0, {job.standbys[0], host, victim})


def test_a_retiring_node_is_left_once_the_job_has_saved_its_work(small_site, release):
    lab = small_site
    lab.configure("recovery: {checkpoint_wait: 600}")
    job = StandbyJob(lab, "--nvl-signal=USR2", nodes=4)
    log = str(kernel_log(victim := job.first[2]))
    lab.run("sh", "-c", 'cat >>"$0"', log, root=True, stdin=CONTAINED_ERROR)
    assert job.ranks("0.1") == swapped(job.first, {victim: job.standbys[0]})
    assert lab.run("cat", f"saved-{job.id}") == "saved\n" * 4
    job.wait_until_without(victim)
    if release == "24.11":  # where the node stays in the job, and so must not be repaired yet
        assert lab.reason(victim) == "nvl-retiring: Xid 94"
        job.finish()
    wait("its retirement", lambda: lab.reason(victim) == "nvl: Xid 94")
    if release != "24.11":
        job.finish()


@pytest.fixture
def impatient_rack(boot):
    yield from boot(1, site="production", slurmd_timeout=IMPATIENT_TIMEOUT)


@pytest.mark.both_releases
@pytest.mark.full_racks
def test_dead_nodes_with_no_roll_call(impatient_rack, release):
    lab, resizes = impatient_rack, release != "24.11"
    worker, frozen, host = (StandbyJob(lab, nodes=2) for _ in range(3))
    final = StandbyJob(lab, "--no-requeue", nodes=2)
    lab.configure("{guardrails: {drains_per_rack: 9}, recovery: {silence: 0}}")
    lab.lab.fail(worker.first[1], "crash")
    lab.lab.fail(frozen.first[1], "hang")
    lab.lab.fail(host.first[0], "crash")
    lab.lab.fail(final.first[0], "crash")
    for job in (worker, frozen):
        if resizes:
            assert job.ranks("0.1", limit=90) == [job.first[0], *job.standbys]
            job.wait_until_without(job.first[1])
        else:
            job.ranks("1.0", limit=90)
        view = lab.job(job.id)
        assert view.restarts == (not resizes) and job.first[1] in lab.drained() - view.nodes
    assert host.first[1] in host.ranks("1.0", limit=90)
    lab.wait_state(final.id, "CANCELLED" if resizes else "NODE_FAIL")
    for job in (worker, frozen, host):
        job.finish()


@pytest.mark.parametrize("srun", ["nvl-srun", "srun"])
def test_a_step_waits_for_a_node_that_a_restarted_controller_has_yet_to_hear(small_site, srun):
    lab = small_site
    install_task(lab)
    script = f"#!/bin/bash\nuntil [ -e go ]; do sleep 0.1; done\n{srun} ./task.sh\n"
    job = lab.submit("-N2", "--nvl-standby=1", script=script, using="nvl-sbatch")
    _, late, standby = sorted(lab.wait_running(job).nodes)
    lab.lab.fail(late, "hang")
    lab.lab.service("slurmctld", "restart")
    lab.run("touch", "go")
    wait("Slurm's refusal", lambda: "Unable to create step" in lab.output(job))
    lab.lab.blip([late], 0)
    wait("the tasks", lambda: late in lab.tasks(TASKS), limit=30)
    assert (lab.job(job).restarts, standby in lab.tasks(TASKS)) == (0, False)


def test_two_faults_at_once_and_a_third_during_their_swap(site):
    job = StandbyJob(site, "--segment=4", nodes=8, standby=2)
    first, second, third = job.first[1], job.first[6], job.standbys[0]
    site.run(
        "sh",
        "-c",
        "tee -a $@ >/dev/null",
        "-",
        *map(str, map(kernel_log, (first, second))),
        root=True,
        stdin="NVRM: Xid (PCI:0018:01:00): 79, GPU has fallen off the bus.\n",
    )
    wait("the swap", lambda: "ends=" in site.job(job.id).comment or "0.1" in job.starts())
    site.lab.fail(third)
    job.wait_until_without(first, second, third)
    last = wait("a whole step", lambda: len(job.working()) == 8 and max(job.starts()))
    ranks = job.ranks(last)
    assert set(ranks) == job.working() and set(ranks).isdisjoint((first, second, third))
    assert sum(old == new for old, new in zip(job.first, ranks, strict=True)) == 6
    assert site.run("pgrep", "-cfx", "/bin/bash ./task.sh") == "8\n"
    job.finish()
    assert site.job(job.id).restarts == 0


def test_with_no_daemon_a_node_that_is_set_down_is_swapped_all_the_same(small_site, release):
    lab = small_site
    job = StandbyJob(lab, *["--no-kill"] * (release == "24.11"), nodes=4, standby=2)
    wait("the daemon's record", lambda: "origin=" in lab.job(job.id).comment)
    lab.lab.service("daemon", "kill")
    lab.admin("update", f"NodeName={job.first[1]}", "State=DOWN", "Reason=a drill")
    second = job.ranks("0.1")
    assert second == swapped(job.first, {job.first[1]: job.standbys[0]})
    lab.lab.fail(job.first[2])
    wait("the report", lambda: lab.reported(job.first[2]))
    lab.cron().check_returncode()
    assert job.ranks("0.2") == swapped(second, {job.first[2]: job.standbys[1]})
    job.finish()


def test_a_killed_supervisor_takes_its_step_along(small_site):
    lab = small_site
    lab.configure("recovery: {fault_grace: 4}")
    job = StandbyJob(lab, nodes=4, script=f"{SCRIPT[:-1]} &\necho $! >pid; wait; echo done\n")

    def signal_supervisor(name):
        lab.run("kill", f"-{name}", lab.process_id(job.first[0], lab.run("cat", "pid")))

    signal_supervisor("STOP")
    lab.lab.fail(job.first[1])
    wait("the step's end", lambda: not job.working())
    signal_supervisor("KILL")  # in a swap. The script exits with 0, and must not be believed
    assert job.first[1] not in job.ranks("1.0")
    signal_supervisor("KILL")
    lab.wait_state(job.id, "COMPLETED")
    assert (job.working(), lab.job(job.id).restarts) == (set(), 0)


def test_an_allocation_is_swapped_too(small_site, release):
    lab = small_site
    install_task(lab)
    start = "nvl-salloc -N2 --nvl-standby=1 nvl-srun ./task.sh >salloc.out 2>&1; echo $? >status"
    lab.run("sh", "-c", f"({start}) </dev/null >/dev/null 2>&1 &")
    starts = lambda: [x.split()[:3] for x in lab.read("/home/researcher/starts-1").splitlines()]  # noqa: E731
    wait("its tasks", lambda: len(starts()) == 2)
    first, _, standby = sorted(lab.job("1").nodes)
    lab.lab.fail(first)
    wait("the swap", lambda: ["0.1", "0", standby] in starts())
    wait("its close", lambda: f"left={first}" in lab.job("1").comment)
    assert (first in lab.job("1").nodes) == (release == "24.11")
    lab.run("touch", "finish-1")
    assert wait("its end", lambda: lab.read("/home/researcher/status")) == "0\n"
