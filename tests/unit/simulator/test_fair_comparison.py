"""The simulator's mishaps, its stock Slurm at its best, and how it chooses seeds and spares."""

import random
from dataclasses import replace

import pytest

from slurm_nvl.model.racks import numbered_racks
from slurm_nvl.model.spans import DAY, HOUR
from slurm_nvl.simulator import choices
from slurm_nvl.simulator.faults import Outage
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import ALL_POLICIES, Assumptions, Mishaps
from slurm_nvl.simulator.replay import Replay, Scenario
from slurm_nvl.simulator.study import Study

RACKS, JOB = numbered_racks(2, 18), Work(0, 16, 10.5 * HOUR, group=16)


def replay(policy, jobs, outages=(), racks=RACKS, release="24.11", **mishaps):
    assumed = Assumptions(release=release, mishaps=Mishaps(**mishaps))
    scenario = Scenario(racks, jobs, outages, DAY, assumed=assumed)
    played = Replay(scenario, ALL_POLICIES[policy])
    played.world.starts = []
    return played.run(), played.world


@pytest.mark.parametrize(
    ("job", "outages", "mishaps", "ours", "stock"),
    [
        (JOB, [], {"prolog_and_epilog": 60}, 60, 60),
        (replace(JOB, fails=True), [], {}, 1800 + 10, 1800),
        (replace(JOB, hangs_at=0.5), [], {}, 900 + 720 + 300, 900 + 1800 + 300),
        (JOB, [Outage("r02n01", HOUR, DAY)], {"crash_share": 0.5}, 15 + 300, 150 + 300),
    ],
)
def test_what_each_mishap_costs_us_and_stock_slurm(job, outages, mishaps, ours, stock):
    for policy, seconds in (("recovery", ours), ("stock-segments", stock)):
        figures, _ = replay(policy, [job], outages, **mishaps)
        assert figures["redone_nodes"] * DAY / 16 == pytest.approx(seconds), policy
        assert figures["jobs_finished"] == 1


@pytest.mark.parametrize(("release", "delay", "first"), [("24.11", 147, 2), ("26.05", 0, 1)])
def test_stock_with_segments_cuts_no_slice_and_expedites_where_it_can(release, delay, first):
    jobs = [replace(JOB, nodes=32)]
    cut, _ = replay("stock-blocks", jobs)
    jobs.append(replace(JOB, nodes=32, runtime=100))
    whole, world = replay("stock-segments", jobs, [Outage("r02n01", HOUR, DAY)], release=release)
    assert (cut["groups_cut"], whole["groups_cut"]) == (0.5, 0)
    assert world.starts[1][:2] == (HOUR, first)
    assert whole["large_minutes_out"] == pytest.approx(delay / 60)


@pytest.mark.parametrize(("policy", "interruptions"), [("defrag", 2), ("lemons", 1)])
def test_a_lemon_takes_its_next_fault_as_a_spare(policy, interruptions):
    lemon = [Outage("r01n01", at * HOUR, at * HOUR + 60) for at in (1, 3, 5, 20)]
    others = [Outage("r01n02", 6 * HOUR, 6 * HOUR + 60), Outage("r01n03", 7 * HOUR, 7 * HOUR + 60)]
    late = [Outage(f"r01n{n}", 8 * HOUR, 8 * HOUR + 60) for n in (17, 18)]
    jobs = [replace(JOB, runtime=1.5 * HOUR), replace(JOB, submit=15 * HOUR)]
    figures, _ = replay(policy, jobs, lemon + others + late, numbered_racks(1, 18))
    assert figures["interruptions"] == interruptions


def runner(goodput, noise):
    def run(study):
        def figures(policy, seed):
            luck = random.Random(f"{policy}{seed}{study.config.rack.spares}").gauss(0, noise)
            return {
                "goodput_nodes": goodput(policy, study) + 10 * (seed % 5) + luck,
                "groups_cut": "stock" in policy,
            }

        return {
            policy: [figures(policy, seed) for seed in study.seeds] for policy in study.policies
        }

    return run


STUDY = Study(RACKS, DAY, policies=["stock-blocks", "lending"])


@pytest.mark.parametrize(
    ("gap", "noise", "seeds", "settled"), [(50, 1, 3, True), (0, 0.1, 3, True), (0, 200, 20, False)]
)
def test_seeds_are_added_until_the_answer_is_clear_or_the_limit_is_met(gap, noise, seeds, settled):
    run = runner(lambda policy, study: 500 + gap * (policy == "lending"), noise)
    study, findings = choices.run_until_settled(STUDY, 20, run)
    assert (list(study.seeds), findings.is_settled) == (list(range(1, seeds + 1)), settled)


def test_the_gain_is_shown_at_each_cut_penalty():
    run = runner(
        lambda policy, study: 480 if policy == "lending" else 500 - 100 * study.assumed.cut_loss, 0
    )
    gains = choices.gains_by_cut_loss(*choices.run_until_settled(STUDY, 3, run), run)
    assert [round(row["stock-blocks"].mean, 2) for row in gains.values()] == [-0.04, 0, 0.05]


@pytest.mark.parametrize(("best", "gap", "chosen"), [(1, 30, (1, 1)), (1, 0, (2, 0))])
def test_only_a_clearly_better_choice_is_recommended(best, gap, chosen):
    def goodput(policy, study):
        return 500 + gap * (study.config.rack.spares == best) + gap * (policy == "standby-1")

    assert choices.recommend(STUDY, runner(goodput, 0))[:2] == chosen
