"""When the watcher's periodic check runs next."""

from types import SimpleNamespace

import pytest

from slurm_nvl.health import watch
from slurm_nvl.health.checker import Checked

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
