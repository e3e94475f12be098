"""Closed racks, and the other things that are not one node's fault."""

from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.model.closure import Closure
from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config, GuardrailSettings
from slurm_nvl.policy.plan import make_plan
from snapshots import DRAINED, NOW, REPORT, fence, job, snapshot, steps

LOST = {"states": frozenset({"down", "not_responding"}), "reason": "Not responding"}


@pytest.fixture
def site(tmp_path):
    found = Site(tmp_path)
    found.daemon().run_once()
    return found


def fail_rack(site, rack, at_once=6):
    for number in range(1, 7):
        site.report(f"{rack}n0{number}", "Xid 149")
        if number % at_once == 0:
            site.run_for(2)
    site.run_for(5)


def closed(site):
    return list(site.slurm.reservations().closed)


@pytest.mark.parametrize("at_once", [6, 1])
def test_a_failed_rack_is_closed_its_job_moves_and_clean_checks_open_it(site, at_once):
    hit = site.start(8)
    fail_rack(site, "r01", at_once)
    assert (closed(site), {node[:3] for node in site.job(hit.id).nodes}) == (
        ["r01"],
        {"r02", "r03"},
    )
    newcomer = site.start(3)
    assert newcomer.state == "PENDING"
    for node in site.cluster.racks[0].nodes:
        site.slurm.set_node_comment(node, "")
    site.run_for(2)
    assert closed(site) == []
    assert [s.kind for s in site.steps() if "Rack" in s.kind] == ["CloseRack", "OpenRack"]


def test_a_node_that_stays_bad_is_drained_so_that_its_rack_can_open(site):
    fail_rack(site, "r01")
    for node in site.cluster.racks[0].nodes[1:]:
        site.slurm.set_node_comment(node, "")
    site.run_for(2)
    assert (closed(site), site.slurm.node("r01n01").reason) == ([], "nvl: Xid 149")


def test_one_rack_too_many_trips_the_breaker(site):
    for rack in ("r01", "r02", "r03"):
        assert not site.slurm.reservations().tripped
        fail_rack(site, rack)
    assert closed(site) == ["r01", "r02"]
    assert "the cap of 2 closed" in site.slurm.reservations().pause


def test_the_daemon_never_opens_a_rack_that_was_closed_by_hand(site):
    site.slurm.create_closure(Closure("r01", frozenset(site.cluster.racks[0].nodes), "upgrade"))
    site.run_for(2)
    assert closed(site) == ["r01"]
    assert not any(node.startswith("r01") for node in site.slurm.reservations().spare_nodes)


@pytest.mark.parametrize(
    ("reporting", "settings", "closes"),
    [
        ("a[01-10]", {}, True),
        ("a[01-09]", {}, False),
        ("a[01-18]", {"closed_racks": 0}, False),
        ("a01", {"drains_per_rack": 0}, False),
    ],
)
def test_a_rack_is_closed_only_once_most_of_it_has_failed(reporting, settings, closes):
    config = Config(guardrails=GuardrailSettings(**settings))
    found = steps(snapshot(job(1), changed={reporting: REPORT}), config)
    assert [any(step.startswith(verb) for step in found) for verb in ("close", "requeue")] == [
        closes,
        closes,
    ]


def test_nodes_that_were_drained_when_down_use_up_no_cap():
    blip = DRAINED | {"states": frozenset({"down", "drain"}), "since": NOW - 5}
    state = snapshot(changed={"a[01-04],b[01-04]": blip, "a09": REPORT})
    hourly = Config(guardrails=GuardrailSettings(drains_per_hour=2))
    assert steps(state, hourly)[0] == "drain a09 (nvl: Xid 79)"


def test_a_lost_node_is_drained_only_if_it_had_a_job():
    state = snapshot(job(1, "", "PENDING"), changed={"a01,c01": LOST}, fences=[fence(1)])
    assert [step.split()[1] for step in steps(state) if step.startswith("drain")] == ["a01"]


def test_a_snapshot_with_no_racks_changes_nothing():
    state = replace(snapshot(job(1, "", "PENDING"), fences=[fence(1, age=99)]), racks=())
    assert make_plan(state, Config(), History()).actions == []
