"""When the watcher's periodic check runs next."""

from collections import Counter
from types import SimpleNamespace

import pytest

from slurm_nvl.health import watch
from slurm_nvl.health.checker import Checked
from slurm_nvl.model.errors import NoAnswer
from slurm_nvl.model.racks import Topology, numbered_racks

INTERVAL = 300


class Stopped(BaseException):
    pass


@pytest.mark.parametrize(
    ("verdict", "unsent", "wait"),
    [("failed", "Connection refused", 1), ("failed", "", INTERVAL), ("healthy", "No", INTERVAL)],
)
def test_only_a_fault_that_slurm_did_not_get_is_checked_again_at_once(
    monkeypatch, verdict, unsent, wait
):
    waits, results = [], [Checked(verdict, "", [], unsent), Checked(verdict, "", [])]

    def check(report):
        if not results:
            raise Stopped
        return results.pop(0)

    monkeypatch.setattr(watch, "time", SimpleNamespace(time=lambda: 0, sleep=waits.append))
    with pytest.raises(Stopped):
        watch._check_forever(SimpleNamespace(node="a01", check=check), INTERVAL)
    assert waits == [INTERVAL, wait, INTERVAL]


def test_a_racks_nodes_are_probed_together_and_the_racks_are_spread_out(monkeypatch):
    racks, phases = numbered_racks(128, 2), {}
    answers = [NoAnswer("not yet"), Topology(racks)]

    def topology():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    def start(function, checker, interval, phase, doubt):
        phases[checker.node] = phase * interval

    monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(watch, "_in_background", start)
    checkers = [SimpleNamespace(node=node) for rack in racks for node in rack.nodes]
    watch._start_checks(checkers, INTERVAL, SimpleNamespace(topology=topology), None)
    assert all(phases[rack.nodes[0]] == phases[rack.nodes[1]] for rack in racks)
    assert max(Counter(int(phases[rack.nodes[0]]) for rack in racks).values()) <= 4
