"""A retiring node takes no new work, and only a job that dies there is restarted."""

import re
from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.agent.self_drain import drain_self
from slurm_nvl.model.errors import Outdated
from slurm_nvl.model.history import History
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.reports import report_in, with_report
from slurm_nvl.model.settings import Config, GuardrailSettings, ReturnSettings
from slurm_nvl.policy.node_trouble import in_trouble, is_blamed_only_for_a_death
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.slurm.executor import execute
from slurm_nvl.views.overview import retiring_nodes, survey
from slurm_nvl.views.why import explain
from snapshots import ALL_SPARES, DRAINED, NOW, REPORT, job, snapshot, steps

ASKS = {"comment": "[nvl suspect: retiring: Xid 94]"}
RETIRING = {"states": frozenset({"allocated", "drain"}), "reason": "nvl-retiring: Xid 94"}
EMPTIED = RETIRING | {"states": frozenset({"idle", "drain"})}
BEGIN = "drain {} (nvl-retiring: Xid 94), and let its jobs finish".format
FINISH = "drain {} (nvl: Xid 94), as no job works there any more".format


def starting(word, state, config=None):
    return [step for step in steps(state, config) if step.startswith(word)]


def retire(site, node):
    site.slurm.set_node_comment(node, with_report("", "Xid 94", "retiring"))


def test_earlier_releases_read_the_report_as_a_suspect_and_the_drain_as_maintenance():
    comment = with_report("ours", "Xid 94", "retiring")
    as_released = re.compile(r" ?\[nvl (failed|suspect|clean): ([^\]]*)]")
    assert (as_released.search(comment)[1], as_released.sub("", comment)) == ("suspect", "ours")
    assert (report_in(comment, "retiring"), report_in(comment)) == ("Xid 94", None)
    (drain,) = make_plan(snapshot(job(1), changed={"a01": ASKS}), ALL_SPARES).actions
    assert not drain.reason.startswith(("nvl: ", *Config().health.fault_reasons))


def test_a_job_that_runs_on_costs_the_daemon_nothing():
    assert steps(snapshot(job(1), changed={"a01": ASKS})) == [BEGIN("a01")]
    plan = make_plan(snapshot(job(1), changed={"a01": RETIRING}), ALL_SPARES)
    idle = make_plan(snapshot(job(1)), ALL_SPARES)
    assert (plan.actions, plan.incidents, plan.waits) == ([], [], False)
    assert plan.next_run == idle.next_run > NOW + 86_400
    assert list(plan.news.values()) == [
        "a01 takes no new job, and its jobs may finish (nvl-retiring: Xid 94)"
    ]


def test_its_job_finishes_and_it_is_then_repaired_and_returned(tmp_path):
    site = Site(tmp_path, Config(returns=ReturnSettings(wait=0)))
    site.run_for(2)
    first = site.start(4)
    node = min(first.nodes)
    retire(site, node)
    site.run_for(400)
    assert (site.job(first.id), site.slurm.node(node).reason) == (first, "nvl-retiring: Xid 94")
    site.cluster.end_job(first.id, "COMPLETED")
    site.run_for(30)
    assert (site.job(first.id).state, site.slurm.node(node).reason) == ("COMPLETED", "nvl: Xid 94")
    codes = [step.code for step in site.steps() if step.kind in ("Drain", "Requeue")]
    assert codes == ["node-retiring", "node-retired"]
    site.slurm.set_node_comment(node, "[nvl clean: 3]")
    site.run_for(30)
    assert site.slurm.node(node).in_service


@pytest.mark.parametrize("daemon_was_first", [True, False])
def test_a_job_that_dies_with_no_hold_is_restarted_in_its_rack(tmp_path, daemon_was_first):
    site = Site(tmp_path)
    site.run_for(2)
    first = site.start(4)
    node = min(first.nodes)
    site.run_for(60)
    retire(site, node)
    if daemon_was_first:
        site.run_for(60)
    site.cluster.end_job(first.id, "FAILED")
    site.run_for(30)
    again = site.job(first.id)
    assert (again.state, again.marks.restarts, first.nodes - again.nodes) == ("RUNNING", 1, {node})
    assert site.slurm.node(node).reason == "nvl: Xid 94"


@pytest.mark.parametrize("end", ["CANCELLED", "TIMEOUT"])
def test_a_job_that_was_ended_on_purpose_stays_ended(tmp_path, end):
    site = Site(tmp_path)
    site.run_for(2)
    first = site.start(4)
    retire(site, node := min(first.nodes))
    site.run_for(60)
    site.cluster.end_job(first.id, end)
    site.run_for(30)
    assert (site.job(first.id).state, site.slurm.reservations().fences) == (end, {})
    assert site.slurm.node(node).reason == "nvl: Xid 94"


@pytest.mark.parametrize("state", [ASKS, RETIRING])
def test_a_held_job_waits_and_says_that_it_has_died_and_is_then_requeued(state):
    cluster = snapshot(job(1, died=Died.SCRIPT), changed={"a01": state})
    assert [name for name, node in cluster.nodes.items() if in_trouble(node, Config())] == ["a01"]
    assert [node.name for node in filter(is_blamed_only_for_a_death, cluster.nodes.values())] == [
        "a01"
    ]
    assert starting("requeue", cluster) == ["requeue job 1: a01 failed"]
    assert starting("fence", cluster) == ["fence a[02-17],b[01-16] for job 1"]


@pytest.mark.parametrize("death", [{"died": Died.SCRIPT}, {"state": "FAILED", "started": NOW - 2}])
def test_of_two_jobs_on_the_node_only_the_one_that_died_is_restarted(death):
    jobs = job(1, "a01", marks={}, **death), job(2, "a01", marks={})
    state = snapshot(*jobs, changed={"a01": RETIRING})
    assert starting(("requeue", "drain"), state) == ["requeue job 1: a01 failed"]


def test_a_node_that_looks_idle_is_failed_only_once_its_drain_is_seen_to_have_no_job():
    assert starting("drain", snapshot(changed={"a01": ASKS})) == [BEGIN("a01")]
    assert starting("drain", snapshot(changed={"a01": RETIRING})) == []  # the job was not listed
    config = Config(returns=ReturnSettings(repair_command="reboot"))
    assert starting(("drain", "run"), snapshot(changed={"a01": EMPTIED}), config) == [FINISH("a01")]


def test_a_retiring_node_that_fails_has_its_job_restarted():
    state = snapshot(job(1), changed={"a01": RETIRING | REPORT})
    assert starting(("drain", "requeue"), state) == [
        "drain a01 (nvl: Xid 79)",
        "requeue job 1: a01 failed",
    ]


def test_a_failure_that_is_reported_just_before_the_drain_is_not_wiped_out(tmp_path):
    site = Site(tmp_path)
    node = min(site.start(4).nodes)
    retire(site, node)
    drain, *_ = make_plan(site.slurm.snapshot(), site.config).actions
    site.report(node)
    with pytest.raises(Outdated):
        execute(drain, site.slurm)
    assert report_in(site.slurm.node(node).comment) == "Xid 79"


def test_it_drains_itself_as_retiring(tmp_path):
    site = Site(tmp_path)
    retire(site, node := min(site.start(4).nodes))
    assert drain_self(node, site.config, site.slurm) == f"drained {node} (nvl-retiring: Xid 94)"


@pytest.mark.parametrize("others", [{"a[02-16]": ASKS}, {"a[02-05]": RETIRING}])
def test_retiring_nodes_do_not_keep_a_failed_one_in_service(others):
    state = snapshot(job(1), changed={"a01": REPORT} | others)
    assert starting(("drain", "requeue", "close", "trip"), state) == [
        "drain a01 (nvl: Xid 79)",
        "requeue job 1: a01 failed",
    ]


def test_a_restart_takes_no_retiring_node_in_place_of_the_failed_one():
    state = snapshot(job(1), changed={"a01": REPORT, "a17": ASKS})
    assert starting("fence", state) == ["fence a[02-16,18],b[01-16] for job 1"]


@pytest.mark.parametrize(
    ("changed", "caps", "alert"),
    [
        ({"a[01-05]": ASKS}, {}, "rack a"),
        ({"a[01-02]": ASKS, "a[03-04]": RETIRING, "a17": DRAINED}, {}, "rack a"),
        ({"a[01-03],b[01-03],c[01-03]": ASKS}, {}, "retiring"),
        ({"a01,b01": ASKS}, {"drains_per_hour": 1}, "retiring"),
    ],
)
def test_over_a_cap_none_is_drained_and_the_breaker_does_not_trip(changed, caps, alert):
    config = Config(guardrails=GuardrailSettings(**caps))
    state = snapshot(job(1), changed=changed)
    plan = make_plan(state, config)
    assert (list(plan.alerts), plan.stopped, plan.waits) == ([alert], False, False)
    assert starting(("drain", "requeue"), state, config) == []


def test_one_that_waits_for_the_hourly_cap_is_looked_at_when_that_has_room():
    config = Config(guardrails=GuardrailSettings(drains_per_hour=1))
    state, history = snapshot(changed={"a01": ASKS}), History(drains={"c01": [NOW - 3000]})
    due = make_plan(state, config, history).next_run
    assert due == NOW + 600
    assert BEGIN("a01") in map(str, make_plan(replace(state, now=due), config, history).actions)


def test_an_imex_domain_that_needs_recovery_is_the_racks_matter():
    state = snapshot(
        changed={"a01": {"comment": "[nvl suspect: fabric needs its IMEX domain recovered]"}}
    )
    plan = make_plan(state, ALL_SPARES)
    assert (plan.actions, list(plan.alerts)) == ([], ["rack a"])


def test_status_and_why():
    state = snapshot(job(1), changed={"a01": RETIRING, "c01": ASKS})
    assert retiring_nodes(state) == {"a01": "Xid 94", "c01": "Xid 94"}
    assert survey(state, Config()).counts["busy"] == 32
    said = explain(state.jobs["1"], state, Config(), History())
    assert [line for line in said if "retiring" in line] == [
        "Its node a01 is retiring (Xid 94), which leaves the job to finish."
    ]
