"""Incidents, their phases and codes, and the rule for eligibility."""

import math
import re
from dataclasses import replace

import pytest

from pages import ROOT
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.incident import Phase
from slurm_nvl.model.reasons import ReasonCode
from slurm_nvl.model.reports import fault_in, with_report
from slurm_nvl.model.rules import Signal, worst_outcome
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Reservation
from slurm_nvl.policy.eligibility import Eligibility
from slurm_nvl.policy.phases import HANDLERS
from slurm_nvl.policy.plan import make_plan
from snapshots import DRAINED, MAINTENANCE, NOW, REPORT, fence, job, nodes, snapshot, steps

MENDED = "a[01-04,06-17],b[01-16]"
AFTER = {"changed": {"a05": DRAINED}, "spares": "a18,b[17-18],c[17-18]"}


def incident_in(state):
    (found,) = make_plan(state, Config()).incidents
    return found


@pytest.mark.parametrize(
    ("state", "on", "phase", "seconds_left"),
    [
        ("RUNNING", "a[01-16],b[01-16]", Phase.REQUEUEING, 175),
        ("COMPLETING", "a05", Phase.STOPPING, 175),
        ("PENDING", "", Phase.STARTING, 175),
        ("CONFIGURING", MENDED, Phase.LAUNCHING, math.inf),
        ("RUNNING", MENDED, Phase.CLOSING, 100),
    ],
)
def test_a_recovery_keeps_its_id_through_its_phases(state, on, phase, seconds_left):
    fences = [fence(1, MENDED, cause="a05", age=5)]
    found = incident_in(snapshot(job(1, on, state), fences=fences, **AFTER))
    assert (found.id, found.cause) == (f"1-{NOW - 5}", Cause.NODE_FAULT)
    assert (found.phase, found.deadline - NOW) == (phase, seconds_left)


@pytest.mark.parametrize(
    ("on", "phase"), [(MENDED, Phase.LAUNCHING), ("a[01-16],b[01-16]", Phase.REQUEUEING)]
)
def test_the_fence_stays_while_a_prolog_may_yet_fail_and_delays_no_requeue(on, phase):
    fences = [fence(1, MENDED, cause="a05", age=5)]
    in_prolog = replace(job(1, on), reason="Prolog")
    assert incident_in(snapshot(in_prolog, fences=fences, **AFTER)).phase == phase


def test_a_failed_job_awaits_its_verdict_and_the_plan_says_until_when():
    state = snapshot(job(1, state="FAILED"), fences=[fence(1, age=4)])
    found = incident_in(state)
    assert (found.cause, found.phase) == (Cause.JOB_FAILURE, Phase.AWAITING_VERDICT)
    assert found.deadline == make_plan(state, Config()).next_run == NOW + 6
    assert make_plan(snapshot(job(1)), Config()).next_run > NOW + 86_400


def test_an_incident_keeps_its_id_when_its_clock_is_set_back():
    state = snapshot(job(1), fences=[fence(1, MENDED, cause="a05", age=100)], **AFTER)
    renewed = make_plan(state, Config()).actions[0].fence
    assert (renewed.since, f"opened={NOW - 100}" in renewed.comment) == (NOW, True)
    assert incident_in(snapshot(job(1), fences=[renewed], **AFTER)).id == incident_in(state).id


def test_every_phase_has_a_handler_and_the_manual_lists_phases_and_codes():
    assert set(HANDLERS) == set(Phase)
    for page, kind in (("internals/incidents.md", Phase), ("reference/journal.md", ReasonCode)):
        text = "".join((ROOT / "docs" / name).read_text() for name in page.split())
        named = re.findall(r"`([a-z-]+)`", text)
        assert [each.value for each in kind if each.value not in named] == []


@pytest.mark.parametrize(
    ("name", "shared"), [("fabric-error", True), ("fabric-split", True), ("xid-79", False)]
)
def test_whether_a_fault_may_be_the_racks_does_not_hang_on_its_wording(name, shared):
    _, cause = worst_outcome([Signal(name, "the link is down")], {name: "failed"})
    assert fault_in(with_report("", cause)).shared == shared


def test_the_three_filters_of_eligibility():
    changed = {
        "a02": {"states": frozenset({"idle", "not_responding"})},
        "a[03-04]": REPORT,
        "a05": MAINTENANCE,
        "a07": {"partitions": frozenset({"cpu"})},
    }
    soon = Reservation("soon", nodes("a09"), NOW + 50, NOW + 99)
    later = Reservation("later", nodes("a10"), NOW + 70, NOW + 99)
    own = Reservation("own", nodes("a11"), 0, NOW + 99)
    asking = job(1, "", "PENDING", excluded=nodes("a08"), reservation="own")
    state = snapshot(asking, changed=changed, foreign=[soon, later, own])
    rule = Eligibility(asking, state, needed_for=60, failed={"a06"}, own={"a04"})
    names = [*sorted(nodes("a[01-11]")), "nowhere"]
    assert set(rule.permitted(names)) == nodes("a[01-06,10-11]")
    assert set(rule.worth_holding(names)) == nodes("a[01-02,04,10-11]")
    assert set(rule.usable(names)) == nodes("a[01,04,10-11]")


def test_no_rack_is_opened_for_a_full_rack_job_that_may_not_use_it():
    full = job(1, "", "PENDING", {"segment": 18, "full_rack": True}, size=18, constraint="big")
    state = snapshot(full, changed={"b[01-18]": {"features": frozenset({"big"})}})
    assert steps(state) == ["hold a[17-18],c[17-18] as spares"]


def test_a_spare_that_has_reported_a_fault_is_not_lent():
    settling = {"comment": "[nvl failed: fabric is down]"}
    borrower = job(1, "", "PENDING", {"borrow": True, "segment": 2}, size=6)
    assert steps(snapshot(borrower)) == ["put job 1 in nvl-spares"]
    assert steps(snapshot(borrower, changed={"a17": settling})) == []


def test_a_move_is_called_off_if_the_site_reserves_its_nodes():
    room = replace(fence(9, "a[01-16]", "a[01-16]"), serves="9")
    repairs = Reservation("repairs", nodes("a03"), NOW - 1, NOW + 99, maintenance=True)
    state = snapshot(job(9, "", "PENDING", size=16), foreign=[repairs])
    state = replace(state, reservations=replace(state.reservations, moves={"9": room}))
    assert steps(state)[0] == "remove the fence of job 9: a03 failed or went to another job"


def test_a_reason_that_slurm_left_on_a_resumed_node_blames_nothing():
    def after_failing(*states):
        changed = {"a05": {"states": frozenset(states), "reason": "Prolog error"}}
        return steps(snapshot(job(1, state="FAILED"), changed=changed, fences=[fence(1)]))

    assert "requeue job 1: a05 failed" in after_failing("idle", "drain")
    assert after_failing("idle") == []
