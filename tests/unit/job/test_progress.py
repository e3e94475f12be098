"""What is progress, when a job has hung, and which node is named."""

import json
import os
import tracemalloc

import pytest

from harness.rhythms import WAYS, play, synthetic
from lua_controller import Controller
from slurm_nvl.job.evidence import read_lines
from slurm_nvl.job.signs import Signs
from slurm_nvl.model import watch
from slurm_nvl.model.errors import FileError, UsageError
from slurm_nvl.model.evidence import Evidence, Task
from slurm_nvl.model.progress_record import ProgressRecord
from slurm_nvl.model.settings import StallSettings
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.culprit import name_culprit
from slurm_nvl.policy.progress import Progress
from slurm_nvl.submit import script, tools
from slurm_nvl.views.progress import explain_progress


def test_no_healthy_synthetic_job_is_restarted_and_each_is_once_it_hangs():
    warned = 0
    for seed in range(200):
        watch, site_restarts = list(WAYS.values())[(0, 1, 3)[seed % 3]]
        played = play(synthetic(seed), watch, site_restarts)
        assert (played.restarts, played.restarted_after < 2 * 3600) == (0, True), seed
        warned += played.warnings
    assert warned <= 2


def progress_at(times, **watch):
    progress = Progress(Watch(60, **watch), StallSettings(), 0, 0, False)
    for at in times:
        progress.saw(at, 1)
    return progress


def first_stall(progress):
    return next(at for at in range(4000) if progress.has_stalled(at))


@pytest.mark.parametrize(
    ("times", "watch", "stall"),
    [
        ([], {}, 1800),
        (range(1, 30), {}, 1800),  # a chatty start, and then a long compilation
        (range(1, 100, 10), {}, 151),
        ([5], {"progress": "x"}, 1800),
        ([5, 6], {"progress": "x"}, 66),
        ([5, 6], {"heartbeat": "x", "startup": 500}, 500),
        ([], {"startup": 100}, 100),
    ],
)
def test_start_up_has_its_own_allowance(times, watch, stall):
    assert first_stall(progress_at(times, **watch)) == stall


@pytest.mark.parametrize(("began", "stall"), [(95, 1895), (50, 151)])
def test_so_has_a_new_step_until_it_is_under_way(began, stall):
    progress = progress_at(range(1, 100, 10), progress="x")
    progress.step_began(began)
    assert first_stall(progress) == stall


def test_an_excused_pause_is_no_hang_and_no_part_of_the_rhythm():
    progress = progress_at([1, 2], progress="x")
    progress.excuse(1000)
    assert first_stall(progress) == 1060
    progress.saw(1010, 1)
    assert progress.rhythm.longest_pause == 1


@pytest.mark.parametrize(("last_gaps", "slowed"), [([3] * 32, True), ([2] * 30 + [400, 2], False)])
def test_why_tells_a_slowdown_from_a_checkpoint(last_gaps, slowed):
    rhythm = progress_at([]).rhythm
    for gap in [2] * 200 + last_gaps:
        rhythm.add(gap, 1)
    record = ProgressRecord(usual_pace=rhythm.usual_pace, recent_pace=rhythm.recent_pace)
    said = " ".join(explain_progress(record, True, 0))
    assert "every 2 s" in said and ("slowed to one every 3 s" in said) == slowed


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
    ],
)
def test_signs_in_the_output(tmp_path, pattern, pieces, counts):
    path = tmp_path / "out"
    path.write_bytes(b"step 0 of an earlier run\n")
    signs, found = Signs(Watch(progress=pattern), [path, path]), []
    for piece in pieces:
        with open(path, "ab") as file:
            file.write(piece)
        found.append(signs.look())
    assert found == counts


def test_a_huge_line_takes_little_memory_and_a_file_may_be_cut_short(tmp_path):
    path = tmp_path / "out"
    path.touch()
    signs = Signs(Watch(progress="step"), [path])
    os.truncate(path, 2**32)
    tracemalloc.start()
    assert (signs.look(), signs.missed_some) == (0, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.write_text("step\n")
    assert (peak < 2**23, signs.look(), signs.missed_some) == (True, 1, False)


def test_with_a_heartbeat_the_output_is_no_progress(tmp_path):
    beat, output = tmp_path / "beat", tmp_path / "out"
    output.touch()
    signs = Signs(Watch(heartbeat=str(beat)), [output])
    output.write_text("a warning\n")
    assert signs.look() == 0
    beat.touch()
    assert (signs.look(), signs.look()) == (1, 0)
    with pytest.raises(UsageError, match="not a file"):
        Signs(Watch(60), ["/dev/null"])


def rank(number="0", **state):
    return Task(
        **{"pid": 1, "name": "python", "step": "0", "age": 9, "cpu_time": 50} | state, rank=number
    )


def ras(errors="", warnings=""):
    return f"Job summary\n\nErrors\n======\n\n{errors}\nWarnings\n========\n\n{warnings}\n"


SPINNING, ASLEEP = [rank(spins=True)], [rank(waits_in="futex_wait")]
LOGGER = [*SPINNING, rank(waits_in="pipe_read", cpu_time=1), rank("s0", waits_in="do_select")]


@pytest.mark.parametrize(
    ("given", "node"),
    [
        ({}, ""),
        ({"a": LOGGER}, ""),
        ({"b": ASLEEP}, "b"),
        ({"b": ASLEEP, "c": ASLEEP}, ""),
        ({"b": [rank(stopped=True)], "c": ASLEEP}, "b"),
        ({"c": [rank(stuck_in="os_acquire_rwlock_write")]}, "c"),
        ({"b": [rank(stopped=True)], "suspects": {"d": "Xid 94"}}, "d"),
        ({"unanswered": ["d"]}, "d"),
        ({"ras": ras("INCOMPLETE\n  Process 77 on node 10.0.0.2 managing GPU 1")}, "c"),
        ({"ras": ras("", "MISMATCH\n  Rank 4 -- GPU 0 managed by process 77 on node b")}, "b"),
        (
            {"ras": ras("Process 7 on node a managing GPU 0\nProcess 8 on node b managing GPU 0")},
            "",
        ),
        ({"ras": ras("Process 7 on node 10.9.9.9 managing GPU 0")}, ""),
    ],
)
def test_a_node_is_named_only_if_the_evidence_points_at_it_alone(given, node):
    tasks = {name: given.get(name, SPINNING) for name in "abcd"}
    names = {name: [name, f"10.0.0.{index}", "172.17.0.1"] for index, name in enumerate(tasks)}
    rest = {key: value for key, value in given.items() if key not in tasks}
    finding = name_culprit(Evidence(tasks, names, **rest))
    assert (finding.node, finding.storage) == (node, False)


@pytest.mark.parametrize(
    "place", ["rpc_wait_bit_killable", "ptlrpc_set_wait", "folio_wait_bit_common"]
)
def test_a_wait_for_storage_is_no_hang(place):
    assert name_culprit(Evidence({"a": [rank(stuck_in=place)], "b": SPINNING})).storage
    assert name_culprit(Evidence(unanswered=["a", "b"])).storage


def test_lines_that_are_not_the_looks_are_passed_over():
    lines = [["a", "task", *rank()], ["z", "task", *rank()], ["a", "task"], 5, ["a", "names", "x"]]
    read_lines("a site's banner\n" + "\n".join(map(json.dumps, lines)), ["a"], found := Evidence())
    assert (found.tasks, found.names) == ({"a": [rank()]}, {"a": ["x"]})


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("--nvl-stall=5m --nvl-tp 8", {"stall": "5m"}),
        (
            '--nvl-tp=8 --nvl-progress "step #[0-9] \'a" # --nvl-stall=x',
            {"progress": "step #[0-9] 'a"},
        ),
        (
            "--nvl-heartbeat='--nvl-off b' --nvl-tp=8 --nvl-startup 1h\r",
            {"heartbeat": "--nvl-off b", "startup": "1h"},
        ),
    ],
)
def test_the_wrapper_reads_a_line_and_the_plugin_passes_over_the_same(line, flags):
    text = f"#!/bin/sh\n#NVL {line}\n"
    (part,) = script.directives(tools.tool("sbatch"), "job.sh", text.encode())
    assert (part.watch, part.hints) == (flags, {"tp": 8})
    status, job = Controller().submit(min_nodes=24, max_nodes=24, script=text)
    assert (status, job.admin_comment) == (0, "nvl:segment=12,group=8")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("--nvl-stall=300", "write 90s"),
        ("--nvl-stall=1s", "5s or more"),
        ("--nvl-progress=(", "not a regular expression"),
        ("--nvl-stall", "needs a value"),
    ],
)
def test_a_wrong_value_is_refused_with_its_place_and_a_fix(line, fix):
    with pytest.raises(FileError, match=f"job.sh:2.*{fix}"):
        script.directives(tools.tool("sbatch"), "job.sh", f"#!/bin/sh\n#NVL {line}\n".encode())
    assert Watch.of(watch.from_variables({"NVL_STALL": "off"})) == Watch()
