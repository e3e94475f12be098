"""Which jobs are moved, and where to."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st

from harness import scattered
from slurm_nvl.model.history import History
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import Config, DefragSettings
from slurm_nvl.model.snapshot import Reservation
from slurm_nvl.policy.defrag.proposal import propose
from slurm_nvl.policy.plan import make_plan
from snapshots import ALL_SPARES, DRAINED, NOW, REPORT, UNHEARD, fence, job, nodes, snapshot, steps

ON = replace(ALL_SPARES, defrag=DefragSettings(enabled=True))
HOUR = 3600


def small(number, on, marks=None, **fields):
    fields.setdefault("started", NOW - 600)
    return job(number, on, marks={"movable": True} if marks is None else marks, **fields)


def waiting(number=9, size=16, **fields):
    return job(number, "", "PENDING", size=size, **fields)


FIXED = small(2, "b[01-04]", {}), small(3, "c[01-08]", {})


def plan(*jobs, config=ON, history=None, **state):
    return propose(snapshot(*jobs, **state), config, history or History())


def moved(proposal):
    return {move.job.id: {node[0] for node in move.to} for move in proposal.moves}


def test_the_fewest_node_hours_are_lost_not_the_fewest_jobs():
    old, young = small(1, "a[01-02]", started=0), [small(n, f"b0{n}") for n in (4, 5, 6)]
    proposal = plan(old, *young, FIXED[1], waiting())
    assert moved(proposal) == {"4": {"c"}, "5": {"c"}, "6": {"c"}}
    assert (proposal.nodes, proposal.cost) == (nodes("b[01-16]"), 3 * (600 + 300) / HOUR)


def test_a_second_job_is_moved_to_make_room_for_the_first():
    jobs = small(1, "a[01-10]"), small(2, "b[01-06]", {}), small(3, "b07"), small(4, "c[01-15]", {})
    assert moved(plan(*jobs, waiting())) == {"1": {"b"}, "3": {"c"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"marks": {}},
        {"requeue": False},
        {"batch": False},
        {"het_leader": "1"},
        {"reservation": "theirs"},
        {"required": nodes("a01")},
        {"excluded": nodes("b16,c16")},
        {"constraint": "big"},
        {"constraint": "[x*1&y*1]"},
        {"marks": {"movable": True, "moves": 3}},
        {"marks": {"movable": True, "admitted": NOW - 60}},
        {"marks": {"movable": True, "warned": NOW - 60}},
    ],
)
def test_jobs_that_stay(fields):
    assert moved(plan(small(1, "a[01-02]"), *FIXED, waiting())) == {"1": {"c"}}
    proposal = plan(small(1, "a[01-02]", **fields), *FIXED, waiting())
    assert (proposal.job, "may not be moved" in proposal.passed_over["9"]) == (None, True)


@pytest.mark.parametrize(
    ("marks", "named"),
    [({"borrow": True}, {}), ({}, {"qos": ("low",)}), ({}, {"partitions": ("gpu",)})],
)
def test_other_ways_of_agreeing(marks, named):
    jobs = small(1, "a01", marks, qos="low"), *FIXED, waiting()
    assert moved(plan(*jobs, config=Config(defrag=DefragSettings(**named)))) == {"1": {"c"}}


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"reason": "Dependency"}, None),
        ({"reason": "QOSMaxNodePerUserLimit"}, None),
        ({"reason": "JobHeldUser", "priority": 0}, None),
        ({"size": 8, "marks": {"segment": 8}}, "room for it already"),
        ({"size": 48}, "only 34 are free"),
        ({"size": 64}, "too few of the nodes"),
        ({"marks": {"segment": 16, "balked": True}}, "did not start it"),
        ({"marks": {"segment": 16, "borrow": True}}, "for a borrower"),
    ],
)
def test_jobs_that_fragmentation_does_not_block(fields, why):
    proposal = plan(small(1, "a[01-02]"), *FIXED, waiting(**fields))
    assert proposal.job is None
    assert why in proposal.passed_over["9"] if why else not proposal.passed_over


@pytest.mark.parametrize("reason", ["Resources", "No suitable topology unit found for segment"])
def test_both_releases_words_for_no_room(reason):
    assert plan(small(1, "a01"), *FIXED, waiting(reason=reason)).moves


@pytest.mark.parametrize(("left", "moves"), [(30, False), (400, False), (600, True)])
def test_nothing_is_moved_if_waiting_is_cheaper(left, moves):
    proposal = plan(small(1, "a[01-02]", time_limit=600 + left), *FIXED, waiting())
    assert bool(proposal.moves) == moves
    assert moves or "waiting is cheaper" in proposal.passed_over["9"]


@pytest.mark.parametrize(("hours", "served"), [(1, "9"), (20, None)])
def test_a_job_gets_ahead_only_if_it_delays_no_other(hours, served):
    running = [replace(j, time_limit=10 * HOUR) for j in FIXED]
    mover = small(1, "a01", time_limit=5 * HOUR)
    first = waiting(8, 48, priority=5)
    proposal = plan(mover, *running, first, waiting(time_limit=hours * HOUR))
    assert (proposal.job and proposal.job.id) == served


def test_the_hourly_cap_counts_jobs_that_have_since_ended():
    config, history = Config(defrag=DefragSettings(moves_per_hour=2)), History()
    history.observe(snapshot(small(7, "a09", {"moves": 1, "warned": NOW - 5})), config.returns)
    one, two = [small(1, "a01")], [small(1, "a01"), small(4, "a02")]
    assert plan(*one, *FIXED, waiting(), config=config, history=history).moves
    assert not plan(*two, *FIXED, waiting(), config=config, history=history).moves
    assert plan(*two, *FIXED, waiting(), config=config).moves


def test_the_daemon_needs_the_switch_a_long_enough_wait_and_no_recovery():
    jobs = small(1, "a01"), *FIXED
    state = snapshot(*jobs, waiting())
    assert steps(state, ON) == ["fence c09 for job 1", "fence a[01-16] for job 9"]
    assert steps(state) == steps(snapshot(*jobs, waiting(submitted=NOW - 5)), ON) == []
    assert "recovery" in plan(*jobs, waiting(), fences=[fence(5, "c16", "c16")]).obstacle


@pytest.mark.parametrize(("user", "moves"), [("ada", 0), ("bob", 1)])
def test_a_job_stays_if_a_waiting_one_could_take_its_share_of_a_limit(user, moves):
    rival = replace(waiting(10, 1, reason="QOSMaxNodePerUserLimit"), user=user)
    assert len(plan(small(1, "a[01-02]"), *FIXED, waiting(), rival).moves) == moves


def test_a_reservation_of_the_site_is_kept_clear():
    later = Reservation("theirs", nodes("c16"), NOW + HOUR, NOW + 2 * HOUR)
    jobs = *FIXED, waiting(time_limit=60)
    assert moved(plan(small(1, "a01"), *jobs, foreign=[later])) == {"1": {"b"}}
    assert moved(plan(small(1, "a01", time_limit=1800), *jobs, foreign=[later])) == {"1": {"c"}}


def under_way(mover, big=None, signalled=NOW - 5, main=True, **state):
    fences = [replace(fence(1, "c[09-10]", "a[01-02]", age=20), serves="9", signalled=signalled)]
    fences += [replace(fence(9, "a[01-16]", "a[01-16]", age=20), serves="9")] * main
    found = snapshot(mover, *FIXED, big or waiting(), **state)
    held = replace(found.reservations, moves={each.job: each for each in fences})
    return steps(replace(found, reservations=held))


WARNED = {"movable": True, "moves": 1, "warned": NOW - 5}


def test_no_job_is_requeued_before_its_grace_is_over():
    mover = small(1, "a[01-02]", WARNED)
    assert under_way(mover) == []
    assert under_way(mover, signalled=NOW - 60)[0].startswith("requeue job 1")


def test_a_job_that_ended_unsignalled_or_was_cancelled_is_not_run_again():
    for mover in (small(1, "a[01-02]", state="FAILED"), small(1, "", WARNED, state="CANCELLED")):
        assert not any(step.startswith("requeue") for step in under_way(mover))
    assert any("requeue" in s for s in under_way(small(1, "a[01-02]", WARNED, state="FAILED")))


def test_a_recovery_takes_its_nodes_after_the_move_has_let_go():
    done = under_way(small(1, "a[01-02]", WARNED), changed={"a01": REPORT})
    assert [step.split(":")[0] for step in done[:4]] == [
        "remove the fence of job 9",
        "remove the fence of job 1",
        "drain a01 (nvl",
        "fence a[02,17] for job 1",
    ]


def test_a_requeued_job_whose_new_node_failed_goes_back():
    mover = small(1, "", WARNED, state="PENDING", submitted=NOW - 1)
    assert "fence a[01-02] for job 1" in under_way(mover, changed={"c09": DRAINED})


def test_a_move_outlasts_a_restart_of_the_controller():
    mover = small(1, "", WARNED, state="PENDING", submitted=NOW - 1)
    assert under_way(mover, changed={"a[01-18],b[01-18],c[01-18]": UNHEARD}) == []
    assert under_way(mover, changed={"c09": UNHEARD}) == ["start job 9 in nvl-fence-9"]


def test_a_job_that_does_not_start_in_its_room_gets_no_more():
    late = replace(fence(9, "a[01-16]", "a[01-16]", age=300), serves="9")
    state = snapshot(*FIXED, waiting(reservation=late.name))
    state = replace(state, reservations=replace(state.reservations, moves={"9": late}))
    assign, _ = make_plan(state, ON).actions
    assert (assign.reservation, Marks.parse(str(assign.marks)).balked) == ("", True)


def carried_out(state, proposal):
    jobs = dict(state.jobs)
    for each, to in [(proposal.job, proposal.nodes), *((m.job, m.to) for m in proposal.moves)]:
        marks = replace(each.marks, admitted=state.now, movable=True)
        jobs[each.id] = replace(each, state="RUNNING", nodes=to, marks=marks, started=state.now)
    return replace(state, jobs=jobs, now=state.now + 60)


def check(state, proposal, config):
    after = carried_out(state, proposal)
    assert all(len(jobs) == 1 for jobs in after.occupants.values())
    for each, to in [(proposal.job, proposal.nodes), *((m.job, m.to) for m in proposal.moves)]:
        assert len(to) == each.size
        assert to.isdisjoint(state.reservations.spare_nodes | each.excluded)
        assert all(state.nodes[node].healthy for node in to)
        counts = Counter(state.rack_of[node] for node in to).values()
        assert all(count % (each.marks.segment or 1) == 0 and count <= 16 for count in counts)
    assert all(move.job.marks.movable and move.to != move.job.nodes for move in proposal.moves)
    assert 0 < len(proposal.moves) <= config.defrag.moves_per_hour
    return after


def test_plans_are_sound_and_do_not_undo_each_other():
    planned = Counter()

    @settings(max_examples=250)
    @given(st.integers(0, 10**6), st.integers(3, 8), st.sampled_from([(16, 1), (16, 2), (8, 2)]))
    def case(seed, racks, shape):
        chance = random.Random(seed)
        state = scattered.scattered(seed, racks, shape, shape[0] * shape[1] + chance.randrange(16))
        idle = [name for name in state.nodes if name not in state.occupants]
        broken = {name: replace(state.nodes[name], **DRAINED) for name in chance.sample(idle, 1)}
        picky = chance.sample(sorted(state.jobs), min(3, len(state.jobs)))
        jobs = {
            j: replace(state.jobs[j], excluded=frozenset(chance.sample(idle, 1))) for j in picky
        }
        state = replace(state, nodes=state.nodes | broken, jobs=state.jobs | jobs)
        config = Config(defrag=DefragSettings(moves_per_hour=chance.choice([3, 32])))
        first = propose(state, config, History())
        if not first.job:
            return
        after = check(state, first, config)
        again = replace(first.job, id="999998", size=8, marks=Marks(segment=8))
        after = replace(after, jobs=after.jobs | {again.id: again})
        second = propose(after, config, History())
        if second.job:
            check(after, second, config)
            touched = {first.job.id, *(move.job.id for move in first.moves)}
            assert touched.isdisjoint(move.job.id for move in second.moves)
        planned.update(first=1, second=bool(second.job))

    case()
    assert planned["first"] > 50
    assert planned["second"] > 5


def test_plans_cost_little_more_than_an_exact_solvers():
    found = scattered.quality(60)
    assert min(found.ratios) > 0.999999
    assert (found.mean <= 1.1, found.missed <= 1) == (True, True)
