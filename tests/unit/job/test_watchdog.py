"""The watchdog's decisions, with a clock, a job and nodes that the test controls."""

import math
import pwd
from dataclasses import replace
from types import SimpleNamespace

import pytest

from slurm_nvl.job import evidence, observer, watchdog
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.errors import FileError, NoAnswer
from slurm_nvl.model.evidence import Activity, Evidence, OutputFile, Task
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Death, Died, Notice
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.model.swaps import Swaps
from slurm_nvl.model.watch import Watch
from slurm_nvl.slurm.own_job import Folders

BEGAN = 1000
STOPPED = Task(7, "python", "0", "1", age=1e6, cpu_time=9, stopped=True)


class Run:
    """A job with --nvl-stall=20s that logs a step each second, until its 30th."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.output, self.now = folder, folder / "out", BEGAN
        self.output.touch()
        self.listed = Job("1", "RUNNING", "me", ("gpu",), frozenset("ab"), started=BEGAN)
        self.task, self.requests, self.calls = STOPPED, [], 0
        self.config, self.flags, self.asked_at = Config(), Watch(20, progress="step"), None
        self.each_second = lambda second: second <= 30 and self.log(f"step {second}")
        clock = SimpleNamespace(time=self.time, monotonic=self.time, sleep=self.sleep, ctime=str)
        monkeypatch.setattr(watchdog, "time", clock)
        monkeypatch.setattr(observer, "time", clock)
        monkeypatch.setattr(observer, "Sensor", self.sensor)
        monkeypatch.setattr(watchdog, "_FIRST_WAIT", 60)
        monkeypatch.setattr(evidence, "gather", self.gather)
        self.here = self.elsewhere = Activity()
        self.looks, self.their_files = 0, []

    def sensor(self, pids):
        def sample(pids):
            sensor.read_at = self.now
            return self.here

        return (sensor := SimpleNamespace(read_at=self.now, sample=sample))

    def gather(self, job, slurm, window):
        self.looks += 1
        for _ in range(math.ceil(window)):
            self.sleep(1)
        activity = {"a": self.here, "b": self.elsewhere}
        return Evidence({"b": [self.task]}, activity=activity, outputs=self.their_files)

    def watch(self, seconds=100):
        self.job_id = self.handle = "1"
        self.variables, self.outputs = {"SLURM_JOB_QOS": "normal"}, [str(self.output)]
        self.spans_nodes = len(getattr(self.listed, "nodes", "ab")) > 1
        self.began, self.ends, self.is_suspended = self.now, self.now + seconds, False
        watchdog.Watchdog(self, self.config, self).run()
        return self.requests

    def log(self, line):
        with open(self.output, "a") as output:
            print(line, file=output)

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now = round(self.now + seconds, 1)
        if seconds and self.now % 1 == 0:
            self.each_second(int(self.now - self.began))

    # The script

    @property
    def runs(self):
        return self.now < self.ends

    def work(self):
        return {}

    def all_outputs(self):
        return self.outputs

    def asked_for(self, folder):
        return self.flags

    # Slurm

    def folders(self, handle):
        self.asked_at = self.now - self.began
        return Folders(self.folder, self.folder)

    def job(self, number):
        self.calls += 1
        if isinstance(self.listed, Exception):
            raise self.listed
        return self.listed

    def request(self, job, request):
        if request.kind == Cause.STALL and self.flags != Watch():
            assert list(self.folder.glob("slurm-1.stall-*.txt"))
        self.requests.append((request.kind, request.node, self.now - self.began))
        self.listed = replace(job, request=request if request.kind == Cause.STALL else None)

    def tag(self, job, tag):
        self.requests.append((tag, round(self.now - self.began, 1)))
        self.listed = replace(job, died=Died.WORK, own_comment="mine")

    def update_job(self, job, comment):
        if job.failing:
            self.requests.append((comment, round(self.now - self.began)))
        self.listed = replace(job, request=None, died=None, own_comment=None)


@pytest.fixture
def run(tmp_path, monkeypatch):
    return Run(tmp_path, monkeypatch)


def test_it_asks_at_the_stall_time_with_the_evidence_saved_and_costs_no_call_before(run):
    assert (run.watch(49), run.calls, [path.name for path in run.folder.iterdir()]) == (
        [],
        0,
        ["out"],
    )
    assert run.watch(60) == [(Cause.STALL, "b", 50)]


GAVE_UP, FAILING = "srun: Terminating StepId=1.0", Death(BEGAN, Died.WORK)


@pytest.mark.parametrize(
    ("line", "change", "seconds", "said"),
    [
        (GAVE_UP, {}, 80, [(FAILING, 5.2), ("mine", 15), (FAILING, 65.2), ("mine", 75)]),
        (f"[2026-01-01T00:00:00] {GAVE_UP}", {}, 9, [(FAILING, 5.2), ("mine", 9)]),
        (GAVE_UP, {}, 5.1, []),
        (GAVE_UP, {"own_comment": "after another tag"}, 30, []),
        (GAVE_UP, {"nodes": frozenset("a")}, 30, []),
        ("srun: error: a: task 0: Exited with exit code 1", {}, 30, []),
    ],
)
def test_it_says_briefly_and_seldom_that_a_step_has_failed(run, line, change, seconds, said):
    run.listed = replace(run.listed, **change)
    run.each_second = lambda second: run.log(f"step {second}" if second % 5 else line)
    assert run.watch(seconds) == said


def test_a_job_with_no_flag_has_that_said_from_its_start_and_costs_no_call_until_then(run):
    run.flags = Watch()
    run.each_second = lambda second: run.log(GAVE_UP if second == 100 else "step")
    assert (run.watch(99), run.calls, run.asked_at) == ([], 0, None)
    assert (run.watch(130), run.asked_at) == ([(FAILING, 100.2), ("mine", 110)], 120)


@pytest.mark.parametrize("has_a_home", [True, False])
def test_a_job_with_no_flag_stalls_with_no_file_in_its_folder(
    run, monkeypatch, tmp_path_factory, has_a_home
):
    home = tmp_path_factory.mktemp("home") if has_a_home else run.folder / "nonexistent"
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=str(home)))
    short = {"learn_after": 1, "least_quiet": 40, "least_stall": 30}
    stalls = replace(run.config.stalls, restart_qos=("normal",), **short)
    run.flags, run.config, seen = Watch(), replace(run.config, stalls=stalls), set()

    def each_second(second):
        seen.update(path.name for path in run.folder.iterdir())
        if second <= 70:
            run.log(f"step {second}")

    run.each_second = each_second
    assert ([kind for kind, *_ in run.watch(130)], seen) == ([Cause.STALL], {"out"})
    told, restart = run.output.read_text().splitlines()[-2:]
    assert restart.endswith("so it is to be restarted.") and "b is named" in told
    assert told.startswith("slurm-nvl: Job 1 had shown no progress")
    saved = [f"The evidence is in {path}." in told for path in home.rglob("slurm-1.stall-*.txt")]
    assert (saved, len(list(home.rglob("1-*.json")))) == ([True] * has_a_home, has_a_home)


def test_a_request_that_no_daemon_takes_is_renewed_and_is_withdrawn_at_progress(run):
    run.each_second = lambda second: (second <= 30 or second > 95) and run.log(f"step {second}")
    assert [at for *_, at in run.watch()] == [50, 70, 90]
    assert (run.listed.request, len(list(run.folder.glob("*.txt")))) == (None, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"state": "SUSPENDED"},
        {"preempted": True},
        {"died": Died.WORK},
        {"batch_host": "another"},
        {"time_limit": 150},
        {"marks": Marks(signal=12), "time_limit": 1500},
        {"marks": Marks(run=BEGAN, leave=BEGAN + 200)},
        {"marks": Marks(swaps=Swaps(BEGAN, leaving=("b",)))},
    ],
)
def test_a_job_that_has_an_excuse_is_left_alone(run, change):
    run.listed = replace(run.listed, **change)
    assert (run.watch(), run.calls > 0) == ([], True)


def test_with_no_controller_it_tries_once_a_stall_time(run):
    run.listed = NoAnswer("away")
    assert (run.watch(), run.calls) == ([], 3)


def test_a_new_step_gets_a_start_up(run):
    run.task = STOPPED._replace(age=10)
    assert run.watch() == []


def test_a_look_that_storage_holds_up_starts_the_clock_again(run):
    def held_up(second):
        if second <= 30:
            run.log(f"step {second}")
        elif second == 31:
            run.now += 600

    run.each_second = held_up
    assert run.watch(660) == [(Cause.STALL, "b", 651)]


@pytest.mark.parametrize("sign", ["a task", "a full disk", "a slow disk"])
def test_trouble_with_storage_is_told_once_and_restarts_nothing(run, monkeypatch, sign):
    def save(*_):
        if sign == "a full disk":
            raise FileError("x", "No space left on device")
        run.now += 6 if sign == "a slow disk" else 0

    monkeypatch.setattr(evidence, "save", save)
    if sign == "a task":
        run.task = STOPPED._replace(stuck_in="rpc_wait_bit_killable")
    assert [kind for kind, *_ in run.watch(200)] == [Notice.STORAGE]


@pytest.mark.parametrize(("gain", "last"), [(0, Notice.FUTILE), (1, Cause.STALL)])
def test_it_gives_up_on_runs_that_all_stall_at_the_same_line(run, gain, last):
    for number in range(3):
        run.listed, first = replace(run.listed, request=None), gain * number
        run.each_second = lambda second, n=first: second <= 30 and run.log(f"step {n + second}")
        run.watch(55)
    assert [kind for kind, *_ in run.requests] == [Cause.STALL, Cause.STALL, last]


def play(run, flags, lines, seconds):
    """`lines` are by their seconds."""
    run.flags, run.listed = flags, replace(run.listed, request=None)
    run.each_second = lambda second: second in lines and run.log(lines[second])
    return [kind for kind, *_ in run.watch(seconds)]


MEGATRON = Watch(600, progress="iteration +[0-9]+")


def test_lines_that_name_the_iteration_of_a_checkpoint_end_no_start_up(run):
    lines = {90: "reading the state of iteration 4000", 170: "state of iteration 4000 is in place"}
    lines |= {1020 + 60 * n: f"iteration {4001 + n}/9000 loss 1.9" for n in range(6)}
    assert play(run, MEGATRON, lines, 1400) == []


def test_a_pattern_matches_what_a_terminal_shows(run):
    lines = {200 * n: f"\x1b[31mstep {n} \x1b[32mloss 2.5\x1b[39m" for n in range(1, 12)}
    assert play(run, Watch(600, progress="step [0-9]+ loss"), lines, 2300) == []


def test_runs_that_hang_at_one_step_are_left_alone_whatever_their_clocks(run):
    for hour in range(10, 14):
        text = "[{hour}:01:{n}0] iteration 50{n} took 19{hour}{n} ms"
        lines = {80 + 20 * n: text.format(hour=hour, n=n) for n in range(1, 5)}
        said = play(run, MEGATRON, lines, 800)
    assert said == [Cause.STALL, Cause.STALL, Notice.FUTILE, Notice.FUTILE]


STEPS = {second: f"step {second}" for second in range(1, 800)}


@pytest.mark.parametrize(
    ("flags", "said", "after"),
    [
        (Watch(600), Cause.STALL, 660),
        (Watch(auto=True), Cause.STALL, 180),
        (Watch(), Notice.QUIET, 180),
    ],
)
def test_a_server_that_repeats_one_line_has_hung(run, flags, said, after):
    again = {at: f"[12:{at // 60}:00] no free block in 60 seconds" for at in range(840, 1500, 60)}
    assert set(play(run, flags, STEPS | again, 1500)) == {said}
    assert run.requests[0][2] < 800 + after


@pytest.mark.parametrize(("where", "looks"), [("here", 0), ("elsewhere", 4)])
def test_a_job_that_is_at_work_is_left_alone_and_costs_few_steps(run, where, looks):
    setattr(run, where, Activity(network=10**9))
    assert play(run, Watch(auto=True), STEPS, 1300) == []
    assert (run.looks, run.calls) == (looks, looks)
    assert play(run, Watch(auto=True), STEPS, 1500) == [Notice.QUIET]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (Watch(20), "has never advanced"),
        (Watch(auto=True), "has never advanced"),
        (Watch(20, progress="step"), "has matched"),
        (Watch(20, heartbeat="/nonexistent"), "has never existed"),
    ],
)
def test_a_job_that_has_never_shown_progress_is_told_so_and_not_restarted(run, flags, why):
    said, record = [], run.folder / ".slurm-nvl-1.json"
    run.flags = flags
    run.each_second = lambda second: (
        run.log("a banner") if second == 1 else second == 2400 and said.append(record.read_text())
    )
    assert [kind for kind, *_ in run.watch(2500)] == [Notice.BLIND]
    assert why in said[0]


def test_a_file_that_only_another_node_has_open_is_followed(run):
    (theirs := run.folder / "rank-63").write_text("step 0\n")
    run.their_files = [OutputFile(str(theirs), theirs.stat().st_ino)]
    run.flags = run.flags._replace(startup=30)
    run.each_second = lambda second: second < 60 and append(theirs, f"step {second}\n")
    assert [(kind, at) for kind, _, at in run.watch(90)] == [(Cause.STALL, 79)]


def append(path, text):
    with open(path, "a") as file:
        file.write(text)
