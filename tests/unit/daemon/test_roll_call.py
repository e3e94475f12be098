"""What the daemon does about a silent node, and about one that comes back."""

import socket
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from harness.cluster import wait
from harness.memory import Site
from slurm_nvl.daemon.records import read_records
from slurm_nvl.daemon.roll_call import RollCall
from slurm_nvl.daemon.state import HistoryFile
from slurm_nvl.files.datagrams import decode, encode
from slurm_nvl.files.knock import knock
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Died, Ping, Present
from slurm_nvl.model.reports import CLEAN, ONLY_CUT_OFF, with_report
from slurm_nvl.model.roll_call import STOPS_WITHIN
from slurm_nvl.model.settings import Config
from slurm_nvl.model.silence import Address, Silence
from slurm_nvl.policy.drains.roll import Standing, standings
from stories import after, assert_recovered, with_spares


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path))


def kinds_of_steps(site):
    return {step.kind for step in site.steps()} - {"SetSpares"}


@pytest.mark.parametrize(("failing", "due"), [(True, STOPS_WITHIN), (False, 25)])
def test_a_dead_nodes_job_is_recovered_at_once_only_if_its_work_has_failed(site, failing, due):
    job, rival = site.start(8, marks=Marks(4, signal=12)), site.start(8)
    victim = min(job.nodes)

    def die():
        site.silent[victim] = site.time(), True
        site.cluster.change_job(job.id, died=Died.WORK if failing else None)
        site.wake()

    began = after(site, 5, die)
    site.run_for(60)
    steps = {step.kind: step.at for step in reversed(site.steps())}
    assert due <= steps["Drain"] - began <= due + 1.5 and "Warn" not in steps
    assert_recovered(site, job, rival, victim)


@pytest.mark.parametrize(("answers", "drains"), [(True, 1), (False, 2)])
def test_a_node_that_is_resumed_gets_the_time_to_answer_the_roll_call(site, answers, drains):
    job = site.start(12)  # which then waits in its fence, for want of spares
    for spare in ("r01n05", "r01n06"):
        site.slurm.drain_node(spare, "cabling", "")
    site.silent["r01n01"] = (site.time() - 60, True)
    site.run_for(5)
    assert site.job(job.id).queued
    site.slurm.resume_node("r01n01", "")
    after(site, 1, lambda: answers and site.silent.clear())  # by the next round
    site.run_for(10)
    assert [step.kind for step in site.steps()].count("Drain") == drains


@pytest.mark.parametrize(("idle", "other"), [("n05", "n06"), ("n06", "n05")])
def test_a_blip_and_an_idle_nodes_silence_lead_to_nothing_and_it_replaces_no_node(
    site, idle, other
):
    job = site.start(4)
    rack = min(job.nodes)[:3]
    site.silent = {min(job.nodes): (site.time(), True), rack + idle: (0, True)}
    after(site, 20, lambda: site.silent.pop(min(job.nodes)))
    site.run_for(60)
    assert {step.kind for step in site.steps()} == {"SetSpares"}
    site.report(max(job.nodes))
    site.run_for(20)
    assert site.job(job.id).nodes - job.nodes == {rack + other}
    assert site.job(job.id).marks.restarts == 1 and site.cluster.nodes[rack + idle].in_service


def test_a_blip_restarts_no_job_on_a_node_that_another_jobs_recovery_has_left(site):
    stuck = site.start(4)
    site.cluster.change_node(dead := min(stuck.nodes), add={"not_responding"})
    site.report(max(stuck.nodes))
    site.run_for(30)
    node = min(stuck.nodes - {dead})
    newcomer = site.start(1)
    site.cluster.change_job(newcomer.id, nodes=frozenset({node}))
    assert node in site.slurm.reservations().fences[stuck.id].origin

    site.silences = lambda: {node: Silence(6, stopped=True)}
    site.run_for(10)

    assert (site.job(newcomer.id).marks.restarts, site.cluster.nodes[node].in_service) == (0, True)


def test_a_crowd_is_an_alert_and_no_fault(site, caplog):
    job = site.start(8)
    site.silences = lambda: dict.fromkeys(job.nodes, Silence(999, True, in_a_crowd=True))
    site.run_for(30)
    assert "fell silent together" in caplog.text
    assert {step.kind for step in site.steps()} == {"SetSpares"}


@pytest.mark.parametrize(
    ("fields", "proof"),
    [({}, False), ({"requeue": False}, True), ({"batch": False}, True)],
    ids=["no proof", "no requeue", "interactive"],
)
def test_without_proof_or_a_restart_to_make_a_silent_node_is_left_to_slurm(site, fields, proof):
    job = site.start(4, **fields)
    site.silent = {min(job.nodes): (site.time(), proof)}
    site.cluster.change_job(job.id, died=Died.WORK)
    site.run_for(120)
    assert kinds_of_steps(site) == set()


@pytest.mark.parametrize("roll_call", [True, False])
def test_a_node_that_may_not_have_heard_of_the_requeue_is_not_set_down(site, roll_call):
    job = site.start(4)
    cut_off, victim = min(job.nodes), max(job.nodes)
    site.cluster.change_node(cut_off, add={"not_responding"})
    site.silent = {cut_off: (site.time(), False)} if roll_call else {}
    site.report(victim)
    site.run_for(120)
    assert site.job(job.id).state == "COMPLETING" and "SetDown" not in kinds_of_steps(site)

    site.silent = {cut_off: (site.time(), True)}
    site.run_for(20)
    assert site.job(job.id).state == "RUNNING"
    assert site.job(job.id).nodes.isdisjoint({cut_off, victim})


def test_nor_is_it_drained_without_proof_if_its_job_is_restarted_for_another_reason(site):
    job = site.start(4)
    site.cluster.change_node(min(job.nodes), add={"not_responding"})
    site.report(victim := max(job.nodes))
    site.run_for(120)
    assert {step.node for step in site.steps() if step.kind == "Drain"} == {victim}


def test_a_job_that_fails_beside_a_node_that_its_rack_reaches_blames_no_node(site):
    job = site.start(4)
    site.cluster.change_node(min(job.nodes), add={"not_responding"})
    site.cluster.change_job(job.id, died=Died.SCRIPT)
    site.silences = lambda: {min(job.nodes): Silence(0, may_work=True)}
    site.run_for(60)
    assert kinds_of_steps(site) == set()


@pytest.mark.parametrize("only_cut_off", [True, False])
def test_a_node_that_was_only_cut_off_returns_at_once_and_unblamed(site, only_cut_off):
    victim = min(site.start(4).nodes)
    site.silent = {victim: (site.time(), True)}
    site.run_for(60)
    assert site.cluster.nodes[victim].failed

    site.silent = {}
    report = with_report("", ONLY_CUT_OFF if only_cut_off else "3", CLEAN)
    site.slurm.set_node_comment(victim, report)
    site.run_for(5)

    folder = Path(site.config.daemon.state_dir)
    history, faults = (
        HistoryFile(folder, None).load(),
        read_records(folder / "journal.sqlite").faults,
    )
    blamed = [] if only_cut_off else [victim]
    assert site.cluster.nodes[victim].in_service == only_cut_off
    assert (list(history.drains), [fault.node for fault in faults]) == (blamed, blamed)
    assert (history.returned, history.drains_within_the_hour(site.time())) == ({}, len(blamed))


@pytest.mark.parametrize(("lost_after", "dated_before"), [(220, 220), (480, 480), (2000, 400)])
def test_a_crash_that_is_left_to_slurm_is_dated_by_any_daemons_first_missed_call(
    site, lost_after, dated_before
):
    """After a longer time the node has only lacked a watcher, and 4/3 of a time-out is taken."""
    victim = min(site.cluster.nodes)
    for _ in range(2):
        site.unanswered = {victim: site.time()}.copy
        site.run_for(lost_after / 2)
    site.cluster.change_node(victim, add={"down", "not_responding"}, reason="Not responding")
    lost_at = site.time()
    site.run_for(5)
    (fault,) = read_records(Path(site.config.daemon.state_dir) / "journal.sqlite").faults
    assert lost_at - fault.at == pytest.approx(dated_before, abs=2)


def test_a_node_is_asked_to_stop_only_what_would_be_restarted(site):
    plain, final = site.start(1), site.start(1, requeue=False)
    snapshot = site.slurm.snapshot()
    found = standings(snapshot, site.config)
    assert [found[min(job.nodes)].restartable for job in (plain, final)] == [(plain.id,), None]
    paused = replace(snapshot, reservations=replace(snapshot.reservations, pause="a drill"))
    assert {node.restartable for node in standings(paused, site.config).values()} == {None}


@pytest.mark.parametrize(
    "junk", [b"", b"nvl roll call?", b"\x93\xa4Ping\xa1\xff\x00", b"\x91" * 8000]
)
def test_what_is_no_message_is_ignored(junk):
    assert (decode(junk), decode(encode(Ping("a", 1)))) == (None, Ping("a", 1))


def test_an_answer_counts_from_any_address_and_a_machine_that_answers_is_not_silent():
    with (
        socket.create_server(("127.0.0.1", 0)) as slurmd,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(type=socket.SOCK_DGRAM) as other_interface,
    ):
        address = Address(*slurmd.getsockname())
        udp.bind(address)
        other_interface.bind(("127.0.0.2", 0))
        roll_call, nodes = RollCall(Config(), lambda: {"a": address}, list), {"a": Standing(("a",))}
        roll_call.learn_addresses()

        def present():
            call, daemon = udp.recvfrom(999)
            other_interface.sendto(encode(Present(decode(call).token, "a", 1, True)), daemon)

        def is_heard():
            answering = threading.Thread(target=present)
            answering.start()
            roll_call.call(nodes)
            answering.join()
            return roll_call.answering

        wait("an answer", is_heard)
        assert roll_call.unanswered() == {}
        roll_call.call(nodes)
        assert (roll_call.silences(), roll_call.answering) == ({}, set())
        first_missed = roll_call.unanswered()["a"]
        roll_call.call(nodes)
        assert roll_call.unanswered() == {"a": first_missed}
    assert knock(address)  # which is refused
