"""The planners of recoveries, spares and lending, on synthetic snapshots."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st

from slurm_nvl.model.actions import Drain, Requeue, SetFence, SetSpares
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.settings import Config, GuardrailSettings, LendingSettings, Shape
from slurm_nvl.model.snapshot import Reservation
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.slurm.output import by_id
from snapshots import (
    ALL_SPARES,
    DRAINED,
    MAINTENANCE,
    NOW,
    RACKS,
    REPORT,
    UNHEARD,
    fence,
    job,
    nodes,
    snapshot,
    steps,
)

MENDED = "a[01-04,06-17],b[01-16]"
AFTER = {"changed": {"a05": DRAINED}, "spares": "a18,b[17-18],c[17-18]"}
BORROWER = {"borrow": True}


def test_quiet_cluster_needs_nothing():
    assert steps(snapshot(job(1))) == []


def test_fence_comes_before_the_requeue_and_before_the_spare_is_let_go():
    assert steps(snapshot(job(1), changed={"a05": REPORT})) == [
        "drain a05 (nvl: Xid 79)",
        f"fence {MENDED} for job 1",
        "requeue job 1: a05 failed",
        "hold a18,b[17-18],c[17-18] as spares",
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"state": "COMPLETING"}, []),
        ({"state": "PENDING"}, ["start job 1 in nvl-fence-1"]),
        (
            {"state": "PENDING", "priority": 0, "reason": "launch failed requeued held"},
            [
                "start job 1 in nvl-fence-1",
                "release job 1, which Slurm held when its launch failed",
            ],
        ),
        (
            {"state": "PENDING", "priority": 0, "reason": "JobHeldAdmin"},
            ["remove the fence of job 1: it was put on hold"],
        ),
        ({"state": "CANCELLED"}, ["remove the fence of job 1: it is CANCELLED"]),
        ({"state": "TIMEOUT"}, ["remove the fence of job 1: it is TIMEOUT"]),
        (
            {"on": MENDED, "reservation": "nvl-fence-1"},
            ["put job 1 in no reservation", "remove the fence of job 1: it is running"],
        ),
        (  # it has run since, and this failure is its own
            {"on": MENDED, "state": "FAILED"},
            [],
        ),
    ],
)
def test_next_step_follows_from_the_state_alone(fields, expected):
    state = snapshot(job(1, **{"on": ""} | fields), fences=[fence(1, MENDED, cause="a05")], **AFTER)
    assert steps(state) == expected


@pytest.mark.parametrize("unheard", ["a[01-04,06-18],b[01-18],c[01-18]", "a17", "b03"])
def test_nodes_that_a_new_controller_has_not_heard_from_are_waited_for(unheard):
    changed = {"a05": DRAINED, unheard: UNHEARD}
    fences = [fence(1, MENDED, cause="a05")]
    state = snapshot(job(1, "", "PENDING"), fences=fences, **AFTER | {"changed": changed})
    assert steps(state) == []
    assert steps(snapshot(job(1), changed={unheard: UNHEARD})) == []  # the spares stay, too


def test_a_replacement_that_never_answers_a_new_controller_gives_way():
    changed = {"a05": DRAINED, "a17": {"states": frozenset({"unknown", "not_responding"})}}
    fences = [fence(1, MENDED, cause="a05")]
    state = snapshot(job(1, "", "PENDING"), fences=fences, **AFTER | {"changed": changed})
    assert steps(state)[0] == "fence a[01-04,06-16,18],b[01-16] for job 1"


def test_restart_is_never_in_the_second_of_the_requeue():
    def start(submitted):
        queued = job(1, "", "PENDING", submitted=submitted)
        state = snapshot(queued, fences=[fence(1, MENDED, cause="a05")], **AFTER)
        return make_plan(state, Config()).actions[0].start_at

    assert [start(NOW - 5), start(NOW)] == [NOW, NOW + 1]


def test_failed_job_is_held_for_the_grace_period_and_then_let_go():
    failed = job(1, state="FAILED")
    assert steps(snapshot(failed, fences=[fence(1, age=9)])) == []
    assert steps(snapshot(failed, fences=[fence(1, age=10)])) == [
        "remove the fence of job 1: none of its nodes has failed"
    ]


def test_spares_are_not_given_up_before_the_hook_has_fenced_the_job():
    changed = {
        "a[01-02]": {"states": frozenset({"down"}), "reason": "smoke"},
        "a[03-16]": {"states": frozenset({"idle", "completing"})},
    }
    assert steps(snapshot(job(1, "a[03-16]", "COMPLETING"), changed=changed)) == []


def test_a_waiting_recovery_leaves_an_ending_jobs_nodes_for_its_hook():
    def fenced(*others):
        state = snapshot(job(1), *others, changed={"a[01-02]": DRAINED, "a03": REPORT})
        return next(step for step in steps(state) if step.startswith("fence"))

    ended, failed = (job(2, "c[01-16]", "COMPLETING", troubled=flag) for flag in (False, True))
    assert fenced(ended) == "fence b[01-16],c[01-16] for job 1"
    assert fenced(failed) == "fence a[04-16],b[01-16] for job 1"


def test_lost_node_is_drained_unless_it_answers_again():
    lost = {"states": frozenset({"down", "not_responding"}), "reason": "Not responding"}
    back = lost | {"states": frozenset({"down"})}
    state = snapshot(job(1, "", "PENDING"), changed={"a01": lost, "b01": back}, fences=[fence(1)])
    drains = [step for step in steps(state) if "drain" in step]
    assert drains == ["drain a01 (nvl: lost by Slurm, not responding)"]


def test_component_outside_the_racks_restarts_with_the_rest():
    parts = [job(1, "cpu1", het_leader="1", marks={}), job(2, het_leader="1")]
    assert steps(snapshot(*parts, changed={"a05": REPORT}))[1:3] == [
        f"fence {MENDED} for job 2",
        "requeue job 1: a05 failed",
    ]


def test_job_that_is_slow_to_end_frees_its_nodes_and_is_still_restarted():
    old = fence(1, MENDED, cause="a05", age=999)
    assert steps(snapshot(job(1, "a01", "COMPLETING"), fences=[old], **AFTER)) == [
        "fence a05 for job 1"
    ]
    ended = snapshot(
        job(1, state="FAILED"), fences=[fence(1, "a05", cause="a05", age=999)], **AFTER
    )
    assert steps(ended)[1] == "requeue job 1: a05 failed"


def test_job_that_insists_on_the_failed_node_gets_no_fence():
    state = snapshot(job(1, required=nodes("a05")), **AFTER)
    assert steps(state) == ["requeue job 1: a05 failed"]


def test_unmanaged_partition_is_left_alone():
    state = snapshot(job(1), changed={"a05": REPORT}, spares="")
    assert steps(state, Config(partitions={"other": Shape()})) == []


def test_job_returns_to_its_site_reservation_after_its_fence_expired():
    team = Reservation("team", nodes("a[01-16],b[01-16]"), 0, NOW * 2)
    assert steps(snapshot(job(1, marks={"home": "team"}), foreign=[team])) == ["put job 1 in team"]


def test_idle_node_is_taken_before_a_borrower_is_evicted():
    borrowers = [job(2, "a17", marks=BORROWER), job(3, "a18", marks=BORROWER)]
    state = snapshot(job(1, "a[01-08]", marks={"segment": 8}), *borrowers, changed={"a01": REPORT})
    assert steps(state)[1:3] == ["fence a[02-09] for job 1", "requeue job 1: a01 failed"]
    assert not any("requeue job 2" in step or "requeue job 3" in step for step in steps(state))


def test_higher_priority_takes_a_spare_from_a_job_not_yet_let_in():
    low, high = job(1, "", "COMPLETING", {"segment": 8}), job(2, "a[09-16]", priority=9, marks={})
    state = snapshot(
        *(low, high),
        changed={"a01,a09": DRAINED, "a18,b[01-18],c[01-18]": MAINTENANCE},
        fences=[fence(1, "a[02-08,17]", "a[01-08]", "a01")],
        spares="",
    )
    assert steps(state)[:2] == ["fence a[02-08] for job 1", "fence a[10-17] for job 2"]


@pytest.mark.parametrize(
    ("fields", "lent"),
    [
        ({"size": 2}, True),
        ({"size": 3}, False),
        ({"size": 4, "marks": BORROWER | {"segment": 2}}, True),
        ({"size": 1, "marks": {}}, False),
        ({"size": 1, "marks": {}, "qos": "scavenge"}, True),
        ({"size": 1, "requeue": False}, False),
        ({"size": 1, "reason": "Dependency"}, False),
        ({"size": 1, "marks": BORROWER | {"admitted": NOW - 20}}, False),
    ],
)
def test_who_is_offered_spares(fields, lent):
    state = snapshot(job(1, "", "PENDING", **{"marks": BORROWER} | fields))
    config = replace(ALL_SPARES, lending=LendingSettings(qos=("scavenge",)))
    assert steps(state, config) == ["put job 1 in nvl-spares"] * lent
    assert steps(state, replace(ALL_SPARES, lending=LendingSettings(enabled=False))) == []


def test_an_arrays_tasks_are_offered_every_idle_spare_in_one_pass():
    tasks = [job(1, "", "PENDING", BORROWER, size=1, array_task=f"1_{n}") for n in range(9)]
    (array,) = by_id(tasks).values()
    assert steps(snapshot(array)) == [f"put job 1_{n} in nvl-spares" for n in range(6)]


@st.composite
def busy_clusters(draw):
    free = {rack.name: list(rack.nodes[:16]) for rack in RACKS}
    jobs = []
    for number in range(1, 8):
        segment, taken = draw(st.sampled_from([2, 4, 8, 16])), []
        for rack in draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=2)):
            if len(free[rack]) >= segment:
                taken += [free[rack].pop() for _ in range(segment)]
        marks = {"segment": segment, "borrow": draw(st.integers(0, 4)) == 0}
        if taken:
            jobs.append(job(number, fold(taken), marks=marks, priority=draw(st.integers(1, 3))))
    some = st.sets(st.sampled_from([node for rack in RACKS for node in rack.nodes]), max_size=5)
    site = Reservation("site", frozenset(draw(some)), 0, NOW * 2)
    changed = {fold(draw(some)): MAINTENANCE} | dict.fromkeys(draw(some), REPORT)
    return snapshot(*jobs, changed=changed, foreign=[site])


@settings(max_examples=300)
@given(busy_clusters())
def test_plans_keep_the_promises(state):
    actions = make_plan(state, Config(guardrails=GuardrailSettings(drains_per_rack=5))).actions
    reported = {name for name, node in state.nodes.items() if node.comment}
    out = reported | {name for name, node in state.nodes.items() if node.reason}
    site = state.reservations.foreign["site"].nodes
    requeued = {action.job.id for action in actions if isinstance(action, Requeue)}
    fences = [action.fence for action in actions if isinstance(action, SetFence)]
    fenced = Counter(node for item in fences for node in item.nodes)

    drained = {action.node.name for action in actions if isinstance(action, Drain)}
    assert drained == {name for name in reported if not state.nodes[name].reason}
    hit = {item.id for item in state.jobs.values() if item.nodes & reported}
    assert hit <= requeued
    assert all(state.jobs[other].marks.borrow for other in requeued - hit)
    assert set(fenced.values()) <= {1}
    assert (out | site).isdisjoint(fenced)
    for item in fences:
        owner = state.jobs[item.job]
        others = {other.id for node in item.nodes for other in state.occupants.get(node, ())}
        assert others <= requeued
        if len(item.nodes) == len(owner.nodes):
            per_rack = Counter(node[0] for node in item.nodes).values()
            assert all(count % owner.marks.segment == 0 for count in per_rack)
        else:
            assert item.nodes < owner.nodes
    for spares in (action.nodes for action in actions if isinstance(action, SetSpares)):
        assert spares.isdisjoint(out | site | fenced.keys())
        assert max(Counter(node[0] for node in spares).values(), default=0) <= 2


def test_of_busy_nodes_the_one_that_is_free_soonest_becomes_the_spare():
    state = snapshot(job(1, "a[02-17]"), job(2, "a01", time_limit=60), spares="a18")
    assert steps(state) == ["hold a[01,18],b[17-18],c[17-18] as spares"]
