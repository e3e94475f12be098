"""When a job has hung, and which node is named."""

import json

import pytest

from harness.rhythms import WAYS, play, synthetic
from lua_controller import Controller
from slurm_nvl.job.evidence import read_lines
from slurm_nvl.model import watch
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.evidence import Activity, Evidence, Task
from slurm_nvl.model.progress_record import ProgressRecord
from slurm_nvl.model.settings import StallSettings
from slurm_nvl.model.watch import Watch
from slurm_nvl.policy.culprit import name_culprit
from slurm_nvl.policy.output_lines import Sighting
from slurm_nvl.policy.progress import Progress
from slurm_nvl.submit import script, tools
from slurm_nvl.views.progress import explain_progress


def test_no_healthy_synthetic_job_is_restarted_and_each_is_found_once_it_hangs():
    warned = 0
    for seed in range(30):
        played = play(synthetic(seed), *list(WAYS.values())[seed % len(WAYS)])
        found_after = min(played.warned_after, played.restarted_after)
        assert (played.restarts, found_after < 3600) == (0, True), seed
        warned += bool(played.warnings)
    assert warned <= 1


def progress_at(times, stall=60, **watch):
    progress = Progress(Watch(stall, **watch), StallSettings(), 0, 0, False)
    is_named = bool(watch.keys() & {"progress", "heartbeat"})
    for count, at in enumerate(times):
        progress.saw(at, Sighting(1, count > 0, is_named and count > 0, is_named))
    return progress


def first_stall(progress):
    return next((at for at in range(4000) if progress.has_hung(at)), None)


@pytest.mark.parametrize(
    ("times", "watch", "stall"),
    [
        ([], {}, None),
        (range(1, 30), {}, None),  # a chatty start, and no more that we can see
        (range(1, 100, 10), {}, 151),
        ([5], {"progress": "x"}, 1800),
        ([5, 6], {"progress": "x"}, 66),
        ([5, 6], {"heartbeat": "x", "startup": 500}, 500),
        ([], {"startup": 100}, None),
    ],
)
def test_start_up_has_its_own_allowance(times, watch, stall):
    assert first_stall(progress_at(times, **watch)) == stall


AT_WORK, COMPUTING, STILL = Activity(storage=10**6), Activity(busy_processes=1), Activity()


@pytest.mark.parametrize(
    ("gap", "activity", "lasts", "quiet_for"),
    [
        (2, STILL, 9999, 90),
        (60, STILL, 9999, 240),
        (2, AT_WORK, 1000, 1090),
        (2, COMPUTING, 100, 190),
        (2, COMPUTING, 9999, 540),
    ],
)
def test_by_its_rhythm_a_job_has_hung_once_it_is_quiet_and_still(gap, activity, lasts, quiet_for):
    progress = progress_at(range(0, 601, gap), stall=0, auto=True)
    for now in range(601, 3000):
        progress.sensed(now, activity if now <= 600 + lasts else STILL)
        if progress.has_hung(now):
            break
    assert now == 600 + quiet_for


def test_a_still_pause_that_has_ended_is_allowed_for_and_a_node_that_says_nothing_may_work():
    progress = progress_at(range(200), stall=0)
    progress.sensed(230, STILL)
    progress.saw(280, Sighting(1))
    assert first_stall(progress) == 280 + 150
    progress.examined(430, [STILL, None])
    assert first_stall(progress) == 430 + 150


@pytest.mark.parametrize(("began", "stall"), [(95, 1895), (50, 151)])
def test_so_has_a_new_step_until_it_is_under_way(began, stall):
    progress = progress_at(range(1, 100, 10), progress="x")
    progress.step_began(began)
    assert first_stall(progress) == stall


def test_an_excused_pause_is_no_hang_and_no_part_of_the_rhythm():
    progress = progress_at([1, 2], progress="x")
    progress.excuse(1000)
    assert first_stall(progress) == 1060
    progress.saw(1010, Sighting(1))
    assert progress.rhythm.longest_pause == 1


@pytest.mark.parametrize(("last_gaps", "slowed"), [([3] * 32, True), ([2] * 30 + [400, 2], False)])
def test_why_tells_a_slowdown_from_a_checkpoint(last_gaps, slowed):
    rhythm = progress_at([]).rhythm
    for gap in [2] * 200 + last_gaps:
        rhythm.add(gap, 1)
    record = ProgressRecord(usual_pace=rhythm.usual_pace, recent_pace=rhythm.recent_pace)
    said = " ".join(explain_progress(record, True, 0))
    assert "every 2 s" in said and ("slowed to one every 3 s" in said) == slowed


def rank(number="0", **state):
    return Task(
        **{"pid": 1, "name": "python", "step": "0", "age": 9, "cpu_time": 50} | state, rank=number
    )


def ras(errors="", warnings=""):
    return f"Job summary\n\nErrors\n======\n\n{errors}\nWarnings\n========\n\n{warnings}\n"


def mismatch(most, few, more=""):
    """The operations that most ranks have launched, and those that node b's have."""
    lines = [
        "#0-0 (00000000000000a1) MISMATCH",
        "Communicator ranks have different AllReduce operation counts",
        f"13 ranks have launched up to operation {most}",
        f"2 ranks have launched up to operation {few}",
        *(f"Rank {n} -- GPU {n} managed by process 7 on node 10.0.0.1" for n in range(2)),
    ]
    return ras("", "\n  ".join(lines) + f"\n{more}")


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
        ({"ras": mismatch(2201, 2200)}, "b"),
        ({"ras": mismatch(2200, 2201)}, ""),  # its ranks are ahead
        ({"ras": mismatch(2200, 2201), "a": ASLEEP, "c": ASLEEP, "d": ASLEEP}, ""),
        ({"ras": mismatch(9, 9, "  Rank 0 has not launched any operations -- on node c\n")}, "c"),
        ({"ras": mismatch(9, 7, "  30 ranks have launched up to operation 8\n")}, ""),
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
        ("--nvl-startup=auto", "write 90s"),
        ("--nvl-stall", "needs a value"),
    ],
)
def test_a_wrong_value_is_refused_with_its_place_and_a_fix(line, fix):
    with pytest.raises(FileError, match=f"job.sh:2.*{fix}"):
        script.directives(tools.tool("sbatch"), "job.sh", f"#!/bin/sh\n#NVL {line}\n".encode())
    assert Watch.of(watch.from_variables({"NVL_STALL": "off"})) == Watch()
    assert Watch.of(watch.from_variables({"NVL_STALL": "auto"})) == Watch(auto=True)
