"""Nodes' scores, where they place the lemons, and the site's own test of a node."""

import random
from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reports import CLEAN, with_report
from slurm_nvl.model.settings import Config, LemonSettings, NodeTestSettings, ReturnSettings, Shape
from slurm_nvl.model.spans import DAY
from slurm_nvl.policy.lemons import EXCLUDED, FAILED_JOB, FAULT, NAMED, Sign, score_nodes
from slurm_nvl.policy.swaps.lineup import lineup_of
from slurm_nvl.simulator.faults import FaultLog, Outage, merged
from slurm_nvl.simulator.lemon_replay import faults_under_jobs, layout, lemon_risk
from snapshots import ALL_SPARES
from stories import with_spares

NOW = 100 * DAY


def scores(*signs, fleet=100):
    return {s.node: round(s.score, 2) for s in score_nodes(signs, NOW, LemonSettings(), fleet)}


def failed_job(user, *nodes):
    return [Sign(node, FAILED_JOB, NOW, user, nodes=frozenset(nodes)) for node in nodes]


def test_faults_fade_a_relapse_adds_little_and_the_future_is_not_seen():
    faults = [("a", 7, 0), ("b", 7, 1), ("b", 0, 0), ("c", 7, 0.5), ("c", 0, 0), ("d", -1, 0)]
    signs = [
        Sign(node, FAULT, NOW - ago * DAY, until=NOW - back * DAY) for node, ago, back in faults
    ]
    assert list(scores(*signs).items()) == [("b", 1.5), ("c", 0.75), ("a", 0.5)]


def test_one_user_alone_makes_no_score_whatever_they_do():
    own = [Sign("a", kind, NOW - n, "eve") for kind in (NAMED, EXCLUDED) for n in range(99)]
    own += failed_job("eve", "a") * 99
    assert scores(*own) == {}
    assert scores(*own, Sign("a", EXCLUDED, NOW, "bob")) == {"a": 0.75}


def test_failed_jobs_count_only_against_the_one_node_that_they_share():
    assert scores(*failed_job("ada", "a", "b"), *failed_job("bob", "a", "c")) == {"a": 0.5}
    assert scores(*failed_job("ada", "a", "b"), *failed_job("bob", "a", "b")) == {}
    everywhere = [sign for node in "abcde" for user in "xyz" for sign in failed_job(user, node)]
    assert scores(*everywhere, fleet=5) == {}


def test_the_replay_gains_only_where_faults_repeat():
    def gain(lemons):
        chance = random.Random(1)
        starts = sorted(chance.uniform(0, NOW) for _ in range(300))
        log = FaultLog(
            merged(Outage(f"n{chance.randrange(lemons)}", at, at + 60) for at in starts), 0, NOW
        )
        racks = layout(log, 360, Shape(), 1)
        risks = (lambda node, now: 0, lemon_risk(log, LemonSettings()))
        plain, ours = (faults_under_jobs(log, racks, Shape(), (0, NOW), risk) for risk in risks)
        return 1 - ours / plain

    assert gain(lemons=20) > 0.6 and abs(gain(lemons=360)) < 0.1


def fail_and_mend(site, node):
    site.report(node)
    site.run_for(5)
    site.slurm.resume_node(node, "")
    site.run_for(5)
    site.cluster.sleep(2 * DAY)


@pytest.mark.parametrize("placement", [True, False])
def test_the_riskiest_become_spares_and_standbys_and_replace_last(tmp_path, placement):
    config = replace(ALL_SPARES, lemons=LemonSettings(placement=placement))
    site = with_spares(Site(tmp_path, config))
    for node in ("r01n01", "r01n01", "r01n01", "r01n02", "r01n03", "r01n04"):
        fail_and_mend(site, node)
    site.run_for(15)
    spares = {node for node in site.slurm.reservations().spare_nodes if node < "r02"}
    assert (spares == {"r01n01", "r01n04"}) == placement
    if not placement:
        return
    job = site.start(4)
    site.report(max(job.nodes))
    site.run_for(15)
    assert site.job(job.id).nodes - job.nodes == {"r01n04"}

    site.slurm.resume_node(max(job.nodes), "")
    site.start(8)
    waiting = site.cluster.submit(6, marks=Marks(6, standby=2))
    site.run_for(15)
    site.cluster.end_job(job.id, "COMPLETED")
    site.run_for(30)
    assert "r01n01" in lineup_of(site.job(waiting), site.slurm.snapshot()).standbys
    late = replace(site.job(waiting), started=site.job(waiting).marks.shun_at)
    assert late.shunned == frozenset()


class Tested(Site):
    """Its test takes 5 s, and fails on the nodes that are `bad`."""

    __test__ = False

    def __init__(self, folder, **tests):
        settings = NodeTestSettings("true", **tests)
        super().__init__(folder, Config(tests=settings, returns=ReturnSettings(wait=0)))
        self.bad, self.length, self.at_each_sleep = set(), 5, self.end_tests

    def end_tests(self):
        for job in self.tests("RUNNING"):
            if self.time() >= job.started + self.length:
                self.cluster.end_job(job.id, "FAILED" if job.nodes & self.bad else "COMPLETED")
        for job in self.cluster.jobs.values():
            if job.ended and not job.finished:
                self.cluster.change_job(job.id, finished=int(self.time()))

    def tests(self, *states):
        return [j for j in self.cluster.jobs.values() if j.user == "slurm" and j.state in states]

    def drained(self):
        return {name: n.reason for name, n in self.cluster.nodes.items() if n.drained_by_us}


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("bad", [False, True])
def test_a_returning_node_is_used_for_nothing_until_it_has_passed(tmp_path, bad, nodes):
    site = with_spares(Tested(tmp_path, interval=0, nodes=nodes))
    site.bad = {"r01n01"} if bad else set()
    site.start(12)
    site.report("r01n01")
    site.run_for(20)
    borrowers = [site.cluster.submit(1, marks=Marks(borrow=True)) for _ in range(6)]
    site.slurm.set_node_comment("r01n01", with_report("", "3", CLEAN))
    site.run_for(120)
    (test,) = site.tests("FAILED" if bad else "COMPLETED")
    assert len(test.nodes) == nodes and "r01n01" in test.nodes
    assert site.drained() == ({"r01n01": "nvl: failed the site's test"} if bad else {})
    lent = [job for job in map(site.job, borrowers) if "r01n01" in job.nodes]
    assert [job.started > test.finished for job in lent] == ([] if bad else [True])


@pytest.mark.parametrize(("bad", "drained"), [({"r01n05"}, {"r01n05"}), (None, set())])
def test_spares_are_tested_one_at_a_time_and_a_test_that_all_fail_drains_none(
    tmp_path, caplog, bad, drained
):
    site = with_spares(Tested(tmp_path))
    site.bad = bad or set(site.cluster.nodes)
    site.run_for(600)
    starts = [job.started for job in site.tests("COMPLETED", "FAILED")]
    assert len(set(starts)) == len(starts) == (6 if bad else 3)
    assert site.drained().keys() == drained
    assert ("try tests.command by hand" in caplog.text) == (not bad)


def test_a_recovery_cancels_a_test_and_requeues_nothing_else(tmp_path):
    site = Tested(tmp_path, nodes=2)
    site.length = 999
    job = site.start(4)
    site.run_for(30)
    (test,) = site.tests("RUNNING")
    site.report(min(job.nodes))
    site.run_for(10)
    assert site.job(job.id).nodes & test.nodes and site.job(test.id).state == "CANCELLED"
    assert [step.job for step in site.steps() if step.kind == "Requeue"] == [job.id]


def test_a_users_job_of_that_name_decides_nothing(tmp_path):
    site = with_spares(Tested(tmp_path, interval=0))
    site.cluster.end_job(site.start(1, name="nvl-test-r02n06").id, "FAILED")
    site.cluster.end_job(site.start(1, name="nvl-test-r03n06").id, "COMPLETED")
    site.run_for(60)
    assert {step.kind for step in site.steps()} == set()
