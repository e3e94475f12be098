"""The one rule for a job's end, and the shell filter that stands before it."""

import itertools
import subprocess

import pytest

from slurm_nvl.model.settings import Config
from slurm_nvl.policy.job_end import (
    Exit,
    JobEnd,
    Move,
    Probe,
    Stage,
    Verdict,
    decide,
    told_to_an_epilog,
)
from slurm_nvl.site.hooks import render_hook

GRACE = 10


def held_for(verdict=Verdict.SOUND, probing_for=0, **facts):
    """Play a hold, and return its seconds and its moves other than waits."""
    end, moves = JobEnd(Stage.RUNNING, Exit.FAILED, 3600)._replace(**facts), []
    while True:
        move, seconds = decide(end, GRACE)
        if move is Move.WAIT:
            seconds = min(seconds, 1)
            end = end._replace(waited=end.waited + seconds, time_left=end.time_left - seconds)
        else:
            moves.append(move)
        if move in (Move.LET_GO, Move.REQUEUE):
            return end.waited, list(dict.fromkeys(moves))
        end = end._replace(verdict=verdict if move is Move.ASK_SLURM else Verdict.UNKNOWN)
        if Move.PROBE in moves:
            end = end._replace(probe=Probe.UNDER_WAY if end.waited < probing_for else Probe.OVER)


@pytest.mark.parametrize(
    ("facts", "seconds"),
    [
        ({}, 10),
        ({"ran_for": 7}, 7),
        ({"ran_for": 0.5}, 5),
        ({"ran_for": 4, "recent_failures": 2}, 5),
        ({"ran_for": 4, "recent_failures": 3}, 4),
        ({"ran_for": 4, "recent_failures": 1, "in_an_array": True}, 4),
        ({"ran_for": 0.5, "recent_failures": 1}, 0),
        ({"ran_for": 0.5, "recent_failures": 9, "restarted": True}, 10),
        ({"restartable": False}, 0),
        ({"exit": Exit.NO_ERROR}, 0),
        ({"time_left": 7}, 4),
        ({"went_on_for": 8}, 2),
        ({"went_on_for": 30}, 0),
        ({"probing_for": 14}, 14),
        ({"probing_for": 14, "ran_for": 2, "recent_failures": 1}, 2),
        ({"verdict": Verdict.IN_TROUBLE}, 85),
        ({"verdict": Verdict.IN_TROUBLE, "time_left": 30}, 27),
        ({"verdict": Verdict.IN_TROUBLE, "went_on_for": 30}, 85),
        ({"verdict": Verdict.IN_TROUBLE, "went_on_for": 80}, 0),
    ],
)
def test_how_long_a_failed_job_stays_running(facts, seconds):
    assert held_for(**facts)[0] == seconds


def test_slurm_is_asked_about_the_nodes_only_after_their_probes():
    assert held_for()[1] == [Move.PROBE, Move.ASK_SLURM, Move.LET_GO]
    assert held_for(went_on_for=30)[1] == [Move.ASK_SLURM, Move.LET_GO]


def test_a_job_requeues_itself_only_after_a_checkpoint_or_a_controllers_restart():
    assert held_for(exit=Exit.CHECKPOINTED) == (0, [Move.REQUEUE])
    assert held_for(exit=Exit.CHECKPOINTED, restartable=False) == (0, [Move.LET_GO])
    assert held_for(srun_cut_off=True, ran_for=0.5, recent_failures=9) == (0, [Move.REQUEUE])
    assert held_for(srun_cut_off=True)[1][-1] is Move.REQUEUE


@pytest.mark.parametrize(
    ("facts", "move"),
    [
        ({}, Move.FENCE),
        ({"fenced": True}, Move.PROBE),
        ({"several_nodes": False}, Move.PROBE),
        ({"ran_for": 2}, Move.PROBE),
        ({"ran_for": 30}, Move.FENCE),
        ({"ran_for": 30, "has_task_epilog": True}, Move.PROBE),
        ({"ran_for": 30, "recent_failures": 3}, Move.PROBE),
        ({"has_task_epilog": True, "recent_failures": 3}, Move.FENCE),
        ({"probe": Probe.UNDER_WAY}, Move.WAIT),
        ({"probe": Probe.UNDER_WAY, "ran_for": 30, "recent_failures": 3}, Move.LET_GO),
        ({"probe": Probe.OVER}, Move.CHECK),
        ({"probe": Probe.OVER, "verdict": Verdict.SOUND}, Move.LET_GO),
        ({"probe": Probe.OVER, "verdict": Verdict.IN_TROUBLE, "ran_for": 1}, Move.CHECK),
        ({"exit": Exit.NODE_DOWN}, Move.FENCE),
        ({"exit": Exit.NODE_DOWN, "fenced": True}, Move.LET_GO),
        ({"exit": Exit.NO_ERROR, "restarted": True}, Move.LET_GO),
        ({"exit": Exit.NO_ERROR, "restarted": True, "ran_for": 5}, Move.ASK_SLURM),
        ({"exit": Exit.NO_ERROR, "restarted": True, "ran_for": 5, "preempted": False}, Move.FENCE),
        ({"exit": Exit.NO_ERROR, "restarted": True, "ran_for": 5, "preempted": True}, Move.LET_GO),
    ],
)
def test_what_the_epilog_does(facts, move):
    end = JobEnd(Stage.COMPLETING, Exit.FAILED, 3600, several_nodes=True)._replace(**facts)
    assert decide(end, GRACE).move is move


@pytest.mark.parametrize(
    ("age", "verdict", "move"),
    [
        (10, Verdict.IN_TROUBLE, Move.REQUEUE),
        (11, Verdict.IN_TROUBLE, Move.LET_GO),
        (1, Verdict.SOUND, Move.LET_GO),
    ],
)
def test_a_job_that_has_failed_with_no_hold_is_revived_only_at_once(age, verdict, move):
    assert decide(JobEnd(Stage.ENDED, Exit.FAILED, age, verdict=verdict), GRACE).move is move


def test_the_epilogs_shell_leaves_out_only_jobs_that_would_be_let_go(tmp_path):
    hook = render_hook("epilog-controller.sh", Config(), tmp_path / "nvl.yaml")
    gate = hook.partition("exec </dev/null")[0] + "echo python"
    left_out = 0
    for status, restarts, ran in itertools.product((0, 1, 9, 256), (0, 1), (0, 60, 61)):
        given = {"EXIT_CODE": status, "RESTART_COUNT": restarts, "NODELIST": "a[1-2]"}
        given |= {"START_TIME": 1000, "END_TIME": 1000 + ran}
        variables = {f"SLURM_JOB_{name}": str(value) for name, value in given.items()}
        starts = bool(subprocess.check_output(["/bin/sh", "-c", gate], env=variables))
        assert starts == (decide(told_to_an_epilog(variables), GRACE).move is not Move.LET_GO)
        left_out += not starts
    assert left_out == 4
