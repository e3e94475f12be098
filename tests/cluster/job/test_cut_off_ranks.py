"""No cut lets the tasks of a job with standbys work beside those that have replaced them."""

import time

import pytest

from harness.cluster import wait
from harness.ticks import TICKING, Ticks

SILENCE = 8  # seconds
SWAPPED, REQUEUED = 1, 10  # the numbers of those runs
SCRIPT = TICKING.replace("srun", "nvl-srun").replace(
    "${SLURM_RESTART_COUNT:-0}", f"$(({REQUEUED} * SLURM_RESTART_COUNT + SLURM_NVL_ATTEMPT))"
)


@pytest.fixture
def lab(small_site):
    small_site.configure(f"recovery: {{silence: {SILENCE}}}")
    small_site.wait_for_roll_call()
    return small_site


def nodes_of(ticks, run):
    def all_three():
        nodes = sorted({tick.node for tick in ticks.read() if tick.run == run})
        return nodes if len(nodes) == 3 else None

    return wait(f"every rank of run {run}", all_three, limit=90)


def start(lab, *options, script=SCRIPT):
    job = lab.submit("-N3", "--nvl-standby=1", *options, script=script, using="nvl-sbatch")
    wait("the daemon's record", lambda: "origin=" in lab.job(job).comment)
    ticks = Ticks(lab, job)
    return ticks, nodes_of(ticks, 0)


def assert_one_run_at_a_time(lab, ticks, returning):
    ticks.wait_until(time.time() + 2)
    lab.lab.reconnect(returning)
    ticks.wait_until(time.time() + 6)  # by when its watcher has settled what it had stopped
    assert not ticks.overlap()


@pytest.mark.parametrize(
    "how", ["cut-in", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("cut", "cut-out"))]
)
@pytest.mark.both_releases
def test_a_rank_that_was_cut_off_and_replaced_does_not_work_on_its_return(lab, release, how):
    ticks, (_, victim, _) = start(lab)
    lab.lab.fail(victim, how)
    assert victim not in nodes_of(ticks, REQUEUED if release == "24.11" else SWAPPED)
    assert_one_run_at_a_time(lab, ticks, victim)
    wait("its return to service", lambda: not lab.drained(), limit=30)


@pytest.mark.parametrize("release", ["26.05"])  # where such a node is swapped
def test_nor_does_a_script_that_had_moved_there(lab):
    # It works by itself too, as a launcher's first rank may, and leaves that to an orphan.
    work = TICKING.partition("srun ")[2].strip()
    script = TICKING.replace("srun ", f"({work} &)\nsrun ")
    ticks, (first, victim, _) = start(lab, "--nvl-standby=2", script=script)
    lab.lab.fail(first)
    assert nodes_of(ticks, 1)[0] == victim
    lab.lab.fail(victim, "cut")
    assert victim not in nodes_of(ticks, 2)
    assert_one_run_at_a_time(lab, ticks, victim)
    assert lab.run("squeue", "-hO", "RestartCnt").split() == ["0"]


@pytest.mark.parametrize("how", ["cut", pytest.param("cut-controller", marks=pytest.mark.thorough)])
def test_a_fault_beside_a_rank_that_is_cut_off_means_a_requeue(lab, how):
    ticks, (_, cut_off, victim) = start(lab)
    lab.lab.fail(cut_off, how)
    lab.lab.fail(victim)
    assert {cut_off, victim}.isdisjoint(nodes_of(ticks, REQUEUED))
    assert_one_run_at_a_time(lab, ticks, cut_off)


def test_a_job_that_cannot_be_requeued_is_swapped_once_that_rank_is_back(lab):
    lab.configure("recovery: {silence: 250}")
    lab.wait_for_roll_call()
    ticks, (_, cut_off, victim) = start(lab, "--no-requeue")
    lab.lab.fail(cut_off, "cut")
    lab.lab.fail(victim)
    until = time.time() + 12  # an srun that waits for a silent node is given 6 s
    wait("the cut to have lasted", lambda: time.time() > until)
    assert {tick.run for tick in ticks.read()} == {0}
    lab.lab.reconnect(cut_off)
    assert cut_off in nodes_of(ticks, SWAPPED)
    assert_one_run_at_a_time(lab, ticks, cut_off)


@pytest.mark.parametrize("how", ["cut", pytest.param("cut-controller", marks=pytest.mark.thorough)])
@pytest.mark.both_releases
def test_a_rank_that_slurm_has_given_up_on_is_replaced_only_once_it_has_stopped(lab, release, how):
    ticks, (_, victim, _) = start(lab)
    lab.lab.fail(victim, how)
    lab.admin("update", f"NodeName={victim}", "State=DOWN", "Reason=a drill")
    assert victim not in nodes_of(ticks, REQUEUED if release == "24.11" else SWAPPED)
    assert_one_run_at_a_time(lab, ticks, victim)
