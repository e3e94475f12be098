"""Caps, incidents, the breaker, and returns to service."""

from dataclasses import replace

import pytest

from slurm_nvl.model.history import History
from slurm_nvl.model.settings import Config, GuardrailSettings, ReturnSettings
from slurm_nvl.policy.plan import make_plan
from snapshots import ALL_SPARES, DRAINED, MAINTENANCE, NOW, REPORT, job, snapshot, steps

FABRIC = {"comment": "[nvl failed: fabric status of GPU 0 is Timeout]"}
CLEAN = DRAINED | {"comment": "[nvl clean: 3]", "since": NOW - 600}
NHC = {"states": frozenset({"allocated", "drain"}), "reason": "NHC: check_fs_mount"}


def planned(state, history=None, config=None, later=0):
    history, config = history or History(), config or ALL_SPARES
    history.observe(state, config.returns)
    plan = make_plan(replace(state, now=state.now + later), config, history)
    return [str(action) for action in plan.actions], plan


@pytest.mark.parametrize(
    "changed",
    [
        {"a[01-09]": REPORT},
        {"a[01-16]": NHC},
        {"a[01-02]": FABRIC},
        {"a[01-05]": {"comment": "[nvl suspect: x]"}},
    ],
)
def test_many_complaints_in_a_rack_are_one_incident(changed):
    actions, plan = planned(snapshot(job(1), changed=changed), later=60)
    assert [action for action in actions if "spares" not in action] == []
    assert list(plan.alerts) == ["rack a"]


def test_a_fabric_fault_drains_its_node_once_no_other_has_joined_it():
    state = snapshot(changed={"a01": FABRIC})
    actions, plan = planned(state, later=4)
    assert (actions, plan.waits) == ([], True)
    assert planned(state, later=5)[0][0].startswith("drain a01")


@pytest.mark.parametrize(("out", "drains"), [("a[01-03]", True), ("a[01-04]", False)])
def test_cap_of_a_rack(out, drains):
    actions = steps(snapshot(changed={out: DRAINED, "a09,b09": REPORT}))
    assert ("drain a09 (nvl: Xid 79)" in actions, "drain b09 (nvl: Xid 79)" in actions) == (
        drains,
        True,
    )


def test_caps_of_the_cluster_and_the_hour_trip_the_breaker():
    (only,) = steps(snapshot(job(1), changed={"a[01-04],b[01-04]": DRAINED, "c01": REPORT}))
    assert only.startswith("trip the breaker: more nodes have failed than the cap of 8 drained")
    hourly = Config(guardrails=GuardrailSettings(drains_per_hour=2))
    for age, first in ((3599, "trip"), (3601, "drain")):
        changed = {"a01,b01": DRAINED | {"since": NOW - age}, "c01": REPORT}
        assert steps(snapshot(changed=changed), hourly)[0].split()[0] == first


def test_nothing_is_done_in_a_pause_and_the_hour_starts_anew_after_a_trip():
    state = snapshot(job(1), changed={"b01,c01": DRAINED, "a01": REPORT})
    pause = replace(state.reservations, pause="the breaker has tripped: x")
    history, hourly = History(), Config(guardrails=GuardrailSettings(drains_per_hour=2))
    actions, plan = planned(replace(state, reservations=pause), history, hourly)
    assert (actions, list(plan.alerts)) == ([], ["breaker"])
    assert planned(state, history, hourly)[0][0] == "drain a01 (nvl: Xid 79)"


def test_drains_by_nhc_or_slurm_restart_the_job_and_maintenance_does_not():
    for reason in ("NHC: x", "Kill task failed (JobId=2)"):
        actions = steps(snapshot(job(1), changed={"a01": NHC | {"reason": reason}}))
        assert [action.split()[0] for action in actions] == ["fence", "requeue", "hold"]
    assert "requeue" not in str(steps(snapshot(job(1), changed={"a01": MAINTENANCE})))


def test_a_suspect_is_a_spare_once_free_and_the_last_choice_of_replacement():
    suspect = {"a03": {"comment": "[nvl suspect: link 7 of GPU 2 keeps recovering]"}}
    assert steps(snapshot(job(1), changed=suspect)) == []
    assert steps(snapshot(changed=suspect)) == ["hold a[03,18],b[17-18],c[17-18] as spares"]
    changed = {"a17": suspect["a03"], "a01": REPORT}
    assert "fence a[02-16,18],b[01-16] for job 1" in steps(snapshot(job(1), changed=changed))


def test_a_node_returns_as_a_spare_and_stays_one_on_probation():
    history, spares = History(), "a18,b[17-18],c[17-18]"
    assert planned(snapshot(changed={"a01": CLEAN}, spares=spares), history)[0] == [
        "hold a[01,18],b[17-18],c[17-18] as spares",
        "return a01 to service, as its checks are clean",
    ]
    assert planned(snapshot(), history)[0] == ["hold a[01,18],b[17-18],c[17-18] as spares"]


@pytest.mark.parametrize(
    ("fields", "earlier"),
    [
        ({"comment": "[nvl clean: 2]"}, 0),
        ({"since": NOW - 599}, 0),
        ({"since": NOW - 2399}, 1),
        ({"since": NOW - 500_000}, 3),
        ({"reason": "firmware"}, 0),
        ({"states": frozenset({"down", "drain", "not_responding"})}, 0),
    ],
)
def test_a_node_stays_out(fields, earlier):
    def returns(changes, strikes):
        history = History(drains={"a01": [NOW - 550_000] * strikes})
        return "return a01" in str(planned(snapshot(changed={"a01": CLEAN | changes}), history)[0])

    assert (returns(fields, earlier), returns({"since": NOW - 9600}, min(earlier, 2))) == (
        False,
        True,
    )


def test_the_repair_command_waits_for_the_node_to_be_empty():
    config = Config(returns=ReturnSettings(repair_command="reboot"))
    assert "repair" not in str(steps(snapshot(job(1), changed={"a01": DRAINED}), config))
    assert "run the repair command for a01" in steps(snapshot(changed={"a01": DRAINED}), config)
