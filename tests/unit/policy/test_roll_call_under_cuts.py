"""The roll call's two sides, on a simulated rack whose links can each be cut in one direction."""

import itertools
import random

import pytest

from slurm_nvl.model.protocol import Present
from slurm_nvl.model.roll_call import STOPS_WITHIN
from slurm_nvl.policy.drains.contact import Contact
from slurm_nvl.policy.drains.roll import Roll, Standing

DAEMON, TICK = "daemon", 0.25


class Rack:
    def __init__(self, size=8, firewall=False):
        self.nodes = tuple(f"n{number}" for number in range(size))
        self.contacts = {name: Contact(name, lambda jobs: True) for name in self.nodes}
        for name, contact in self.contacts.items():
            contact.mates = [mate for mate in self.nodes if mate != name]
        self.standing = dict.fromkeys(self.nodes, Standing(self.nodes, ("1",), in_use=True))
        self.roll, self.now = Roll(crowd=4), 1000.0
        self.cut = set()  # (sender, receiver)
        if firewall:
            self.cut = set(itertools.product(self.nodes, self.nodes))
        self.stopped, self.silences = set(), {}
        self.dismissed_in_slurm = set()
        self.run(6)

    def isolate(self, *nodes, from_all_but=(), ways=(0, 1)):
        others = {DAEMON, *self.nodes}.difference(from_all_but)
        for pair in itertools.product(nodes, others):
            self.cut |= {pair[::-1] if way else pair for way in ways}

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            if self.now % 1 == 0:
                self._call()
            for name in self.nodes:
                self._look(name)

    def proven(self):
        return {name for name, silence in self.silences.items() if silence.stopped}

    def _call(self):
        for name, call in self.roll.calls(self.standing, str(self.now), self.now).items():
            if (DAEMON, name) not in self.cut:
                answer = self.contacts[name].answer_call(call, self.now)
                if (name, DAEMON) not in self.cut:
                    self.roll.take_answer(answer, self.now)
                    self.stopped.discard(name)
        self.silences = self.roll.silences()
        assert self.proven() <= self.stopped, "a job would run twice at once"

    def _look(self, name):
        contact = self.contacts[name]
        ping = contact.ping(self.now)
        for mate in self.dismissed_in_slurm.intersection(contact.dismissals_to_confirm(self.now)):
            contact.confirm_dismissal(mate, self.now)
        if contact.must_stop(self.now):
            self.stopped.add(name)
        for mate in contact.mates if ping else ():
            pong = (name, mate) not in self.cut and self.contacts[mate].answer_ping(ping, self.now)
            if pong and (mate, name) not in self.cut:
                contact.take_pong(pong, self.now)


@pytest.mark.parametrize("ways", [(0, 1), (0,), (1,)], ids=["both ways", "out", "in"])
def test_a_node_that_is_cut_off_stops_its_jobs(ways):
    rack = Rack()
    rack.isolate("n1", ways=ways)
    rack.run(STOPS_WITHIN + 0.25)
    assert rack.stopped == {"n1"}
    rack.run(30)
    assert (rack.stopped, rack.proven()) == ({"n1"}, {"n1"})


def test_two_nodes_that_die_together_are_both_proven_stopped():
    rack = Rack()
    rack.isolate("n1", "n2")
    rack.run(8)
    assert rack.proven() == {"n1", "n2"}


@pytest.mark.parametrize("reaching", [7, 1])
def test_a_node_that_any_rack_mate_reaches_is_alive(reaching):
    rack = Rack()
    rack.isolate("n0", from_all_but=rack.nodes[-reaching:])
    rack.run(60)
    assert (rack.stopped, rack.proven(), rack.silences["n0"].seconds) == (set(), set(), 0)


def test_a_node_whose_jobs_slurm_has_ended_is_kept_alive_by_no_rack_mate():
    rack = Rack()
    rack.isolate("n0", from_all_but=rack.nodes)
    rack.run(20)
    assert rack.silences["n0"].may_work
    rack.standing["n0"] = Standing(rack.nodes, dismissed=True)
    rack.run(10)
    assert rack.stopped == set(), "any user can send such a datagram"
    rack.dismissed_in_slurm = {"n0"}
    rack.run(10)
    assert rack.proven() == {"n0"}


def test_where_rack_mates_may_not_talk_a_daemon_that_goes_away_stops_nothing():
    rack = Rack(firewall=True)
    rack.run(10)
    rack.isolate(*rack.nodes)
    rack.run(30)
    assert rack.stopped == set()


def test_with_the_controller_cut_off_and_three_mates_off_the_rest_run_on():
    rack = Rack()
    rack.isolate(*rack.nodes, from_all_but=rack.nodes)
    rack.isolate("n1", "n2", "n3")
    rack.run(60)
    assert (rack.stopped, rack.proven()) == ({"n1", "n2", "n3"}, set())


def test_once_the_daemon_has_gone_a_node_that_is_cut_off_stops_nothing():
    rack = Rack()
    rack.isolate(*rack.nodes, from_all_but=rack.nodes)
    rack.run(20)
    rack.isolate("n1")
    rack.run(20)
    assert rack.stopped == set()


@pytest.mark.parametrize("why", ["no restart", "too few witnesses"])
def test_a_node_that_we_would_leave_to_slurm_stops_nothing(why):
    rack = Rack()
    if why == "no restart":
        rack.standing["n0"] = Standing(rack.nodes, None)
    else:
        rack.isolate(*rack.nodes[-3:])
    rack.run(15)
    rack.isolate("n0")
    rack.run(30)
    assert "n0" not in rack.stopped | rack.proven()


def test_the_last_of_a_crowd_to_come_back_gets_its_whole_time():
    rack = Rack(18)
    rack.isolate(*rack.nodes[:5])
    rack.run(100)
    assert [silence.in_a_crowd for silence in rack.silences.values()] == [True] * 5
    rack.cut = set()
    rack.isolate("n0")
    rack.run(11)
    silence = rack.silences["n0"]
    assert (silence.seconds, silence.seconds_before, silence.in_a_crowd) == (10, 100.5, False)


def test_an_answer_to_no_call_of_ours_is_ignored():
    roll = Roll(crowd=4)
    roll.calls({"a": Standing(("a",))}, "token", 1)
    assert not roll.take_answer(Present("guess", "a", 1, True), 1)
    assert not roll.take_answer(Present("token", "b", 1, True), 1)
    assert roll.answering == set()


def play_random_cuts(seed):
    """Return the nodes that were ever proven stopped. Rack._call checks each such proof."""
    chance = random.Random(seed)
    rack = Rack(chance.choice([3, 4, 7, 8]))
    ever_proven = set()
    for _ in range(30):
        if chance.random() < 0.4:
            rack.cut = set()
        nodes = chance.sample(rack.nodes, chance.choice([0, 1, 1, 1, 2, 3]))
        kept = chance.choice([(), (), nodes, rack.nodes, chance.sample(rack.nodes, 2)])
        rack.isolate(*nodes, from_all_but=kept, ways=chance.choice([(0, 1), (0,), (1,)]))
        rack.run(chance.choice([0.25, 1, 2.5, 4, 9, 17]))
        ever_proven |= rack.proven()
    return ever_proven


def test_no_cuts_make_the_daemon_take_a_working_node_for_stopped():
    assert sum(bool(play_random_cuts(seed)) for seed in range(80)) > 60
