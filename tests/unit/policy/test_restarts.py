"""What a restart keeps, and what a failed job waits for, decided on synthetic snapshots."""

from dataclasses import replace

import pytest

from harness.memory import Killed, Site
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.settings import Config, RecoverySettings
from slurm_nvl.model.snapshot import Reservation
from slurm_nvl.policy.recovery.successors import released_by
from slurm_nvl.policy.time_left import restart_limit
from snapshots import DRAINED, NOW, REPORT, fence, job, nodes, snapshot, steps

HOUR = 3600
OURS = {"qos": "capped", "account": "research", "array_task": "1_0"}


def waiting(number, **fields):
    user = fields.pop("user", "ada")
    return replace(job(number, "", "PENDING", size=16, **fields), user=user)


@pytest.mark.parametrize(
    ("fields", "competes"),
    [
        ({"reason": "QOSGrpNodeLimit", "user": "bob", "qos": "capped"}, True),
        ({"reason": "QOSGrpGRESRunMinutes", "qos": "capped"}, True),
        ({"reason": "AssocGrpGRES", "user": "bob", "account": "vision"}, True),
        ({"reason": "QOSMaxNodePerUserLimit"}, True),
        ({"reason": "QOSMaxNodePerUserLimit", "user": "bob"}, False),
        ({"reason": "AssocMaxJobsLimit", "user": "bob"}, False),
        ({"reason": "MaxNodePerAccount", "user": "bob", "account": "research"}, True),
        ({"reason": "MaxNodePerAccount", "account": "vision"}, False),
        ({"reason": "JobArrayTaskLimit", "array_task": "1_1"}, True),
        ({"reason": "JobArrayTaskLimit", "array_task": "5_1"}, False),
        ({"reason": "QOSMaxWallDurationPerJobLimit"}, False),
        ({"reason": "QOSMinGRES"}, False),
        ({"reason": "QOSGrpNodeLimit", "priority": 0}, False),
        ({"reason": "Licenses"}, False),
        ({"reason": "None", "account": "research"}, True),
        ({"reason": "Resources"}, False),
        ({"reason": "Dependency"}, False),
    ],
)
def test_the_guard_stands_only_where_a_waiting_job_could_take_the_freed_share(fields, competes):
    state = snapshot(job(1, "a[01-16]", **OURS), waiting(9, **fields), changed={"a05": REPORT})
    guard = "start no job on a[05,18],b[01-18],c[01-18], so that job 1 keeps its quota"
    assert steps(state)[0] == (guard if competes else "drain a05 (nvl: Xid 79)")


def test_no_guard_stands_for_a_job_that_waits_for_room_or_where_it_is_switched_off():
    rival = waiting(9, reason="QOSGrpNodeLimit")
    no_room = snapshot(job(1), job(2, "c[01-16]"), rival, changed={"a[05,17-18]": DRAINED})
    assert not [step for step in steps(no_room) if "quota" in step]
    state = snapshot(job(1), rival, changed={"a05": REPORT})
    assert "quota" in steps(state)[0]
    assert "quota" not in steps(state, Config(recovery=RecoverySettings(quota_hold=0)))[0]


@pytest.mark.parametrize("point", range(1, 17))
def test_a_daemon_that_is_killed_at_any_write_leaves_no_guard_behind(tmp_path, point):
    site = Site(tmp_path)
    site.daemon().run_once()
    running = site.start(4, account="research")
    rival = site.cluster.submit(4, account="research")  # which the scheduler has not yet seen
    site.report(min(running.nodes))
    writes = iter(range(1, 100))

    def maybe_die():
        if next(writes) == point:
            raise Killed

    site.at_each_write = maybe_die
    with pytest.raises(Killed):
        site.run_for(10)
    site.at_each_write = lambda: None
    site.run_for(10)
    assert running.nodes - site.job(running.id).nodes == {min(running.nodes)}
    assert (site.job(rival).state, site.slurm.reservations().guard) == ("RUNNING", None)
    assert site.job(rival).started >= site.job(running.id).started


def window(start, on="a01", **fields):
    return Reservation("window", nodes(on), NOW + start, NOW + start + HOUR, **fields)


@pytest.mark.parametrize(
    ("reserved", "fields", "minutes"),
    [
        (window(4 * HOUR), {}, 239),
        (window(11 * HOUR), {}, 600),
        (window(4 * HOUR, on="c01"), {}, 600),
        (window(4 * HOUR, whole_nodes=False), {}, 600),
        (window(HOUR), {}, 600),  # it was made over the running job, which it would cut short
        (window(4 * HOUR), {"reservation": "window"}, 600),
        (window(11 * HOUR), {"deadline": NOW + 5 * HOUR}, 299),
    ],
)
def test_a_restart_is_shortened_only_to_a_boundary_that_its_run_kept_to(reserved, fields, minutes):
    running, state = job(1, time_limit=10 * HOUR, **fields), snapshot(foreign=[reserved])
    lost_run = replace(fence(1), ran=NOW - 6 * HOUR, limit=10 * HOUR)
    assert restart_limit(running, lost_run, state) == 60 * minutes


def test_a_job_that_is_given_up_gets_its_own_time_limit_back():
    shortened = job(1, "", "PENDING", {"limit": 600}, time_limit=HOUR, reservation="nvl-fence-1")
    state = snapshot(shortened, changed={"a05": DRAINED}, fences=[fence(1, cause="a05", age=999)])
    assert "start job 1 in no reservation, with a time limit of 600 min" in steps(state)


def test_a_deadline_is_made_safe_before_the_requeue():
    hurried = job(1, time_limit=10 * HOUR, started=NOW - 6 * HOUR, deadline=NOW + 4 * HOUR)
    taken = steps(snapshot(hurried, changed={"a05": REPORT}))
    at = taken.index("let job 1 make do with 235 min, to meet its deadline")
    assert taken[at + 1] == "requeue job 1: a05 failed"


@pytest.mark.parametrize("controller_has_restarted", [True, False])
def test_a_drain_that_a_controller_lost_is_made_again_and_counts_once(
    tmp_path, controller_has_restarted
):
    site = Site(tmp_path)
    site.report("r01n02")
    site.run_for(2)
    site.cluster.change_node("r01n02", remove={"drain"}, reason="", comment="")
    if controller_has_restarted:
        site.cluster.started = site.cluster.now
    site.run_for(20)
    reason = "nvl: Xid 79" if controller_has_restarted else ""
    assert site.cluster.nodes["r01n02"].reason == reason
    seen = [step.kind for step in site.steps() if step.kind in ("NodeOut", "NodeBack")]
    assert seen == (["NodeOut"] if controller_has_restarted else ["NodeOut", "NodeBack"])


ENDED = {"finished": NOW - 5, "name": "train"}
EARLY = {"submitted": NOW - 99, "eligible": NOW - 99}


@pytest.mark.parametrize(
    ("other", "counts"),
    [
        (waiting(9, dependency="afterany:1(unfulfilled)", user="bob"), True),
        (waiting(9, dependency="afterok:7(unfulfilled),afternotok:1(unfulfilled)"), True),
        (waiting(9, dependency="afterany:12(unfulfilled)"), False),
        (waiting(9, dependency="afterok:1(failed)"), False),
        (waiting(9, dependency="singleton(unfulfilled)", name="train"), True),
        (waiting(9, dependency="singleton(unfulfilled)", name="other"), False),
        (waiting(9, submitted=NOW - 99, eligible=NOW - 4), True),
        (waiting(9, submitted=NOW - 99, eligible=NOW - 4, troubled=True), False),
        (waiting(9, submitted=NOW - 99, eligible=NOW + 60), False),
        (waiting(9, **EARLY), False),
        (waiting(9, name="train", submitted=NOW - 2, eligible=NOW - 2), True),
        (waiting(9, name="other", submitted=NOW - 2, eligible=NOW - 2), False),
        (job(9, "c01", name="train", started=NOW - 2, **EARLY), True),
        (job(9, "c01", name="train", started=NOW - 50, **EARLY), False),
        (job(9, "c01", name="other", started=NOW - 2, **EARLY), False),
    ],
)
def test_what_counts_as_a_successor_of_a_job_that_has_reached_failed(other, counts):
    failed = job(1, state="FAILED", **ENDED)
    assert (released_by(failed, snapshot(failed, other)) == other) is counts


@pytest.mark.parametrize("exited", [False, True])
def test_a_silent_node_is_blamed_only_once_its_job_has_exited(exited):
    silent = {"states": frozenset({"allocated", "not_responding"})}
    taken = steps(snapshot(job(1, died=Died.SCRIPT if exited else None), changed={"a05": silent}))
    assert ("requeue job 1: a05 failed" in taken) is exited


def test_a_job_that_ignores_its_signal_has_it_once_and_is_requeued_after_the_wait(tmp_path):
    site = Site(tmp_path)
    site.daemon().run_once()
    running = site.start(4, marks=Marks(4, signal=12))
    site.report(min(running.nodes))
    site.run_for(19)
    assert (site.job(running.id).nodes, site.cluster.output[running.id]) == (
        running.nodes,
        ["SIG12"],
    )
    site.run_for(10)
    now = site.job(running.id)
    assert (running.nodes - now.nodes, now.marks.leave) == ({min(running.nodes)}, 0)
    assert site.cluster.output[running.id] == ["SIG12"]


@pytest.mark.parametrize(
    ("fields", "faulty", "revived"),
    [
        ({}, "a05", True),
        ({}, "b05", False),
        ({"started": NOW - 11}, "a05", False),  # it had its hold, or the fault came too late
        ({"state": "COMPLETED"}, "a05", False),
        ({"state": "CANCELLED"}, "a05", False),
        ({"requeue": False}, "a05", False),
    ],
)
def test_a_job_too_short_for_a_hold_is_revived_if_its_node_fails_within_the_grace(
    fields, faulty, revived
):
    brief = {"state": "FAILED", "started": NOW - 3, "finished": NOW - 2, "array_task": "1_0"}
    taken = steps(snapshot(job(1, "a[01-16]", **brief | fields), changed={faulty: REPORT}))
    assert ("requeue job 1_0: a05 failed" in taken) is revived


def test_a_job_too_short_for_a_hold_runs_again_once_and_in_place(tmp_path):
    site = Site(tmp_path)
    site.cluster.epilog = lambda variables: None
    site.daemon().run_once()
    brief = site.start(4)
    site.cluster.end_job(brief.id, "FAILED")
    site.run_for(3)
    site.report(min(brief.nodes))
    site.run_for(5)
    now = site.job(brief.id)
    assert (now.state, now.marks.restarts) == ("RUNNING", 1)
    assert (brief.nodes - now.nodes, site.slurm.reservations().fences) == ({min(brief.nodes)}, {})


def test_the_owner_of_a_job_that_has_ended_is_told_once_that_it_stays_so(tmp_path):
    site = Site(tmp_path)
    site.cluster.epilog = lambda variables: None
    site.daemon().run_once()
    brief = site.start(4, requeue=False)
    site.cluster.end_job(brief.id, "FAILED")
    site.run_for(3)
    site.report(min(brief.nodes))
    site.run_for(15)
    (told,) = [step.what for step in site.steps() if step.kind == "Tell"]
    assert told.endswith("as it may not be requeued")
