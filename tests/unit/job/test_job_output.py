"""Which lines are progress, and finding the files that they go to. All output is synthetic."""

import os
import subprocess
import tracemalloc

import pytest

from harness.cluster import wait
from slurm_nvl.job.outputs import named_outputs, open_outputs, regular_files
from slurm_nvl.job.own_processes import of_the_job
from slurm_nvl.job.signs import Signs
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.output_lines import OutputLines


def signs_in(*paths, **watch):
    signs = Signs(Watch(**watch))
    signs.follow(map(str, paths), 0)
    return signs


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


@pytest.mark.parametrize(
    ("pattern", "pieces", "counts"),
    [
        ("^step [0-9]", [b"step 1\nstep 2\r\nwarning\n", b"ste", b"p 3\n"], [2, 0, 1]),
        ("[0-9]%", [b"\r 5%|#\r 6%|##"], [2]),
        ("é", ["é\n".encode(), b"\xff\xfe\0\n"], [1, 0]),
        ("", [b".", b".", b"", b"\n\n"], [1, 1, 0, 1]),
        ("", [b"srun: slurm-nvl: it may have hung\nnvl-srun: a takes rank 1\n"], [0]),
        # As Slurm 24.11 and 26.05 put `scontrol notify` in a batch job's output.
        ("", [b"slurmstepd-r01n01: error: slurm-nvl: it may have hung\n"], [0]),
        ("hung", [b"[2026-12-30T02:32:04.282] error: slurm-nvl: it may have hung\n"], [0]),
        ("", [b" 0: slurmstepd-n3.site: error: *** STEP 2.0 ON n3 CANCELLED ***\n"], [0]),
        ("%", [b"\r 5%|#", b"slurmstepd: error: slurm-nvl: a note\n", b"\r 6%"], [1, 0, 1]),
        ("", [b"0: [12:00:01] loss 0.3\nerror: 0.3\n"], [2]),
        ("^step 7 loss", [b"\x1b[1;31mstep 7 \x1b[32mloss\x1b[39m\n"], [1]),
        ("^step 7 loss", [b"\x1b]0;a title\astep \x1b[3", b"1m7 loss\n"], [0, 1]),
        ("^2/9", [b"1/9\b\b\b2/9"], [1]),
        ("done", [b"batch done\n"] * 3, [1, 1, 1]),
        ("step", [b"step 1\n", b"step 2\n", b"step 2\n"], [1, 1, 0]),
    ],
)
def test_signs_in_the_output(tmp_path, pattern, pieces, counts):
    path = tmp_path / "out"
    path.write_bytes(b"step 0 of an earlier run\n")
    signs, found = signs_in(path, path, progress=pattern), []
    for piece in pieces:
        append(path, piece)
        found.append(signs.look().signs)
    assert found == counts


@pytest.mark.parametrize(
    "line",
    [
        "INFO 01-03 12:{n:02}:07 [queue.py:466] No free block was found in 60 seconds",
        "2027-01-03T12:{n:02}:07.{n}Z rank 3 has been blocked for {n}0 s",
        "I0103 12:{n:02}:07.1234{n} 7 server.cc:9] idle",
        '{{"time": 17989483{n:02}.5, "msg": "keepalive"}}',
        "[  {n}.100200] no answer after {n}.5min",
        "UserWarning: attempt {n} has failed",
        "connection refused, retry {n}",
    ],
)
def test_a_line_that_only_repeats_or_complains_is_no_progress(line):
    lines = OutputLines("")
    assert [lines.take([line.format(n=n)]).signs for n in range(10, 20)][1:] == [0] * 9


def test_the_same_line_from_many_ranks_is_progress_twice_at_most():
    lines, from_each = OutputLines(""), [f"[rank{rank}] no peer" for rank in range(500)]
    found = [lines.take(from_each).signs for _ in range(8)]
    assert found[2:] == [0] * 6


@pytest.mark.parametrize(
    "each_time",
    [
        ["step {n}", "evaluating part 1", "evaluating part 2", "evaluating part 3"],
        [" 1/3 [00:01<00:02]", " 2/3 [00:02<00:01]", " 3/3 [00:03<00:00]"],
        ["loss 0.{n}"],
        ["step {n} took 3 s"],
    ],
)
def test_evaluations_and_bars_that_come_again_are_progress(each_time):
    lines = OutputLines("")
    assert all(lines.take([line.format(n=n)]).signs for n in range(9) for line in each_time)


def test_a_step_among_many_repeated_lines_is_found():
    lines, noise = OutputLines(""), ["polling"] * 500
    lines.take(noise)
    assert [bool(lines.take([*own, *noise]).signs) for own in ([], ["step 1"])] == [False, True]


def test_a_jobs_place_is_its_step_whatever_its_process_id_its_clock_and_its_last_line():
    lines = OutputLines("")
    for step in range(500, 505):
        lines.take([f"(pid=77) [09:01:{step % 60:02}] epoch 2 step {step} rate {step * 7 % 5}"])
    lines.take(["rank 3 is blocked"])
    assert lines.place == "504"


def test_a_huge_line_takes_little_memory_and_a_file_may_be_cut_short(tmp_path):
    path = tmp_path / "out"
    path.touch()
    signs = signs_in(path, progress="step")
    os.truncate(path, 2**32)
    tracemalloc.start()
    assert (signs.look().signs, signs.missed_some) == (0, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.write_text("step\n")
    assert (peak < 2**23, signs.look().signs, signs.missed_some) == (True, 1, False)


def test_with_a_heartbeat_the_output_is_no_progress(tmp_path):
    beat, output = tmp_path / "beat", tmp_path / "out"
    output.touch()
    signs = signs_in(output, heartbeat=str(beat))
    output.write_text("step 1\n")
    assert not signs.look(everywhere=True).signs and "never existed" in signs.why_none_is_seen
    beat.touch()
    assert (signs.look().signs, signs.look().signs) == (1, 0)
    assert "goes to no file" in signs_in("/dev/null").why_none_is_seen


def test_of_many_files_the_one_with_progress_is_read_at_each_look_and_none_stays_open(tmp_path):
    paths = [tmp_path / f"rank-{rank}" for rank in range(100)]
    for path in paths:
        path.touch()
    before, signs = len(os.listdir("/proc/self/fd")), signs_in(*paths)
    append(paths[-1], b"step 1\n")
    assert (signs.look().signs, signs.look(everywhere=True).signs) == (0, 1)
    append(paths[-1], b"step 2\n")
    assert (signs.look().signs, len(os.listdir("/proc/self/fd"))) == (1, before)


def test_a_jobs_logs_are_found_and_no_other_files(tmp_path):
    job = str(os.getpid())
    for name in (f"{job}-0.o", f"{job}-1.o", f"9{job}-0.o", "read.log"):
        (tmp_path / name).touch()
    (tmp_path / "srun").symlink_to("/bin/sh")
    script = """exec 3>>own.log 4>model.pt 5<read.log 6<&0
    env -i sh -c 'exec >bare; read never' <&6 2>/dev/null &
    ./srun -c 'read never' srun -l --output %j-%t.o 4>&-; wait"""
    variables = {"SLURM_JOB_ID": job, "SLURMD_NODENAME": "a", "PATH": os.defpath}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        ["sh", "-c", script], cwd=tmp_path, env=variables, stdin=subprocess.PIPE, **quiet
    ):

        def names():
            found = of_the_job(job, "a")
            files = regular_files([*open_outputs(found), *named_outputs(found)]).values()
            return {os.path.basename(os.path.realpath(path)) for path, _ in files}

        wait("its files", lambda: {"bare", f"{job}-0.o"} <= names(), limit=10)
        assert names() == {"own.log", "bare", f"{job}-0.o", f"{job}-1.o"}
        assert not of_the_job(job, "b")
