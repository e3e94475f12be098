"""What every Backend does, and what it refuses. The cluster is one rack with no daemon."""

import contextlib
from dataclasses import replace

import pytest

from slurm_nvl.model.closure import Closure
from slurm_nvl.model.errors import JobEnded, JobStarted, NoAnswer, SlurmError
from slurm_nvl.model.fence import Fence
from slurm_nvl.model.guard import Guard
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.snapshot import HEAVY, LAST_SPARES, SHORT, SPARES, SPARES_LEASE


def nodes(listed):
    return frozenset(expand(listed))


def fence(site, job, listed, seconds=120, **fields):
    now = int(site.time())
    return Fence(job, "researcher", nodes(listed), nodes("r01n01"), now, now + seconds, **fields)


def job_in(site, job, state):
    def found():
        current = site.slurm.job(job)
        return current if current.state == state else None

    return site.wait(f"job {job} to be {state}", found)


def running(site, size, **options):
    job = job_in(site, site.submit(size, **options), "RUNNING")
    site.wait("its step", lambda: site.slurm.step_nodes(int(job.id), 0))
    return job


@contextlib.contextmanager
def refused(kind=SlurmError):
    with pytest.raises(kind) as raised:
        yield
    assert not isinstance(raised.value, NoAnswer)


def test_reading(site):
    slurm, job = site.slurm, running(site, 4)
    seen = slurm.snapshot()
    assert [(rack.name, rack.nodes) for rack in seen.racks] == [("r01", expand("r01n[01-18]"))]
    assert (slurm.topology().blocks, slurm.topology().sizes) == (seen.racks, (18,))
    assert slurm.racks({"r01n02", "other"})[0].nodes == ("r01n02",)
    assert {name for name, node in seen.nodes.items() if "allocated" in node.states} == job.nodes
    assert (job.user, job.partitions, job.size, job.batch) == ("researcher", ("gpu",), 4, True)
    assert seen.jobs == slurm.jobs() == {job.id: slurm.find(job.id)}
    assert abs(seen.now - site.time()) < 60
    assert slurm.step_nodes(int(job.id), 0) == tuple(sorted(job.nodes))
    assert (slurm.job("99"), slurm.find("99"), slurm.step_nodes(int(job.id), 7)) == (None, None, ())
    assert (slurm.setting("TopologyPlugin"), slurm.setting("Nonsense")) == ("topology/block", "")
    assert slurm.blockless_partitions() == set()
    assert {node.weight for node in seen.nodes.values()} == {1}
    with refused():
        slurm.node("other")
    slurm.reconfigure()
    assert slurm.job(job.id).state == "RUNNING"


def test_draining_and_resuming_a_node(site):
    slurm, job = site.slurm, running(site, 2)
    name = min(job.nodes)
    with refused():
        slurm.resume_node(name, "")
    with refused():
        slurm.drain_node(name, "", "")
    with refused():
        slurm.drain_node("other", "why", "")
    slurm.drain_node(name, "nvl: Xid 79", "bay 7")
    node = slurm.node(name)
    assert (node.drained_by_us, node.reason, node.comment) == (True, "nvl: Xid 79", "bay 7")
    assert abs(node.since - site.time()) < 60
    assert (slurm.job(job.id).state, "down" in node.states) == ("RUNNING", False)
    slurm.resume_node(name, "")
    node = slurm.node(name)
    assert (node.in_service, node.drained_by_us, node.comment) == (True, False, "")


def test_a_node_that_is_set_down_requeues_its_job_or_ends_it(site):
    slurm, kept, lost = site.slurm, running(site, 2), running(site, 2, requeue=False)
    with refused():
        slurm.requeue(lost)
    for job in (kept, lost):
        slurm.set_node_down(max(job.nodes), "smoke")
    down = {name for name, node in slurm.nodes().items() if "down" in node.states}
    assert down == {max(kept.nodes), max(lost.nodes)}
    assert job_in(site, kept.id, "PENDING").troubled
    job_in(site, lost.id, "NODE_FAIL")


def test_a_requeued_job_waits_until_it_is_given_a_start_time(site):
    slurm, job = site.slurm, running(site, 2)
    with refused(JobStarted):
        slurm.update_job(job, start_at=int(site.time()) + 5)
    slurm.requeue(job)
    waiting = job_in(site, job.id, "PENDING")
    assert (waiting.nodes, waiting.waits_for_nodes) == (frozenset(), False)
    with refused():
        slurm.requeue(waiting)
    marks = Marks(2, restarts=1, note="restarted", site_text="theirs", unknown=("later=1",))
    slurm.update_job(waiting, marks=marks, start_at=waiting.submitted + 1, priority=77)
    again = job_in(site, job.id, "RUNNING")
    assert (again.marks, again.priority) == (marks, 77)


def test_a_job_that_has_ended_is_requeued_only_by_one_who_knows_that(site):
    slurm, job = site.slurm, running(site, 2)
    site.fail(job.id)
    failed = job_in(site, job.id, "FAILED")
    assert (failed.nodes, failed.troubled) == (job.nodes, True)
    slurm.requeue(job)
    with refused(JobEnded):
        slurm.signal(job.id, "USR2", script=True)
    with refused():
        slurm.notify(failed, "too late")
    with contextlib.suppress(JobEnded):  # only some releases refuse it
        slurm.update_job(failed, marks=Marks(note="ended"))
    assert slurm.job(job.id).state == "FAILED"
    slurm.requeue(failed)
    job_in(site, job.id, "PENDING")
    with refused(JobEnded):
        slurm.requeue(replace(failed, id="99"))


def test_signals_messages_and_holds(site):
    slurm, job = site.slurm, running(site, 18)
    slurm.signal(job.id, "USR2", script=True)
    slurm.notify(job, "a message")
    site.wait("both", lambda: all(word in site.output(job.id) for word in ("SIGUSR2", "a message")))
    second = site.submit(2)
    site.hold(second)
    assert slurm.job(second).held_on_purpose
    slurm.release(slurm.job(second))
    site.wait("it to wait for nodes", lambda: slurm.job(second).waits_for_nodes)


def test_a_step_is_ended_and_a_node_taken_out_of_a_job_that_runs_on(site):
    slurm, job = site.slurm, running(site, 3)
    first, _, last = sorted(job.nodes)

    def ours():
        return [step for step in slurm.steps(job) if step.supervised]

    site.start_step(job, "a b|c@nvl", last)
    (step,) = site.wait("the step", ours)
    assert (step.name, step.nodes) == ("a b|c@nvl", {last})
    for _ in range(2):
        slurm.end_steps(job, [step.number])
        site.wait("its end", lambda: not ours())
    with pytest.raises(SlurmError):
        slurm.shrink(job, {first})
    slurm.shrink(job, {last})
    shrunk = slurm.job(job.id)
    assert (shrunk.state, shrunk.started) == ("RUNNING", job.started)
    assert shrunk.nodes == job.nodes - {last}
    slurm.requeue(shrunk)
    job_in(site, job.id, "PENDING")
    slurm.shrink(shrunk, {min(shrunk.nodes - {first})})  # which comes too late
    assert slurm.job(job.id).required == frozenset()
    slurm.cancel(job)
    job_in(site, job.id, "CANCELLED")


def test_a_fence_keeps_its_nodes_for_the_job_that_is_let_in(site):
    slurm = site.slurm
    ours = fence(
        site, "2", "r01n[03-06]", failed=nodes("r01n01"), opened=5, unknown=(("a", "b c"),)
    )
    slurm.create_fence(ours)
    stored = slurm.reservations().fences["2"]
    assert (replace(stored, until=ours.until), abs(stored.until - ours.until) < 5) == (ours, True)
    rival, job = site.submit(16), site.submit(4)
    site.hold(job)
    with refused():
        slurm.update_job(slurm.job(job), reservation="nvl-fence-9")
    slurm.update_job(slurm.job(job), reservation=ours.name)
    slurm.release(slurm.job(job))
    assert job_in(site, job, "RUNNING").nodes == ours.nodes
    assert slurm.job(rival).state == "PENDING"
    with refused():
        slurm.delete_fence(ours)
    slurm.update_job(slurm.job(job), reservation="")
    slurm.delete_fence(ours)
    assert (slurm.reservations().fences, slurm.job(job).state) == ({}, "RUNNING")
    for change in (slurm.delete_fence, slurm.update_fence):
        with refused():
            change(ours)


def test_which_reservations_a_fence_may_overlap(site):
    slurm = site.slurm
    site.reserve("team", "r01n[01-02]", "researcher")
    site.reserve("repairs", "r01n03", "root", maintenance=True)
    slurm.create_spares(nodes("r01n18"))
    first = fence(site, "1", "r01n[17-18]")
    slurm.create_fence(first)
    for job, listed in (("1", "r01n05"), ("2", "r01n17"), ("2", "r01n02"), ("2", "other")):
        with refused():
            slurm.create_fence(fence(site, job, listed))
    with refused():
        slurm.update_fence(replace(first, nodes=nodes("r01n02")))
    slurm.create_fence(fence(site, "2", "r01n02", overlap=True))
    slurm.create_fence(fence(site, "3", "r01n03", serves="9"))
    slurm.update_fence(replace(first, nodes=nodes("r01n16"), since=7))
    held = slurm.reservations()
    assert (held.fences["1"].nodes, held.fences["1"].since) == (nodes("r01n16"), 7)
    assert (held.fences["2"].overlap, list(held.moves)) == (True, ["3"])
    assert {name: each.maintenance for name, each in held.foreign.items()} == {
        "team": False,
        "repairs": True,
    }
    with refused():
        slurm.update_job(running(site, 1), reservation="repairs")


def test_a_fence_that_expires_leaves_its_job_running(site):
    slurm, job = site.slurm, running(site, 2)
    ours = replace(fence(site, job.id, "r01n01", seconds=3), nodes=job.nodes)
    slurm.create_fence(ours)
    slurm.update_job(job, reservation=ours.name)
    site.wait("the fence to go", lambda: not slurm.reservations().fences)
    assert (slurm.job(job.id).state, slurm.job(job.id).reservation) == ("RUNNING", "")


def test_last_spares_keep_long_jobs_out_and_weights_are_set(site):
    slurm = site.slurm
    slurm.create_spares(nodes("r01n18"), LAST_SPARES)
    slurm.update_spares(nodes("r01n[01-02]"), LAST_SPARES)
    assert slurm.reservations().last_spares == nodes("r01n[01-02]")
    assert running(site, 16).nodes == nodes("r01n[03-18]")
    short = site.submit(2)
    site.wait("it to be passed over", lambda: slurm.job(short).reason != "None")
    slurm.update_job(slurm.job(short), minutes=SHORT // 60)
    assert job_in(site, short, "RUNNING").nodes == nodes("r01n[01-02]")
    slurm.delete_spares(LAST_SPARES)
    assert not slurm.reservations().spare_nodes

    slurm.set_weight(nodes("r01n[04-05]"), HEAVY + 1)
    heavy = [node for node in slurm.nodes().values() if node.weight != 1]
    assert [(node.name, node.own_weight) for node in heavy] == [("r01n04", 1), ("r01n05", 1)]
    slurm.set_weight(nodes("r01n[04-05]"), 1)


def test_spares_serve_only_the_jobs_that_are_let_in(site):
    slurm = site.slurm
    with refused():
        slurm.update_spares(nodes("r01n18"))
    slurm.create_spares(nodes("r01n18"))
    with refused():
        slurm.create_spares(nodes("r01n17"))
    slurm.update_spares(nodes("r01n[17-18]"))
    spares = slurm.reservations().spares
    assert spares.nodes == nodes("r01n[17-18]")
    assert abs(spares.end - site.time() - SPARES_LEASE) < 60
    assert running(site, 16).nodes.isdisjoint(spares.nodes)
    borrower = site.submit(2)
    site.wait("it to be passed over", lambda: slurm.job(borrower).reason != "None")
    slurm.update_job(slurm.job(borrower), reservation=SPARES)
    assert job_in(site, borrower, "RUNNING").nodes == spares.nodes
    with refused():
        slurm.delete_spares()
    site.cancel(borrower)
    job_in(site, borrower, "CANCELLED")
    slurm.delete_spares()
    assert slurm.reservations().spares is None


def test_a_closed_rack_starts_no_job_even_from_a_reservation(site):
    slurm, closure = site.slurm, Closure("r01", nodes("r01n[01-18]"), "a & b=c\n", by_daemon=True)
    earlier = running(site, 2)
    site.reserve("team", "r01n[17-18]", "researcher")
    with refused():
        slurm.update_closure(closure)
    slurm.create_closure(closure)
    with refused():
        slurm.create_closure(closure)
    assert slurm.reservations().closed == {"r01": closure}
    slurm.update_closure(replace(closure, by_daemon=False))
    assert not slurm.reservations().closed["r01"].by_daemon
    job = site.submit(1)
    ours = fence(site, job, "r01n09")
    slurm.create_fence(ours)
    slurm.update_job(slurm.job(job), reservation=ours.name)
    passed_over = site.submit(1)
    site.wait("the scheduler", lambda: slurm.job(passed_over).reason != "None")
    assert (slurm.job(job).state, slurm.job(earlier.id).state) == ("PENDING", "RUNNING")
    slurm.delete_closure(closure)
    job_in(site, passed_over, "RUNNING")


def test_a_pause_is_in_no_jobs_way(site):
    slurm = site.slurm
    with refused():
        slurm.unpause()
    slurm.pause("for\nan=upgrade")
    with refused():
        slurm.pause("again")
    held = slurm.reservations()
    assert (held.pause, held.foreign) == ("for an upgrade", {})
    running(site, 18)
    slurm.unpause()
    assert slurm.reservations().pause is None


def test_a_guard_keeps_jobs_off_its_nodes_until_it_is_deleted(site):
    slurm, until = site.slurm, int(site.time()) + 120
    site.reserve("team", "r01n18", "root")
    guard = Guard(frozenset({"7", "8"}), nodes("r01n[01-18]"), until)
    with refused():
        slurm.update_guard(guard)
    slurm.create_guard(guard)
    with refused():
        slurm.create_guard(guard)
    slurm.create_fence(fence(site, "7", "r01n17"))
    job = site.submit(4)
    site.wait("Slurm to pass it over", lambda: slurm.job(job).reason != "None")
    slurm.update_guard(smaller := replace(guard, jobs=frozenset({"7"}), nodes=nodes("r01n[03-18]")))
    held = slurm.reservations()
    assert (replace(held.guard, until=until), list(held.foreign)) == (smaller, ["team"])
    assert slurm.job(job).state == "PENDING"
    slurm.delete_guard()
    job_in(site, job, "RUNNING")
    with refused():
        slurm.delete_guard()


def test_a_waiting_jobs_time_limit_and_least_time(site):
    site.reserve("all", "r01n[01-18]", "root")
    slurm, number = site.slurm, site.submit(1)
    slurm.update_job(slurm.job(number), minutes=90)
    slurm.update_job(slurm.job(number), least_minutes=30)
    assert (slurm.job(number).time_limit, slurm.job(number).least_time) == (5400, 1800)
