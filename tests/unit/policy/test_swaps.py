"""Swaps on the cluster in memory, with a stand-in for the supervisor."""

import contextlib
import random

import pytest

from harness.memory import Killed, Site
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.racks import numbered_racks
from slurm_nvl.model.reports import with_report
from slurm_nvl.model.rules import RETIRING, SUSPECT
from slurm_nvl.model.settings import Config, GuardrailSettings
from slurm_nvl.model.swaps import Swaps
from slurm_nvl.simulator.faults import Outage
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import ALL_POLICIES
from slurm_nvl.simulator.replay import Replay, Scenario
from stories import Supervised

GENEROUS = Config(guardrails=GuardrailSettings(drains_per_rack=6, percent_drained=100))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, GENEROUS)


def crash(site, node):
    site.cluster.change_node(node, add={"down", "not_responding"}, reason="Not responding")


def fall_silent(site, node):
    """To the roll call, and long before Slurm notices."""
    site.silent[node] = (site.time(), True)


def doubt(site, node, kind):
    site.slurm.set_node_comment(node, with_report("", "Xid 94", kind))


def kinds(site):
    return [step.kind for step in site.steps()]


def test_the_record_survives_in_the_marks_beside_a_sites_json():
    origin, kept = frozenset({"a1", "a2", "b-c"}), (("b-c", 6),)
    swaps = Swaps(5, origin, ("b-c", "a1"), ("a2",), ("a1",), 6, 7, kept, ("a2",))
    marks = Marks(5, standby=1, tasks=4, swaps=swaps, site_text='{"a": 1}')
    assert Marks.parse(str(marks)) == marks
    assert Marks.parse("nvl:standby=1,began=5,origin=a[").swaps == Swaps()


@pytest.mark.parametrize("fail", [Site.report, crash])
def test_a_standby_takes_the_rank_and_the_node_is_drained_and_given_back(site, fail):
    run = Supervised(site)
    assert run.first == [f"r0{rack}n0{n}" for rack in (1, 2) for n in (1, 2, 3, 4)]
    assert not site.slurm.reservations().spare_nodes  # it has brought its own
    fail(site, "r02n02")
    job = run.after()
    assert run.steps[1:] == [[*run.first[:5], "r02n05", *run.first[6:]]]
    assert (len(job.nodes), job.swaps.left, job.swaps.leaving) == (9, ("r02n02",), ())
    assert site.slurm.node("r02n02").drained_by_us and "Requeue" not in kinds(site)
    about = {step.incident for step in site.steps() if step.kind in ("Drain", "EndSteps")}
    assert len(about) == 1 and about != {""}


@pytest.mark.parametrize("fail", [Site.report, crash, lambda site, n: doubt(site, n, RETIRING)])
def test_a_standby_that_fails_is_dropped_with_no_restart(site, fail):
    run = Supervised(site)
    fail(site, "r01n05")
    assert (run.after().swaps.left, len(run.job.nodes), len(run.steps)) == (("r01n05",), 9, 1)


def test_with_no_standby_left_the_short_racks_segment_moves_and_the_other_stays(site):
    run = Supervised(site)
    for node in ("r02n02", "r02n03"):
        site.report(node)
        job = run.after(30)
    assert (job.marks.restarts, len(job.nodes)) == (1, 10)
    assert (run.steps[-1][:4], {node[:3] for node in run.steps[-1][4:]}) == (run.first[:4], {"r03"})


def test_a_node_that_was_given_back_is_not_taken_from_its_next_job(site):
    run = Supervised(site)
    site.report("r02n02")
    run.after()
    site.slurm.resume_node("r02n02", "")
    other = site.cluster.submit(1)
    site.cluster.change_job(other, state="RUNNING", nodes=frozenset({"r02n02"}))
    site.report("r02n03")
    assert run.after(30).nodes.isdisjoint({"r02n02", "r02n03", "r02n01"})
    assert (run.job.state, site.job(other).state) == ("RUNNING", "RUNNING")


def test_the_scripts_node_is_swapped_and_kept_until_it_dies(site):
    run = Supervised(site)
    site.report("r01n01")
    job = run.after(60)
    assert (run.steps[-1][0], "r01n01" in job.nodes, job.marks.restarts) == ("r01n05", True, 0)
    crash(site, "r01n01")
    assert (run.after().marks.restarts, run.steps[-1][0]) == (1, "r01n02")


def test_a_job_that_has_lost_its_script_and_cannot_be_requeued_is_ended(site):
    run = Supervised(site, requeue=False)
    crash(site, "r01n01")
    assert run.after().state == "CANCELLED"


@pytest.mark.parametrize(("requeue", "step"), [(True, "Requeue"), (False, "Cancel")])
def test_in_a_pause_a_job_that_has_lost_its_script_fares_as_on_stock_slurm(site, requeue, step):
    run = Supervised(site, requeue=requeue)
    site.slurm.pause("a drill")
    before = len(kinds(site))
    crash(site, "r01n01")
    assert (run.after().on_nodes, kinds(site)[before:]) == (False, [step])


def test_a_step_that_no_one_supervises_means_a_requeue(site):
    run = Supervised(site, name="train")
    site.report("r01n02")
    assert (run.after().marks.restarts, "EndSteps" in kinds(site)) == (1, False)


def test_the_runner_is_left_to_end_plain_steps_and_its_rerun_is_counted(site):
    run = Supervised(site, name="train", runner=True)
    site.report("r01n02")
    job = run.after(5)
    assert (job.swaps.leaving, len(site.cluster.steps[run.id])) == (("r01n02",), 1)
    site.cluster.steps[run.id] = []  # as the runner does
    job = run.after()
    assert (job.swaps.left, job.marks.restarts, job.marks.reruns) == (("r01n02",), 0, 1)


def test_a_runner_that_does_nothing_costs_a_requeue(site):
    run = Supervised(site, name="train", runner=True)
    site.report("r01n02")
    assert (run.after(45).marks.restarts, run.job.marks.reruns) == (1, 0)


@pytest.mark.parametrize(
    ("node", "requeued"), [("r01n02", False), ("r01n05", False), ("r02n02", True)]
)
def test_with_no_runner_only_a_step_beside_nvl_sruns_is_expendable(site, node, requeued):
    run = Supervised(site)
    site.cluster.steps[run.id] = []
    site.cluster.start_step(run.id, "worker@nvl", run.first[:4])
    site.cluster.start_step(run.id, "bash", [node])
    site.report(node)
    assert (run.after().marks.restarts, run.job.marks.reruns) == (requeued, 0)


def test_a_swap_stays_open_until_the_step_that_it_hit_is_back_whatever_others_do(site):
    run = Supervised(site, runner=True)
    site.cluster.steps[run.id] = []
    for nodes in (run.first[:4], run.first[4:]):
        site.cluster.start_step(run.id, "worker@nvl", nodes)
    site.report("r01n02")
    assert run.after(3).swaps.leaving == ("r01n02",)
    assert [step.nodes for step in site.cluster.steps[run.id]] == [set(run.first[4:])]
    site.cluster.start_step(run.id, "worker@nvl", ["r01n01", "r01n05", "r01n03", "r01n04"])
    assert (run.after(3).swaps.left, run.job.marks.reruns) == (("r01n02",), 0)


def test_a_script_that_fails_during_a_swap_is_requeued(site):
    run = Supervised(site)
    run.is_alive = False
    site.report("r01n02")
    assert run.after(5).swaps.leaving == ("r01n02",)
    site.cluster.change_job(run.id, died=Died.SCRIPT)
    assert run.after().marks.restarts == 1


def test_a_fault_that_a_guardrail_holds_back_swaps_nothing(tmp_path):
    site = Site(tmp_path, Config(guardrails=GuardrailSettings(drains_per_rack=1)))
    run = Supervised(site, standby=2)
    site.report("r01n02")
    site.report("r01n03")
    assert (run.after().swaps.left, len(run.steps)) == ((), 1)


def test_where_jobs_may_not_shrink_the_swap_still_closes(site):
    run = Supervised(site)
    site.refusing.add("shrink")
    site.report("r01n02")
    job = run.after(90)
    assert (job.swaps.left, len(job.nodes), job.marks.restarts) == (("r01n02",), 10, 0)


def test_a_job_that_may_not_be_resized_keeps_its_failed_node_until_a_requeue(site):
    run = Supervised(site, may_resize=False)
    site.report("r01n02")
    job = run.after(400)
    assert (run.steps[-1][1], len(run.steps), len(job.nodes)) == ("r01n05", 2, 10)
    assert (job.swaps.left, list(dict(job.swaps.kept))) == (("r01n02",), ["r01n02"])
    assert site.slurm.node("r01n02").drained_by_us
    site.report("r01n03")
    job = run.after(30)
    assert (job.marks.restarts, len(job.nodes), job.swaps.left) == (1, 10, ())
    assert job.nodes.isdisjoint({"r01n02", "r01n03"}) and "GiveBack" not in kinds(site)


@pytest.mark.parametrize(
    ("node", "may_resize", "was_left", "requeued"),
    [
        *[(node, False, left, True) for node in ("r01n02", "r01n05") for left in (False, True)],
        *[("r01n01", True, left, True) for left in (False, True)],  # which runs the script
        *[(node, True, False, False) for node in ("r01n02", "r01n05")],
    ],
)
def test_a_dead_node_that_the_job_cannot_lose_means_a_requeue_at_once(
    site, node, may_resize, was_left, requeued
):
    run = Supervised(site, may_resize=may_resize)
    if was_left:
        site.report(node)
        assert run.after(30).swaps.left == (node,)
    fall_silent(site, node)
    job = run.after(site.config.recovery.silence + 10)
    assert (job.state, job.marks.restarts, node in job.nodes) == ("RUNNING", requeued, False)
    assert len(job.nodes) == 9 + requeued


def test_a_dead_scripts_node_that_is_a_standby_means_a_requeue_too(site):
    run = Supervised(site)
    site.cluster.change_job(run.id, batch_host="r01n05")
    fall_silent(site, "r01n05")
    assert run.after(site.config.recovery.silence + 10).marks.restarts == 1


def test_a_node_that_was_swapped_out_may_be_away_for_a_while(site):
    run = Supervised(site, may_resize=False)
    site.report("r01n02")
    run.after(30)
    fall_silent(site, "r01n02")
    run.after(site.config.recovery.silence - 5)
    site.silent.clear()
    assert (run.after(60).marks.restarts, len(run.steps)) == (0, 2)


def test_a_job_that_can_be_neither_resized_nor_requeued_leaves_a_silent_node_to_slurm(site):
    run = Supervised(site, may_resize=False, requeue=False)
    fall_silent(site, "r01n02")
    assert (run.after(60).state, len(run.steps)) == ("RUNNING", 1)


def test_a_node_that_slurm_takes_under_an_earlier_no_kill_is_swapped_and_not_requeued(site):
    run = Supervised(site, may_resize=False)
    site.cluster.take_out(run.job, {"r01n02"})
    crash(site, "r01n02")
    assert (run.after().marks.restarts, run.steps[-1][1]) == (0, "r01n05")


@pytest.mark.parametrize("unheard_by", ["the roll call", "the roll call, with no proof", "Slurm"])
@pytest.mark.parametrize("cut_off", ["r02n02", "r01n02"])
def test_a_rank_that_may_be_cut_off_turns_a_swap_into_a_requeue(site, unheard_by, cut_off):
    run = Supervised(site)
    if unheard_by == "Slurm":
        site.cluster.change_node(cut_off, add={"not_responding"})
    else:
        site.silent[cut_off] = (site.time() - 1, unheard_by == "the roll call")
    site.report("r01n02")
    run.after(2)
    assert len(run.steps) == 1 or "Requeue" in kinds(site)
    run.after(5)
    is_proven_dead = (unheard_by, cut_off) == ("the roll call", "r01n02")
    assert ("Requeue" in kinds(site), "EndSteps" in kinds(site)) == (
        not is_proven_dead,
        is_proven_dead,
    )


def test_a_standby_is_dropped_beside_a_silent_rank(site):
    run = Supervised(site)
    site.cluster.change_node("r02n02", add={"not_responding"})
    site.report("r01n05")
    assert (run.after().swaps.left, len(run.steps)) == (("r01n05",), 1)


@pytest.mark.parametrize(("requeue", "away_for"), [(True, 2), (False, 100)])
def test_a_swap_waits_for_a_silent_rank_and_is_made_at_its_return(site, requeue, away_for):
    run = Supervised(site, requeue=requeue)
    site.silent["r02n02"] = (site.time() - 1, requeue)
    site.report("r01n02")
    assert (run.after(away_for).marks.restarts, len(run.steps)) == (0, 1)
    site.silent.clear()
    job = run.after()
    assert (job.marks.restarts, job.swaps.left, run.steps[-1][1]) == (0, ("r01n02",), "r01n05")
    assert len({step.incident for step in site.steps() if step.kind in ("Drain", "EndSteps")}) == 1
    assert "standby-lost" not in {step.code for step in site.steps()}


def test_a_node_that_slurm_has_taken_is_replaced_only_once_it_has_stopped(site):
    run = Supervised(site)
    fall_silent(site, "r01n02")
    crash(site, "r01n02")
    assert (run.after(2).marks.restarts, len(run.steps)) == (0, 1)
    assert (run.after().marks.restarts, run.steps[-1][1]) == (0, "r01n05")


def test_a_node_that_is_in_service_is_not_given_back(site):
    run = Supervised(site)
    site.ask(run.job, Cause.OWNER, "r01n02")
    job = run.after(60)
    assert (run.steps[-1][1], job.swaps.left, len(job.nodes)) == ("r01n05", ("r01n02",), 10)


def test_a_daemon_that_was_away_in_a_swap_still_gives_the_node_back(site):
    run = Supervised(site)
    site.report("r01n02")
    site.daemon().one_pass()
    run.supervise()
    site.cluster.sleep(40)
    job = run.after()
    assert (job.swaps.left, len(job.nodes), len(run.steps)) == (("r01n02",), 9, 2)


@pytest.mark.parametrize("kind", [SUSPECT, RETIRING])
def test_a_doubtful_node_is_left_after_one_signal_and_its_time_to_save(site, kind):
    run = Supervised(site, signal=12)
    doubt(site, "r01n02", kind)
    assert (run.after(15).swaps.told, len(run.steps)) == (("r01n02",), 1)
    assert (run.after(30).swaps.left, run.steps[-1][1]) == (("r01n02",), "r01n05")
    assert site.cluster.output[run.id] == ["SIG12"]
    assert site.slurm.node("r01n02").in_service == (kind == SUSPECT)


@pytest.mark.parametrize(
    ("signal", "doubtful"), [(0, ["r01n02"]), (12, ["r01n02", "r01n05"]), (12, ["r01n05"])]
)
def test_a_suspect_is_kept_without_a_signal_or_a_better_standby(site, signal, doubtful):
    run = Supervised(site, signal=signal)
    for node in doubtful:
        doubt(site, node, SUSPECT)
    assert (run.after(60).swaps.left, len(run.steps), site.cluster.output) == ((), 1, {})


@pytest.mark.parametrize("seed", range(25))
def test_faults_at_any_moment_and_kills_at_any_step_leave_the_job_working_once(site, seed):
    chance = random.Random(seed)
    run = Supervised(site, standby=1 + seed % 2, signal=seed % 3 * 6, may_resize=seed % 5 < 3)
    # Rack 3 stays whole, so one segment can always move.
    victims = chance.sample([f"r01n0{n}" for n in range(1, 6)], 3)

    def maybe_kill():
        if chance.random() < 0.15:
            raise Killed

    site.at_each_write = maybe_kill
    for victim in victims:
        chance.choice([Site.report, crash, lambda s, n: doubt(s, n, RETIRING)])(site, victim)
        until = site.time() + chance.choice([0, 0.1, 0.5, 2, 20])
        while (left := until - site.time()) > 0:
            with contextlib.suppress(Killed):
                site.run_for(left)
            site.cluster.sleep(0.1)
    site.at_each_write = lambda: None
    job = run.after(120)
    (step,) = site.cluster.steps[run.id]
    assert (job.state, len(step.nodes), job.swaps.leaving) == ("RUNNING", 8, ())
    assert not any(site.slurm.node(name).failed for name in step.nodes)
    assert site.slurm.reservations().fences == {}
    assert set(run.first[4:]) < step.nodes
    assert job.may_resize or "GiveBack" not in kinds(site)


def test_the_simulator_swaps_while_a_rack_has_standbys_and_then_moves_the_segment():
    racks, work = numbered_racks(2, 18), Work(0, 16, 30_000, 90_000)
    outages = [Outage(node=f"r02n0{n + 1}", start=5000 * n, end=90_000) for n in (1, 2)]
    found = {}
    for name in ("recovery", "standby-1", "standby-2"):
        figures = Replay(Scenario(racks, [work], outages, 50_000), ALL_POLICIES[name]).run()
        found[name] = [figures[key] for key in ("swaps", "recovered_in_place", "jobs_finished")]
        assert figures["goodput_node_hours"] == pytest.approx(16 * 30_000 / 3600)
    assert found == {"recovery": [0, 1, 1], "standby-1": [1, 0.5, 1], "standby-2": [2, 1, 1]}


def test_several_small_segments_in_a_rack_get_their_standbys_from_its_spares(site):
    job = site.cluster.submit(18, marks=Marks(3, standby=1))
    site.run_for(30)
    assert len(site.job(job).nodes) == 18
