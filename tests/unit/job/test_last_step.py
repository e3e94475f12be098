"""Which step of a script that exits with 0 is its last. Slurm's commands here are synthetic."""

import os
import time
from types import SimpleNamespace

import pytest

from slurm_nvl.job import last_step
from slurm_nvl.slurm import derived

NOW = 1_800_000_000


class Ending:
    """The end of job 7, on a clock of its own. Times are in seconds before that end."""

    def __init__(self, folder, patch):
        self.waited, self.mark, self.answers, self.running = 0, folder / "mark", [], ""
        clock = SimpleNamespace(
            time=lambda: NOW + self.waited, monotonic=lambda: self.waited, sleep=self._sleep
        )
        patch.setenv("SLURM_JOB_ID", "7")
        patch.setattr(last_step, "time", clock)
        patch.setattr(last_step, "failed_step_mark", lambda *_: str(self.mark))
        patch.setattr(derived, "output_of", self._output_of)

    def _sleep(self, seconds):
        self.waited += seconds

    def _output_of(self, command, _):
        if command[0] == "squeue":
            return self.running if "--steps" in command else "7|N/A|1:0|1|RUNNING|||\n"
        steps = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        return steps and "".join(
            f"7.{number}|{state}|{NOW - 500}|{NOW - ago - 1 if state != 'RUNNING' else ''}|"
            f"{'0:9' if state == 'CANCELLED' else '1:0'}|x\n"
            for number, (state, ago) in enumerate(steps)
        )

    def failed(self, *answers):
        """Return how long ago the last step failed. Accounting gives these answers in turn."""
        self.answers = list(answers)
        at = last_step.LastStep(os.environ, "", {}, False).failed_at(
            derived.ExitRecord("7"), NOW - 600
        )
        return at and NOW - at


@pytest.fixture
def ending(tmp_path, monkeypatch):
    return Ending(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("steps", "failed"),
    [
        ([("FAILED", 12), ("COMPLETED", 0)], None),
        ([("FAILED", 0), ("COMPLETED", 0)], None),
        ([("COMPLETED", 90), ("CANCELLED", 60)], 60),
        (None, None),  # accounting is away
    ],
)
def test_an_old_failure_costs_no_wait(ending, steps, failed):
    assert (ending.failed(steps), ending.waited) == (failed, 0)


@pytest.mark.parametrize(("state", "failed"), [("CANCELLED", None), ("FAILED", 60)])
def test_after_a_restart_a_kill_may_be_the_old_runs(ending, monkeypatch, state, failed):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert (ending.failed([(state, 60)]), ending.waited) == (failed, 0)


def test_a_failed_step_that_outlasts_a_later_one_counts(ending):
    assert ending.failed([("FAILED", 0), ("COMPLETED", 300)]) == 0


def test_accounting_is_given_the_time_to_catch_up(ending):
    late = [[("FAILED", 60), ("RUNNING", 0)]] * 5
    assert ending.failed(*late, [("FAILED", 60), ("FAILED", 0)]) == 0


def test_a_short_step_after_the_failure_is_waited_for(ending):
    assert ending.failed([("FAILED", 0)], [("FAILED", 0), ("COMPLETED", 0)]) is None


def test_a_step_in_the_background_is_not(ending):
    ending.running = "7.batch\n7.2\n"
    assert ending.failed([("FAILED", 60), ("COMPLETED", 0), ("RUNNING", 0)]) is None
    assert ending.waited < 0.5


@pytest.mark.parametrize(("gave_up", "failed"), [(0, 0), (12, None)])
def test_work_that_nvl_srun_gave_up_counts_unless_a_step_has_followed(ending, gave_up, failed):
    ending.mark.touch()
    os.utime(ending.mark, (time.time(), NOW - gave_up))
    assert ending.failed([("CANCELLED", 60), ("COMPLETED", 0)]) == failed
