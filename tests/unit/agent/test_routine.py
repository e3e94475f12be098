"""When the watcher's routine checks run, and what they ask of the controller."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from slurm_nvl.agent import routine
from slurm_nvl.agent.checker import Checked
from slurm_nvl.model.racks import numbered_racks

INTERVAL, DAY = 300, 86_400


class TimeIsUp(BaseException):
    pass


def play(monkeypatch, node, rack, cluster_size, seconds, results=()):
    """Return the times of the node's checks, and of those that were to ask Slurm."""
    clock, checks, turns = SimpleNamespace(now=0), [], []
    results = itertools.chain(results, itertools.repeat(Checked("healthy", "", [])))

    def sleep(pause):
        clock.now += pause + 1e-6
        if clock.now > seconds:
            raise TimeIsUp

    checker = SimpleNamespace(
        node=node,
        remind=lambda: turns.append(clock.now),
        check_routinely=lambda: checks.append(round(clock.now)) or next(results),
    )
    monkeypatch.setattr(routine, "time", SimpleNamespace(time=lambda: clock.now, sleep=sleep))
    with pytest.raises(TimeIsUp):
        routine.Routine(checker, INTERVAL, rack, cluster_size).run_forever()
    return checks, turns


@pytest.mark.parametrize(
    ("verdict", "unsent", "gap"),
    [("failed", "Connection refused", 1), ("failed", "", INTERVAL), ("healthy", "No", INTERVAL)],
)
def test_only_a_fault_that_slurm_did_not_get_is_checked_again_at_once(
    monkeypatch, verdict, unsent, gap
):
    checks, _ = play(monkeypatch, "a01", "a", 18, 1000, [Checked(verdict, "", [], unsent)])
    assert checks[1] - checks[0] == gap


def test_a_racks_nodes_are_probed_together_and_the_racks_are_spread_out(monkeypatch):
    moments = Counter()
    for rack in numbered_racks(128, 2):
        first, second = (play(monkeypatch, n, rack.name, 256, INTERVAL)[0] for n in rack.nodes)
        assert first == second
        moments.update(first)
    assert max(moments.values()) <= 4


@pytest.mark.parametrize("racks", [3, 128])
def test_a_cluster_of_any_size_asks_about_one_node_in_half_a_minute(monkeypatch, racks):
    hours = Counter(
        int(turn // 3600)
        for rack in numbered_racks(racks, 18)
        for node in rack.nodes
        for turn in play(monkeypatch, node, rack.name, 18 * racks, DAY / 4)[1]
    )
    assert 0.7 * 120 < min(hours.values()) <= max(hours.values()) < 1.3 * 120
