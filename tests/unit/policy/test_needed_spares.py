"""The default policy for spares: what is held, who may use it, and what a fault then costs."""

from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import Config, LendingSettings, SpareSettings, SubmitSettings
from slurm_nvl.model.snapshot import HEAVY, SHORT
from slurm_nvl.policy.recovery.first_in_line import FIRST
from slurm_nvl.views.overview import survey
from snapshots import DRAINED, NOW, REPORT, fence, job, snapshot, steps

NAMED = Config(lending=LendingSettings(small_jobs=True))
LARGE = job(1, on="a[01-16]")
LAST = "hold {} as spares that short jobs may use"
STEERED = f"have small jobs take b[01-18],c[01-18] last, with a weight of {HEAVY + 1}"
HEAVY_RACKS = {"b[01-18],c[01-18]": {"weight": HEAVY + 1}}


def small(number, on, **fields):
    return job(number, on, **{"marks": {}, "started": NOW, "time_limit": 9999} | fields)


def waiting(size, **fields):
    return job(9, "", "PENDING", size=size, **fields)


@pytest.mark.parametrize(
    ("jobs", "held"),
    [
        ([], ""),
        ([small(1, "a[01-08]")], ""),
        ([LARGE], "a18"),
        ([replace(LARGE, requeue=False)], ""),
        ([job(1, "a[01-18]", marks={"segment": 18, "full_rack": True})], ""),
        ([LARGE, small(2, "a18")], "a17"),
        ([LARGE, small(2, "a17", time_limit=60), small(3, "a18")], "a17"),
        ([LARGE, small(2, "a17", marks={"borrow": True})], "a17"),
        ([small(1, "a01"), small(2, "b[01-02]"), waiting(64)], "a18,c18"),
        ([waiting(36, marks={})], ""),
    ],
)
def test_a_spare_is_held_only_where_it_protects_a_large_job(jobs, held):
    assert steps(snapshot(*jobs, spares=""), Config()) == [LAST.format(held)] * bool(held)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (Config(spares=SpareSettings("all")), ["hold a[17-18],b[17-18],c[17-18] as spares"]),
        (Config(spares=SpareSettings("none")), []),
        (Config(lending=LendingSettings(enabled=False)), ["hold a18 as spares"]),
        (NAMED, []),
    ],
)
def test_the_settings(config, expected):
    assert steps(snapshot(LARGE, spares=""), config) == expected


def test_an_upgrade_gives_the_old_spares_up_only_once_the_new_are_held():
    assert steps(snapshot(LARGE), Config()) == [LAST.format("a18"), "hold no nodes as spares"]


def test_a_lemon_is_held_in_a_free_rack_unless_a_slice_needs_it():
    state = snapshot(small(1, "b[17-18]"), spares="")
    assert steps(replace(state, risks={"a03": 2, "b03": 2, "c03": 0.5}), Config()) == [
        LAST.format("a03")
    ]


def steering(*jobs, config=None, changed=(), packs=False, pause=None):
    state = snapshot(*jobs, changed=changed, spares="")
    reservations = replace(state.reservations, pause=pause)
    state = replace(state, packs_single_nodes=packs, reservations=reservations)
    return [step for step in steps(state, config or Config()) if "weight" in step]


def test_racks_without_a_large_job_are_heavy_where_slurm_does_not_pack():
    assert steering(LARGE) == [STEERED]
    assert steering(LARGE, changed=HEAVY_RACKS) == []
    assert steering(LARGE, packs=True) == []
    assert steering(LARGE, changed={"c01": {"weight": 5}}) == []
    assert steering(LARGE, config=Config(submit=SubmitSettings(mode="advise"))) == []
    assert steering(LARGE, changed={"a[01-18],b[01-18],c[01-18]": {"weight": 7}}) == [
        STEERED[:-1] + "7"
    ]


@pytest.mark.parametrize(
    ("jobs", "pause"),
    [([], None), ([LARGE, waiting(20, marks={})], None), ([LARGE, waiting(20, marks={})], "why")],
)
def test_weights_are_given_back_when_of_no_use_or_in_a_jobs_way(jobs, pause):
    assert steering(*jobs, changed=HEAVY_RACKS, pause=pause) == [
        "have small jobs take b[01-18],c[01-18] as usual, with a weight of 1"
    ]


def full_site(folder, config=None, **guest):
    """A large job in r01, with a long job and the `guest` beside it, and no room elsewhere."""
    site = Site(folder, config)
    large = site.start(4)
    site.start(1, marks=Marks(), requeue=False)
    guest = site.start(1, **{"marks": Marks()} | guest)
    for _ in range(2):
        site.start(6, segment=6, requeue=False)
    site.run_for(15)
    return site, large, guest


@pytest.mark.parametrize(
    ("config", "guest", "evicted", "cost"),
    [
        (None, {}, False, "queue"),
        (None, {"time_limit": SHORT}, False, "short-wait"),
        (None, {"marks": Marks(borrow=True)}, True, "restart"),
        (NAMED, {}, True, "restart"),
        (NAMED, {"requeue": False}, False, "queue"),
    ],
)
def test_only_a_job_that_has_agreed_or_is_named_is_evicted(tmp_path, config, guest, evicted, cost):
    site, large, guest = full_site(tmp_path, config, **guest)
    overview = survey(site.slurm.snapshot(), site.config)
    assert overview.fault_costs[large.id].cost.value == cost
    assert overview.racks_with_a_spare == ["r01"] * (cost != "queue")
    site.report(min(large.nodes))
    site.run_for(10)
    assert (site.job(guest.id).troubled, site.job(large.id).on_nodes) == (evicted, evicted)


def test_a_one_node_job_that_is_still_ending_gives_its_replacement_to_a_more_deserving_one():
    busy = [small(number, on) for number, on in enumerate(("b[01-18]", "c[01-18]"), 3)]
    ending = small(2, "a17", state="COMPLETING", troubled=True)
    its_fence = fence(2, on="a18", origin="a17", cause="a17")
    jobs, changed = (replace(LARGE, priority=9), ending, *busy), {"a05": REPORT, "a17": DRAINED}
    planned = steps(snapshot(*jobs, changed=changed, spares="", fences=[its_fence]), Config())
    fences = [step for step in planned if step.startswith("fence")]
    assert fences == ["fence a17 for job 2", "fence a[01-04,06-16,18] for job 1"]


@pytest.mark.parametrize("asked", [Cause.STALL, None])
def test_so_does_one_that_has_been_ending_for_so_long_that_it_is_given_up(asked):
    busy = [small(number, on) for number, on in enumerate(("b[01-18]", "c[01-18]"), 3)]
    ending = small(2, "a17", state="COMPLETING", troubled=True)
    its_fence = fence(2, on="a18", origin="a17", cause="" if asked else "a17", age=3600)
    changed = {"a05": REPORT} | ({} if asked else {"a17": DRAINED})
    jobs, fences = (replace(LARGE, priority=9), ending, *busy), [replace(its_fence, asked=asked)]
    planned = steps(snapshot(*jobs, changed=changed, spares="", fences=fences), Config())
    fenced = [step for step in planned if step.startswith("fence")]
    assert fenced == ["fence a17 for job 2", "fence a[01-04,06-16,18] for job 1"]


def test_two_jobs_that_end_on_one_failed_node_do_not_both_fence_it():
    ending = [small(number, "a17", state="COMPLETING", troubled=True) for number in (1, 2)]
    fences = [
        fence(n, on=on, origin="a17", cause="a17", age=3600) for n, on in ((1, "a17"), (2, "a18"))
    ]
    planned = steps(snapshot(*ending, changed={"a17": DRAINED}, spares="", fences=fences), Config())
    assert "fence a17 for job 2" not in planned


def test_no_spare_is_promised_on_nodes_whose_jobs_slurm_hides():
    busy = {"a[01-18]": {"states": frozenset({"allocated"})}}
    state = replace(snapshot(LARGE, changed=busy, spares=""), hidden=("other users' jobs",))
    overview = survey(state, Config())
    assert (overview.fault_costs["1"].cost.value, overview.unprotected) == ("unknown", {})
    assert overview.racks_with_a_spare == ["b", "c"]


def test_a_recovery_keeps_its_nodes_until_a_short_guest_has_ended(tmp_path):
    site, large, guest = full_site(tmp_path, time_limit=SHORT)
    rival = site.cluster.submit(1, priority=99)
    site.report(victim := min(large.nodes))
    site.run_for(SHORT - 60)
    site.cluster.end_job(guest.id, "COMPLETED")
    site.run_for(5)
    assert site.job(large.id).nodes == large.nodes - {victim} | guest.nodes
    assert site.job(rival).state == "PENDING"


def test_and_no_longer_for_one_that_overruns_its_limit(tmp_path):
    site, large, _ = full_site(tmp_path, time_limit=SHORT)
    site.report(min(large.nodes))
    site.run_for(SHORT + 200)
    assert (site.slurm.reservations().fences, site.job(large.id).priority) == ({}, FIRST)


def test_a_job_with_no_room_is_first_in_line_until_it_runs(tmp_path):
    site, large, guest = full_site(tmp_path)
    rival = site.cluster.submit(4, priority=99)
    site.report(min(large.nodes))
    site.run_for(1000)
    assert site.slurm.reservations().fences == {}
    site.cluster.end_job(guest.id, "COMPLETED")
    site.run_for(30)
    again = site.job(large.id)
    assert (again.state, again.priority, again.marks.priority) == ("RUNNING", large.priority, 0)
    assert site.job(rival).state == "PENDING"


def test_no_restart_that_its_owner_asks_for_puts_a_job_first(tmp_path):
    site, large, _ = full_site(tmp_path)
    site.ask(large, Cause.OWNER)
    site.at_each_sleep = lambda: (
        site.job(large.id).on_nodes or site.cluster.change_job(large.id, excluded=large.nodes)
    )
    site.run_for(400)
    assert (site.job(large.id).state, site.job(large.id).priority) == ("PENDING", large.priority)
