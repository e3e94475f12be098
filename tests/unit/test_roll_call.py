"""Which silent nodes are dead, and what a node does when it is cut off."""

import socket
import threading

import pytest

from harness.cluster import wait
from harness.memory import Site
from slurm_nvl.daemon.roll_call import RollCall
from slurm_nvl.files.knock import knock
from slurm_nvl.health import presence
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import Config, GuardrailSettings
from slurm_nvl.model.silence import CALL, PRESENT, Address, Answer, Silence
from slurm_nvl.policy.drains.roll import Roll
from test_lookout import after
from test_loop import assert_recovered, with_spares

NODES = [f"n{number}" for number in range(12)]


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path))


def roll_of(host=lambda name: name):
    roll = Roll(crowd=4)
    roll.take_addresses({name: Address(host(name), 1) for name in NODES})
    roll.record(0, NODES, {}, NODES)
    return roll


def call(roll, at, knocked):
    roll.record(at, set(NODES) - knocked.keys(), knocked, NODES)
    return roll.silences(at)


@pytest.mark.parametrize(
    ("answer", "own_machine", "silence"),
    [
        (Answer.NONE, True, Silence(5, machine_gone=True)),
        (Answer.HUNG, True, Silence(5)),
        (Answer.ALIVE, True, None),
        (Answer.REFUSED, True, None),
        (Answer.REFUSED, False, Silence(5, machine_gone=True)),
    ],
)
def test_a_node_is_silent_only_while_its_slurmd_is_too(answer, own_machine, silence):
    roll = roll_of() if own_machine else roll_of(lambda name: "lab")
    call(roll, 2, {"n1": answer})
    assert call(roll, 7, {"n1": answer}).get("n1") == silence
    assert ("n1" in roll.answering) == bool(silence)
    assert call(roll, 8, {}) == {}


def test_the_last_of_a_crowd_to_come_back_gets_its_whole_time():
    roll = roll_of()
    for at in (2, 100):
        silences = call(roll, at, dict.fromkeys(NODES[:5], Answer.NONE))
        assert [silence.in_a_crowd for silence in silences.values()] == [True] * 5
    assert call(roll, 101, {"n0": Answer.NONE}) == {"n0": Silence(0, True, seconds_before=99)}
    assert call(roll, 111, {"n0": Answer.NONE}) == {"n0": Silence(10, True, seconds_before=99)}


def roll_that_missed_the_start(unheard):
    """And a function that calls it, with so many knocks a round, when those nodes are cut off."""
    roll = Roll(crowd=4)

    def call_with(at, cut_off, knocks=32):
        present = set(NODES).difference(unheard, cut_off)
        names = roll.to_knock(present, NODES)[:knocks]
        answers = {name: Answer.NONE if name in cut_off else Answer.ALIVE for name in names}
        roll.record(at, present, answers, NODES)
        return names, roll.silences(at)

    assert call_with(0, unheard) == ([], {})  # no slurmd is tried while no node is missed
    return call_with


@pytest.mark.parametrize(("also_cut_off", "crowd"), [(0, False), (1, False), (2, True), (3, True)])
def test_nodes_that_were_never_heard_count_toward_a_crowd_and_are_not_missed(also_cut_off, crowd):
    call_with = roll_that_missed_the_start(unheard=NODES[:3])
    _, silences = call_with(2, NODES[3 - also_cut_off : 6])
    assert silences == dict.fromkeys(NODES[3:6], Silence(0, True, crowd))


def test_a_dead_node_is_judged_once_the_unheard_of_its_crowd_are_back():
    call_with = roll_that_missed_the_start(unheard=NODES[:4])
    assert call_with(2, NODES[:5])[1]["n4"].in_a_crowd
    call_with(3, ["n4"])
    assert call_with(13, ["n4"])[1] == {"n4": Silence(10, True, seconds_before=1)}


def test_with_few_knocks_a_round_each_unheard_node_gets_its_turn():
    call_with = roll_that_missed_the_start(unheard=NODES[:10])
    rounds = [call_with(at, ["n10", "n9"], knocks=6) for at in (1, 2, 3)]
    assert [names[:2] for names, _ in rounds] == [["n10", "n0"], ["n10", "n5"], ["n10", "n9"]]
    assert [silences["n10"].in_a_crowd for _, silences in rounds] == [False, True, True]


def test_more_silent_nodes_than_a_round_can_try_are_a_crowd_whatever_the_cap(monkeypatch):
    addresses = {f"n{number}": Address("127.0.0.1", number) for number in range(100)}
    config = Config(guardrails=GuardrailSettings(drains_per_rack=99))
    roll_call = RollCall(config, lambda: addresses, lambda: None)
    roll_call._expected = set(addresses)
    monkeypatch.setattr("slurm_nvl.daemon.roll_call.knock", lambda address: Answer.NONE)
    for present in (set(addresses), set()):
        monkeypatch.setattr(roll_call, "_answers", lambda calls, present=present: present)
        roll_call.call(dict.fromkeys(addresses, CALL))
    assert {silence.in_a_crowd for silence in roll_call.silences().values()} == {True}


@pytest.mark.parametrize(
    ("gone", "failing", "due"), [(True, True, 1.5), (True, False, 25), (False, True, 25)]
)
def test_a_dead_nodes_job_is_recovered_at_once_only_if_its_work_has_failed(
    site, gone, failing, due
):
    job, rival = site.start(8, marks=Marks(4, signal=12)), site.start(8)
    victim = min(job.nodes)

    def die():
        site.silent[victim] = site.time(), gone
        site.cluster.change_job(job.id, failing=failing)
        site.wake()

    began = after(site, 5, die)
    site.run_for(60)
    steps = {step.kind: step.at for step in reversed(site.steps())}
    assert due <= steps["Drain"] - began <= due + 1.5 and "Warn" not in steps
    assert_recovered(site, job, rival, victim)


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


def test_a_crowd_is_an_alert_and_no_fault(site, caplog):
    job = site.start(8)
    site.silences = lambda: dict.fromkeys(job.nodes, Silence(999, True, in_a_crowd=True))
    site.run_for(30)
    assert "fell silent together" in caplog.text
    assert {step.kind for step in site.steps()} == {"SetSpares"}


def test_what_a_knock_finds_and_who_is_missed_on_real_sockets():
    with (
        socket.create_server(("127.0.0.1", 0)) as slurmd,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        address = Address(*slurmd.getsockname())
        udp.bind(address)
        woken = []
        roll_call = RollCall(Config(), lambda: {"a": address}, lambda: woken.append(1))

        def present():
            udp.sendto(PRESENT, udp.recvfrom(99)[1])

        def is_heard():
            answering = threading.Thread(target=present)
            answering.start()
            roll_call.call({"a": CALL})
            answering.join()
            return roll_call.answering

        wait("an answer", is_heard)
        assert roll_call.silences() == {}
        roll_call.call({"a": CALL})
        assert (roll_call.silences(), woken) == ({"a": Silence(0)}, [1])
        slurmd.accept()[0].close()  # the connection that was left waiting
        threading.Thread(target=lambda: slurmd.accept()[0].close()).start()
        assert knock(address) is Answer.ALIVE
    assert knock(address) is Answer.REFUSED


@pytest.mark.parametrize(
    ("mates", "stops"),
    [([Answer.NONE] * 3, True), ([Answer.NONE, Answer.REFUSED], False), ([], False)],
)
def test_a_node_stops_its_jobs_only_if_it_reaches_no_rack_mate(monkeypatch, tmp_path, mates, stops):
    node = presence.Presence("a", Config(), None, tmp_path, presence.Network(), str)
    node._mates, stopped = mates, []
    monkeypatch.setattr(presence, "knock", lambda answer: answer)
    monkeypatch.setattr(node, "_has_tasks", lambda: True)
    monkeypatch.setattr(node, "_stop_jobs", lambda: stopped.append(1))
    node.guard()  # no daemon has ever called
    node.heard(CALL)
    node.guard()
    assert stopped == []
    node._called -= 11
    node.guard()
    assert bool(stopped) == stops
