"""Jobs and faults as Slurm and spreadsheets really write them. All data here is synthetic."""

import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_nvl.cli.main import cli
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.model.spans import DAY, HOUR, MINUTE
from slurm_nvl.simulator.policies import POLICIES, shaped
from slurm_nvl.simulator.read_faults import read_faults
from slurm_nvl.simulator.read_jobs import read_jobs

CASES = Path(__file__).parents[1] / "input_cases"
JOBS = "JobID|Partition|Submit|Elapsed|Timelimit|NNodes\n"


@pytest.fixture
def faults(tmp_path):
    def run(text):
        (tmp_path / "f").write_text(text)
        return read_faults(tmp_path / "f")

    return run


@pytest.fixture
def jobs(tmp_path):
    def run(text):
        (tmp_path / "f").write_text(text)
        return read_jobs(tmp_path / "f", Config(partitions={"gpu": Config().rack}))

    return run


def capacity(*words):
    command = ["capacity", "--racks=1", *map(str, words)]
    return CliRunner().invoke(cli, command, catch_exceptions=False).output


def test_the_reported_files():
    said = capacity("--faults", CASES / "events-future-and-powered-down.txt")
    assert "0.37% unavailable (measured: 2 outages" in said
    assert "left out, as not installed (State=FUTURE): line 4" in said
    with pytest.raises(FileError, match="a spreadsheet's day numbers"):
        read_faults(CASES / "faults-with-spreadsheet-days.csv")
    log = read_jobs(CASES / "sacct-column-given-twice.txt", Config())
    assert [(job.nodes, job.runtime) for job in log.jobs] == [(16, 2 * HOUR), (32, HOUR)]


def test_capacity_passes_on_what_each_reader_says(tmp_path):
    (tmp_path / "jobs").write_text(JOBS + "1|gpu|5|9||1\n2|gpu|5|0||1\n")
    assert "as a job that never ran: line 3" in capacity("--jobs", tmp_path / "jobs")
    command = ["capacity", "--inventory", str(CASES / "catch-all-block.conf")]
    assert "which is no rack" in CliRunner().invoke(cli, command).output


def test_half_a_second_to_repair():
    record = json.loads(capacity("--mtbf=49500ms", "--mttr=500ms", "--json"))
    assert record["unavailable"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("state", "reason", "is_fault"),
    [
        ("FUTR", "Future", False),
        ("DOWN", "Set to State=FUTURE", False),
        ("IDLE~", "Powered down after SuspendTimeout", False),
        ("IDLE%", "", False),
        ("MAINT", "Powered down", False),
        ("IDLE+CLOUD+POWERED_DOWN", "", False),
        ("", "Future", False),
        ("DOWN~", "Powered down after SuspendTimeout", True),
        ("DOWN~", "ResumeTimeout reached", True),
        ("DRAIN$", "maint", True),
        ("DRAIN", "Future work on its power supply", True),
        ("FAIL", "failing", True),
        ("BOOT^", "reboot issued", True),
        ("power fault", "", True),
    ],
)
def test_which_events_are_faults(faults, state, reason, is_fault):
    log = faults(f"NodeName|TimeStart|TimeEnd|State|Reason\na|0|9|DOWN|\nb|1|5|{state}|{reason}\n")
    assert (log.nodes, len(log.notes)) == ((["a", "b"], 0) if is_fault else (["a"], 1))


@pytest.mark.parametrize(
    ("written", "hours"),
    [
        ("1.125", 1.125),
        ("1,5", 1.5),
        ("0,125", 0.125),
        ("4.8E+01", 48),
        ("1,020.25", 1020.25),
        ("1.020,25", 1020.25),
        ("1\xa0020", 1020),
        ("1-12:30", 36.5),
    ],
)
def test_numbers_with_one_meaning(faults, written, hours):
    assert faults(f'node,start,hours\nn1,0,"{written}"\n').length == hours * HOUR


def test_faults_that_are_left_out_or_guessed_are_named(faults):
    log = faults("node,start,hours\nn1,0,2\nn2,60,\n,60,1\nTotal,120,3\n")
    assert log.nodes == ["n1", "n2"]
    assert log.notes == [
        "left out line 5, which is a total",
        "left out, as naming no node: line 4",
        "faults with no end last until the log does, on n2",
    ]
    events = [("a", 1, "start"), ("a", 2, "end"), ("b", 2, "end")]
    records = [{"node_id": n, "event_time": t, "event_type": f"fault_{e}"} for n, t, e in events]
    assert faults(json.dumps(records)).notes == ["left out faults that end but never start, on b"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('node,start,duration\nn1,0,"3,600"\n', ":2: '3,600' is ambiguous: write 3600 or 3.6$"),
        ("node;start;hours\nn1;0;1.020\n", "'1.020' is ambiguous"),
        ("node,start,hours\nn1,0,1:30\n", "ambiguous: write hours:minutes:seconds"),
        ("node,start,duration\nn1,0,0.0833\n", "fraction of a day"),
        ("node;start;days\nn1;45000,5;30\nn2;45100;1\n", "a spreadsheet's day numbers"),
        ("node,start,hours\nn1,2026-03-01,1\nn2,46082,1\n", "a spreadsheet's day numbers"),
        ("node,start,hours\nn1,2026-03-01,1\nn2,0,1\n", "such as 0, that are no dates"),
        ("node,start,hours\nn1,20260301,1\nn2,20260415,1\n", "dates with no separators"),
        ("node,start,hours\nn1,1772352000000,1\n", "too large for seconds"),
        ("node,start,hours\nn1,1.77E+09,1\n", "a spreadsheet has rounded"),
        ("NodeName|TimeStart|TimeEnd|State\nn1|1|2|IDL+\n", "cut the state"),
        ("NodeName|TimeStart|TimeEnd|State\nn1|1|2|IDLE~\n", "no fault.*powered down"),
    ],
)
def test_faults_with_two_meanings_are_refused(faults, text, said):
    with pytest.raises(FileError, match=said):
        faults(text)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("1-12:30", DAY + 12.5 * HOUR),
        ("2-3", 2 * DAY + 3 * HOUR),
        ("1-00:12:30", DAY + 12.5 * MINUTE),
        ("12:30", 12.5 * MINUTE),
        ("2880.0", 2 * DAY),
        ("INFINITE", math.inf),
    ],
)
def test_time_limits_mean_what_they_do_in_slurm(jobs, written, seconds):
    assert jobs(f"{JOBS}1|gpu|5|1|{written}|1\n").jobs[0].limit == seconds


@pytest.mark.parametrize(
    "text",
    [
        JOBS + "1.0|gpu|5.0|60.0|9.0|100.0\n1.0||5|50||3\n1.1||5|5||3\n2.0|gpu|6|30||2.00\n",
        JOBS + "1.001|gpu|5|60||1.0E+02\n1.002E+03|gpu|6|30||2\n",
        JOBS + "1|gpu|5|60||100\n2|gpu|6|30||2\n" + JOBS + "2|gpu|6|30||2\n",
        "JobID,Submit,Elapsed,NNodes\n1.0,5,60,100.0\n2.0,6,30,2.0\n",
        "JobID,Submit,Elapsed,NNodes\n1.0,5,50,3\n1,5,60,100\n2,6,30,2\n2.0,6,9,1\n",
        "Cluster,JobID,Submit,Runtime,NNodes\na,1,5,60.000,100\nb,1,6,30.000,2\n",
        "JobID|Submit|Elapsed|NNodes|NNodes|AdminComment\n1|5|60|100|100|a|b\n2|6|30|2|2|\n",
    ],
    ids=["floats", "formatted", "overlap", "bare floats", "bare steps", "clusters", "repeats"],
)
def test_each_job_counts_once(jobs, text):
    assert [(job.nodes, job.runtime) for job in jobs(text).jobs] == [(100, 60), (2, 30)]


def test_each_job_that_is_left_out_has_its_reason(jobs):
    log = jobs(JOBS + "1|gpu|5|9||1\n2|GPU|5|9||1\n3|GPU|5|9||1\n4|gpu|5|||1\n5|gpu|5|9||\n")
    assert log.notes == [
        "left out, as in 'GPU', which is no managed partition: line 3 and 1 more",
        "left out, as having no run time: line 5",
        "left out, as having no nodes: line 6",
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (JOBS + "1|gpu|5|9|2,880|1\n", ":2: '2,880' is ambiguous"),
        (JOBS + "1|gpu|5|7.200||1\n", "'7.200' is ambiguous"),
        (JOBS + "1|gpu|5|0.0833333||1\n", "fraction of a day"),
        (JOBS + "1|gpu|5|9||2.5\n", "not a number of nodes"),
        (JOBS + "1.23E+06|gpu|5|9||1\n", "has rounded the id"),
        (JOBS + "12+|gpu|5|9||1\n", r"cut '12\+' short"),
        (JOBS + "1|g+|5|9||1\n", r"cut 'g\+' short"),
        (JOBS + "1|cpu|5|9||1\n", "no job in it ran.*'cpu', which is no managed partition"),
        ("JobID,Submit,Elapsed,NNodes\n1.0,5,9,1\n1.0,5,8,1\n", "may be a job or its step"),
        ("Submit|Elapsed|NNodes|NNodes\n5|9|1|2\n", ":2: two columns are headed 'NNodes'"),
    ],
)
def test_jobs_with_two_meanings_are_refused(jobs, text, said):
    with pytest.raises(FileError, match=said):
        jobs(text)


def test_the_simulator_splits_a_job_that_would_take_a_racks_spares():
    assert shaped(POLICIES["slices"], Shape(), 18, 1)[1] == 9


@pytest.mark.parametrize("columns", ["JobName|{}", "{}|JobName", "JobID|JobName|{}"])
def test_a_line_break_inside_a_field_is_read(tmp_path, columns):
    header = columns.format("Submit|Elapsed|NNodes")
    row = columns.format("2026-03-31T14:00:00|01:00:00|{size}").replace("JobID", "{size}")
    rows = [row.replace("JobName", name).format(size=n) for n, name in ((2, "a\nb\nc"), (4, "d"))]
    (tmp_path / "jobs").write_text("\n".join([header, *rows, ""]))
    assert [job.nodes for job in read_jobs(tmp_path / "jobs", Config()).jobs] == [2, 4]
