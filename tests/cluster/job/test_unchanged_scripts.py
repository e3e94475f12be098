"""A script that knows nothing of standbys sees only its working nodes, and survives a swap."""

import re

import pytest

from harness.cluster import wait
from harness.standby import TASKS, UNCHANGED, StandbyJob, install_task
from slurm_nvl.lab.layout import USER_HOME
from slurm_nvl.lab.production import SITE_LOG

GENEROUS = "guardrails: {drains_per_rack: 9, percent_drained: 100}"
# Those that differ between any two jobs or steps.
OF_THE_JOB = re.compile(
    r"SLURM_(JOB_?ID|JOB_(START|END)_TIME|JOB_SLUID|TASK_PID|STEP_?ID|.*PORTS?|NVL_.*|EXTRA)|"
    r"NVL_STANDBY|SHLVL|_|PMIX?_.*"
)
SHOWS_VARIABLES = """#!/bin/bash
greet() { echo hello; }; export -f greet
env -0 >$1.script
$2 --chdir=$PWD bash -c 'greet >$0.greeting; env -0 >$0.$SLURM_PROCID' $1
$2 -J other -N2 -n2 bash -c 'env -0 >$0.part$SLURM_PROCID' $1
"""


def variables(lab, name):
    entries = filter(None, lab.read(f"{USER_HOME}/{name}").split("\0"))
    found = dict(entry.split("=", 1) for entry in entries)
    return {name: text for name, text in found.items() if not OF_THE_JOB.fullmatch(name)}


def ends(lab, job):
    wait(f"the end of job {job}", lambda: lab.job(job).state not in ("RUNNING", "COMPLETING"))
    return lab.job(job).state, lab.field(job, "exit_code")


@pytest.mark.both_releases
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param("--ntasks-per-node=2 --gpus-per-node=4", marks=pytest.mark.thorough),
        "-n8 --gpus-per-task=2 -c2",
    ],
)
def test_the_script_and_its_tasks_have_the_variables_of_a_job_with_no_standbys(small_site, sizes):
    lab = small_site
    lab.write("/tmp/show.sh", SHOWS_VARIABLES, "755")
    for name, standby, srun in (("none", 0, "srun"), ("plain", 1, "srun"), ("own", 1, "nvl-srun")):
        words = ["sbatch", "-W", "-N4", "--exclusive", "-J", "my exp", *sizes.split()]
        lab.run("env", f"NVL_STANDBY={standby}", *words, "/tmp/show.sh", name, srun)
        assert lab.read(f"{USER_HOME}/{name}.greeting") == "hello\n"
    for part in ("script", "0", "7", "part1"):
        wanted = variables(lab, f"none.{part}")
        assert wanted["SLURM_JOB_NODELIST"] == "r01n[01-04]"
        assert variables(lab, f"plain.{part}") == wanted, part
        assert variables(lab, f"own.{part}") == wanted, part


def test_the_script_runs_again_where_rank_0_is_with_no_prolog_and_then_is_requeued(small_site):
    lab = small_site
    lab.configure(GENEROUS)
    script = """#!/bin/bash
trap 'echo cleaned >>log; exit 1' TERM
first=$(scontrol show hostnames | head -1)
echo ${SLURM_RESTART_COUNT:-0} $(hostname) $SLURMD_NODENAME $first $SLURM_NNODES >>log
srun ./task.sh & wait
echo went on >>log
"""
    job = StandbyJob(lab, "--segment=3", nodes=3, standby=2, script=script)
    (a, b, c), (d, e) = job.first, job.standbys
    wait("the Prologs", lambda: len(lab.read(f"{SITE_LOG}/Prolog-researcher").splitlines()) == 5)
    lab.lab.fail(b)
    assert job.ranks("1.0") == [a, c, d]
    job.wait_until_without(b)
    lab.lab.fail(a)
    assert job.ranks("2.0") == [c, d, e]
    job.wait_until_without(a)
    assert (job.working(), lab.job(job.id).restarts) == ({c, d, e}, 0)
    assert len(lab.read(f"{SITE_LOG}/Prolog-researcher").splitlines()) == 5
    assert f"leaves {a}, {e} takes its place, and the script runs again" in lab.output(job.id)
    log = lambda: lab.read(f"{USER_HOME}/log").splitlines()  # noqa: E731
    assert log() == [
        f"0 {a} {a} {a} 3",
        "cleaned",
        f"1 {a} {a} {a} 3",
        "cleaned",
        f"2 {c} {c} {c} 3",
    ]

    lab.lab.fail(d)  # no standby is left, and the count does not go back
    assert d not in job.ranks("3.0")
    assert lab.job(job.id).restarts == 1
    job.finish()
    assert lab.run("sh", "-c", "ls /tmp | grep -c slurm-nvl-; true") == "0\n"


LISTENS = """#!/usr/bin/python3 -u
import os, signal, subprocess, sys
print("run", os.environ.get("SLURM_RESTART_COUNT", 0), sys.argv[1:], sys.stdin.read(), flush=True)
assert open(sys.argv[0]).readline() == "#!/usr/bin/python3 -u\\n"
assert os.environ["SLURM_TASK_PID"] == str(os.getpid())
signal.signal(signal.SIGUSR1, lambda *_: print("USR1"))
signal.signal(signal.SIGHUP, lambda *_: sys.exit(7))
subprocess.run(["srun", "-i", "none", "bash", "-c", "trap '' USR1 HUP QUIT; exec ./task.sh"])
"""


@pytest.mark.parametrize("moved", [False, True])
def test_signals_arguments_input_and_status_are_as_without_standbys(small_site, moved):
    lab = small_site
    lab.configure("recovery: {fault_grace: 2}")
    install_task(lab)
    lab.write("/tmp/listens.py", LISTENS, "755")
    lab.write("/tmp/input", "words")
    words = ("-N2", "--nvl-standby=1", "--input=/tmp/input", "/tmp/listens.py", "a b", "$c")
    job = lab.submit(*words, using="nvl-sbatch")
    tasks = lambda: lab.tasks(TASKS)  # noqa: E731
    first, second = sorted(wait("its tasks", lambda: len(tasks()) == 2 and tasks()))
    lab.lab.fail(victim := first if moved else second)
    wait("its new tasks", lambda: len(tasks() - {victim}) == 2)
    assert "run 1 ['a b', '$c'] words" in lab.output(job)
    lab.run("scancel", "--signal=QUIT", job)  # which is for its steps alone
    lab.run("scancel", "--batch", "--signal=USR1", job)
    wait("the signal", lambda: "USR1\n" in lab.output(job))
    lab.run("scancel", "--batch", "--signal=HUP", job)
    assert ends(lab, job) == ("FAILED", "7:0")
    assert (lab.output(job).count("USR1\n"), lab.job(job).restarts) == (1, 0)
    assert not tasks()


def test_a_moved_script_gets_its_sigterm_once_and_leaves_nothing_when_it_is_cancelled(small_site):
    lab = small_site
    script = "#!/bin/bash\ntrap 'echo $SLURM_RESTART_COUNT >>terminated; exit' TERM\n"
    job = StandbyJob(
        lab, nodes=2, script=f"{script}setsid sleep infinity &\nsrun ./task.sh & wait\n"
    )
    lab.lab.fail(job.first[0])
    job.ranks("1.0")
    assert lab.tasks() == {job.first[1]}
    lab.run("scancel", job.id)
    assert ends(lab, job.id)[0] == "CANCELLED"
    assert (lab.run("cat", "terminated"), lab.tasks()) == ("\n1\n", set())


def test_a_signal_to_all_of_a_job_comes_once_and_a_deadly_one_shows(small_site):
    lab = small_site
    lab.configure("recovery: {fault_grace: 2}")
    script = "#!/bin/bash\ntrap 'echo got' USR1\ntrap 'echo last' USR2\necho ready\n"
    script += "mkfifo quiet; exec 3<>quiet; while :; do read -t 0.02 -u 3; done\n"
    job = lab.submit("-N2", "--nvl-standby=1", script=script, using="nvl-sbatch")
    wait("its handlers", lambda: "ready" in lab.output(job))
    lab.run("scancel", "--full", "--signal=USR1", job)
    lab.run("scancel", "--batch", "--signal=USR2", job)
    wait("both", lambda: "last" in lab.output(job))
    lab.run("scancel", "--batch", "--signal=ALRM", job)
    assert (ends(lab, job), lab.output(job).count("got")) == (("FAILED", "0:14"), 1)


def test_plain_steps_share_out_the_working_nodes_and_keep_off_the_others(small_site):
    lab = small_site
    install_task(lab)
    script = """#!/bin/bash
if [ ! "$SLURM_RESTART_COUNT" ]; then exec srun ./task.sh; fi
meet() { srun -N2 sh -c 'hostname >>met; until [ $(wc -l <met) = 4 ]; do sleep 0.1; done'; }
meet & meet & wait
last=$(scontrol show hostnames | tail -1)
srun -N1 -w $last hostname >named
srun -N3 -x $last hostname >rest
srun -N1 hostname : -N1 hostname >parts
srun -N5 true; srun -r1 -N1 true
nvl-srun --nvl-off hostname >all
"""
    job = StandbyJob(lab, nodes=4, standby=2, script=script)
    lab.lab.fail(job.first[1])
    lab.wait_state(job.id, "COMPLETED")
    working = [job.first[0], *job.first[2:], job.standbys[0]]
    said = lambda name: sorted(lab.read(f"{USER_HOME}/{name}").split())  # noqa: E731
    assert (said("met"), said("named"), said("rest")) == (working, working[3:], working[:3])
    assert len(set(said("parts")) & set(working)) == 2, lab.output(job.id)
    assert said("all") == [*working, job.standbys[1]]
    assert "the job has 4 beside" in lab.output(job.id) and "--nodelist" in lab.output(job.id)


@pytest.mark.parametrize("last_line", [pytest.param("", marks=pytest.mark.thorough), "echo done"])
def test_a_script_whose_tasks_die_before_the_fault_is_found_runs_again(small_site, last_line):
    lab = small_site
    job = StandbyJob(lab, nodes=2, script=f"{UNCHANGED}{last_line}\n")
    lab.lab.fail(job.first[1], "gpu")
    lab.crash_application(job.id)
    assert job.ranks("1.0") == [job.first[0], *job.standbys]
    job.finish()
    assert lab.job(job.id).restarts == 0


def test_a_script_saves_at_its_signal_before_a_swap_and_one_that_resubmits_ends(small_site):
    lab = small_site
    lab.configure("{recovery: {checkpoint_wait: 600}, " + GENEROUS + "}")
    saves = StandbyJob(lab, "--nvl-signal=USR2", nodes=2, script=UNCHANGED)
    chain = "#!/bin/bash\ntrap 'sbatch --hold $0 >heir; exit' USR1\nsrun ./task.sh & wait\n"
    chained = StandbyJob(lab, "--signal=B:USR1", nodes=2, script=chain)
    for job in (saves, chained):
        lab.run("slurm-nvl", "restart", job.id, "--without", job.first[1])
    assert saves.ranks("1.0") == [saves.first[0], *saves.standbys]
    assert lab.run("cat", f"saved-{saves.id}") == "saved\n" * 2
    ends(lab, chained.id)
    heir = lab.run("cat", "heir").split()[-1]
    assert list(chained.starts()) == ["0.0"]
    assert lab.run("scontrol", "write", "batch_script", heir, "-") == chain


def test_a_script_that_must_not_be_requeued_is_not_run_again(small_site):
    lab = small_site
    job = StandbyJob(lab, "--no-requeue", nodes=2, script=UNCHANGED)
    lab.lab.fail(job.first[1])
    wait("the drain", lab.drained)
    lab.wait_for_a_pass()
    assert (job.working(), list(job.starts())) == (set(job.first), ["0.0"])
    assert "only nvl-srun can use its standbys" in lab.output(job.id)
    job.finish()


@pytest.mark.both_releases
def test_a_crash_is_a_swap_where_slurm_can_lose_the_node(small_site, release):
    lab = small_site
    lab.configure("{recovery: {silence: 8}, " + GENEROUS + "}")
    job = StandbyJob(lab, "--gpus-per-node=4", nodes=6, script=UNCHANGED)
    lab.wait_for_roll_call()
    lab.lab.fail(job.first[3], "crash")
    assert job.first[3] not in job.ranks("1.0", limit=30)
    wait("the node to go", lambda: job.first[3] not in lab.job(job.id).nodes)
    assert (lab.job(job.id).restarts, len(job.working())) == (release == "24.11", 6)


def test_steps_are_seen_under_a_step_manager(small_site):
    lab = small_site
    lab.add_to_slurm_conf("SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain")
    plain, own = StandbyJob(lab, nodes=2, script=UNCHANGED), StandbyJob(lab, nodes=2)
    for job, run in ((plain, "1.0"), (own, "0.1")):
        lab.lab.fail(job.first[1])
        assert job.ranks(run, limit=10) == [job.first[0], *job.standbys]
        job.wait_until_without(job.first[1])
        job.finish()
        assert lab.job(job.id).restarts == 0
