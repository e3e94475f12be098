"""The audits of the soak and of the twin run, on synthetic logs: each check can fail."""

from collections import Counter
from dataclasses import replace

import pytest

from drills import endurance, job_logs, soak_audit, twin_workload
from drills.outages import CUTS, NODE_CUTS, Outage
from drills.soak_audit import Evidence, Row
from drills.soak_jobs import Submitted
from drills.twin_verdict import Fate, Kind, compare
from drills.twin_workload import Job
from harness.cluster import JobView

NODES = ("r01n01", "r01n02")


def ticks(run, rank, start, end, node=None, step=0, pause=(0, 0)):
    times = [at for at in range(start, end + 1) if not pause[0] < at < pause[1]]
    return "".join(f"tick {run} {step} {rank} {node or NODES[rank]} {start} {at}\n" for at in times)


def run(start, end, done=False, minutes=60, pause=(0, 0), nodes=NODES):
    """The pause is rank 1's."""
    text = f"run {start} {','.join(nodes)} {60 * minutes}\n"
    text += ticks(start, 0, start, end) + ticks(start, 1, start, end, pause=pause)
    return text + (f"end {start} {end}\n" if done else "")


def outage(kind, start, end, node=NODES[1]):
    return Outage({node}, start, end, kind, start)


XID = [outage("xid", 110, 150)]
RESTARTED = run(100, 110) + run(120, 130, done=True)


def view(state="COMPLETED", reason="None"):
    return JobView(state, set(), 0, "", reason, "")


def audited(*texts, submitted=None, **changes):
    """Slurm's records agree with the logs, unless they are changed."""
    logs = {str(number): job_logs.parse(text) for number, text in enumerate(texts, 1)}
    rows = {
        job: [
            Row("COMPLETED" if each is runs[-1] else "REQUEUED", *times, each.nodes, 60)
            for each in runs
            for times in [(int(each.began), int(each.last_sign))]
        ]
        for job, runs in logs.items()
    }
    jobs = {job: Submitted("plain", 2, 60, group=job) for job in logs} | (submitted or {})
    evidence = Evidence(jobs, logs, dict.fromkeys(logs, view()), rows)
    return "; ".join(soak_audit.audit(replace(evidence, **changes)))


def test_a_half_written_line_is_left_for_the_next_read():
    (only,) = job_logs.parse(run(100, 102) + "tick 100 0 1 r01n02 100 1")
    assert [task.ticks for task in only.tasks] == [[100, 101, 102]] * 2


def test_a_restart_needs_a_cause():
    assert audited(RESTARTED, outages=XID) == ""
    assert audited(RESTARTED, preempted=Counter("1")) == ""
    assert audited(RESTARTED, submitted={"1": Submitted("plain", 2, 60, asked=[109])}) == ""
    assert "again with no fault" in audited(RESTARTED)
    assert "again with no fault" in audited(RESTARTED, outages=[outage("xid", 0, 200, "r02n01")])
    thrice = run(80, 90) + RESTARTED
    assert "no fault" in audited(thrice, submitted={"1": Submitted("plain", 2, 60, asked=[89])})


@pytest.mark.parametrize("kind", CUTS)
def test_only_a_long_cut_of_one_whole_node_explains_a_restart(kind):
    log = run(50, 110) + run(120, 130, done=True)
    assert "again with no fault" in audited(log, outages=[outage(kind, 100, 110)])
    assert (audited(log, outages=[outage(kind, 90, 125)]) == "") == (kind in NODE_CUTS)


def test_an_old_task_that_goes_on_after_its_pause_is_an_overlap():
    found = audited(RESTARTED + "tick 100 0 1 r01n02 100 125\n", outages=XID)
    assert "job 1 still worked 5.0 s after its next run began" in found


def test_a_rank_may_not_work_twice_in_a_swap():
    def swapped(at):
        return run(100, 110) + ticks(100, 1, at, 130, "r01n03", step=1) + "end 100 130\n"

    assert audited(swapped(111)) == ""
    assert "rank 1 of job 1 still worked on r01n02 2.0 s after" in audited(swapped(108))


def test_the_jobs_of_a_chain_keep_apart_and_in_order():
    chain = {"2": Submitted("plain", 2, 60, group="1", after="1")}
    first = run(100, 110, done=True)
    assert audited(first, run(111, 120, done=True), submitted=chain) == ""
    assert "after job 2 began" in audited(first, run(105, 120, done=True), submitted=chain)
    assert "began before job 1" in audited(first, run(80, 90, done=True), submitted=chain)


def test_a_finished_job_may_run_again_only_if_slurm_could_not_know():
    log = run(100, 110, done=True) + run(120, 130, done=True)
    assert "ran again after it had finished" in audited(log, outages=XID)
    assert "ran again after it had finished" in audited(log, outages=[outage("crash", 110, 150)])
    assert audited(log, outages=[outage("crash", 110, 150, NODES[0])]) == ""
    assert audited(log, crashes=[112]) == ""
    assert "ran again after it had finished" in audited(log, crashes=[118])
    assert audited(log, crashes=[101]) == ""  # it forgot the whole run


def test_a_job_must_end_as_planned():
    assert "left held" in audited(run(100, 110), views={"1": view("PENDING", "JobHeldAdmin")})
    failed = {"1": view("FAILED")}
    assert "lost or stranded" in audited(run(100, 110), views=failed)
    assert "lost or stranded" in audited(run(100, 110), views={})
    assert "lost" in audited(run(100, 110), views=failed, outages=[outage("cut", 107, 140)])
    assert "lost" not in audited(run(100, 110), views=failed, outages=[outage("cut", 99, 140)])


def test_a_segment_stays_in_one_rack():
    assert "across racks" in audited(run(100, 110, done=True, nodes=("r01n01", "r02n01")))


@pytest.mark.parametrize(
    ("first", "second", "grew"), [(60, 59, False), (60, 1440, True), (58, 60, True), (61, 61, True)]
)
def test_no_time_limit_grows(first, second, grew):
    log = run(100, 110, minutes=first) + run(120, 130, done=True, minutes=second)
    assert ("limit that grew" in audited(log, outages=XID)) == grew


@pytest.mark.parametrize(
    ("listed", "problem"),
    [
        ("1|REQUEUED|r01n[01-02]|100|111|60\n1|COMPLETED|r01n[01-02]|120|130|60", ""),
        ("1|REQUEUED|r01n[01-02]|100|111|60\n1|COMPLETED|r01n[01-02]|120|130|1440", "grew"),
        ("1|COMPLETED|r01n[01-02]|120|130|60", "no row in sacct for its run at 100"),
        ("1|RUNNING|r01n[01-02]|100|Unknown|60\n1|COMPLETED|r01n[01-02]|120|130|60", "never end"),
        ("1|REQUEUED|r01n[01-02]|100|111|60\n1|PENDING|None assigned|None|Unknown|60", "sacct has"),
        ("", "is COMPLETED, but sacct has []"),
    ],
)
def test_accounting_has_every_run(listed, problem):
    found = audited(RESTARTED, outages=XID, rows=soak_audit.parse_rows(listed))
    assert problem in found and bool(found) == bool(problem)


def test_accounting_has_not_stopped():
    assert "accounting has stopped" in audited(RESTARTED, outages=XID, unsent=3)


CALM = run(100, 160, done=True)


def verdict(log=CALM, kind="plain", **changes):
    state = "FAILED 1:0" if kind == "failing" else "COMPLETED 0:0"
    stock = Fate(job_logs.parse(CALM), state, eligible=99, ended_at=160.2)
    ours = replace(stock, **{"runs": job_logs.parse(log), **changes})
    return [finding.kind for finding in compare(Job("a", kind, 2), "a", ours, stock)]


def test_a_twin_that_fares_alike_has_no_finding():
    assert verdict() == verdict(ended_at=160.1, eligible=98) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"state": "NODE_FAIL 0:0"},
        {"files": {".slurm-nvl-1.json"}},
        {"output": "slurm-nvl: r01n02 has failed\n"},
        {"restarts": 1},
        {"ended_at": 161.5},
        {"eligible": 80, "for_spares": 10},
    ],
)
def test_these_are_never_allowed(changes):
    assert verdict(**changes) == [Kind.NOT_ALLOWED]


def test_exits_holds_and_waits_for_spares_are_allowed():
    assert verdict(ended_at=160.6) == [Kind.EXIT]
    assert verdict(kind="failing", ended_at=170) == [Kind.HOLD]
    assert verdict(kind="failing", ended_at=300) == [Kind.NOT_ALLOWED]
    assert verdict(eligible=80, for_spares=18) == [Kind.SPARES]


@pytest.mark.parametrize(
    "log", [run(100, 160, done=True, pause=(114, 131)), run(100, 114) + run(140, 160, done=True)]
)
def test_a_pause_or_a_restart_is_allowed_only_for_a_node_out_of_reach(log):
    assert verdict(log, cuts=[outage("cut-in", 110, 130)]) == [Kind.UNREACHABLE]
    assert verdict(log, "no-requeue", cuts=[outage("cut", 110, 130)]) == [Kind.NOT_ALLOWED]
    assert verdict(log, cuts=[outage("cut-controller", 110, 130)]) == [Kind.NOT_ALLOWED]
    assert verdict(log, cuts=[outage("cut", 110, 130, "r01n09")]) == [Kind.NOT_ALLOWED]


def test_a_cut_excuses_no_long_pause_no_overlap_and_no_second_finish():
    cuts = [outage("cut", 110, 130)]
    assert verdict(run(100, 160, done=True, pause=(114, 150)), cuts=cuts) == [Kind.NOT_ALLOWED]
    assert Kind.NOT_ALLOWED in verdict(run(100, 145) + run(140, 160, done=True), cuts=cuts)
    twice = run(100, 114, done=True) + run(140, 160, done=True)
    assert verdict(twice, cuts=cuts) == [Kind.NOT_ALLOWED]


def test_the_twins_workload_has_every_cut_and_stays_within_the_roll_calls_cap():
    waves = twin_workload.waves(1)
    assert waves == twin_workload.waves(1) and tuple(waves) == twin_workload.WAVES
    cuts = [[job.cut.kind for job in jobs if job.cut] for jobs in waves.values()]
    assert {kind for wave in cuts for kind in wave} == set(CUTS)
    assert max(sum(kind in NODE_CUTS for kind in wave) for wave in cuts) == 4


def test_endurance_has_as_many_faults_as_were_asked_for():
    assert [len(endurance._plan(faults, 1)) for faults in (1, 8, 24, 50)] == [1, 8, 24, 50]
