"""The report, from a daemon's real journal on the cluster in memory and from synthetic runs."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from drills.report_cost import write_year
from harness.memory import Site
from slurm_nvl.daemon.journal import Step, read_incidents, reading
from slurm_nvl.daemon.records import Fault, read_records, read_restores
from slurm_nvl.ledger.costs import Assumed, Costs
from slurm_nvl.ledger.page import page
from slurm_nvl.ledger.past_incidents import add_restores, from_journal
from slurm_nvl.ledger.report import Report
from slurm_nvl.ledger.tables import summary
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.protocol import JobRequest, Notice
from slurm_nvl.model.settings import Config, DaemonSettings
from slurm_nvl.model.silence import Silence
from slurm_nvl.slurm import accounting
from slurm_nvl.slurm.accounting import Run, read_runs
from snapshots import ALL_SPARES
from stories import Supervised, with_spares

ASSUMED = Assumed(checkpoint_interval=600, restart_time=20)


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path, ALL_SPARES))


def report_of(site, runs=None):
    path = Path(site.config.daemon.state_dir, "journal.sqlite")
    records, costs = read_records(path), Costs(site.config, ASSUMED, site.time())
    incidents = from_journal(site.steps(), read_incidents(path), records.faults, site.time())
    add_restores(incidents, read_restores(path))
    costs.add_without_accounting(incidents) if runs is None else costs.add(runs, incidents)
    racks = site.cluster.racks
    return Report(
        site.time() - 86_400, site.time(), site.config, costs, racks, records, False, bool(runs)
    ).record()


def run(start, end, state="COMPLETED", nodes="r01n[01-04]", comment="", job="1", size=4):
    return Run(job, "ada", "gpu", start, end, state, size, nodes, comment)


def test_the_cause_and_outcome_are_those_that_the_journal_has_stored(site):
    site.ask(site.start(4), Cause.STALL)
    site.run_for(20)
    path = Path(site.config.daemon.state_dir, "journal.sqlite")
    assert list(read_incidents(path).values()) == [("stall", "restarted")]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE incidents SET cause = 'of-a-later-release', outcome = 'held'")
    (incident,) = report_of(site)["incidents"]
    assert (incident["kind"], incident["outcome"]) == ("of-a-later-release", "held")


def test_a_recovery_is_timed_and_the_jobs_times_add_up(site):
    job = site.start(4)
    site.cluster.sleep(1000)
    victim, failed = min(job.nodes), int(site.time())
    site.report(victim)
    site.run_for(200)
    again = site.job(job.id).started
    record = report_of(site, [run(job.started, failed, "REQUEUED"), run(again, again + 100)])
    (incident,), (time,), (fault,) = record["incidents"], record["jobs"], record["faults"]
    assert [incident[key] for key in ("job", "nodes", "cause", "outcome")] == [
        "1",
        [victim],
        "Xid 79",
        "restarted",
    ]
    assert (
        incident["seconds"] == time["between_runs"] == pytest.approx(again + 0.5 - failed, abs=0.2)
    )
    assert (time["elapsed"], time["productive"]) == (1100, 1100 - 300 - 20)
    assert (fault["nodes"], fault["rack"], fault["jobs"]) == ([victim], victim[:3], {"1": 4})
    lost = {name: each["node_hours"] * 3600 for name, each in record["lost_by_class"].items()}
    assert lost["work_redone"] == pytest.approx(1200) and 600 < lost["idle_spares"] < 1600
    assert record["lost_node_hours"] * 3600 == pytest.approx(sum(lost.values()))
    assert record["estimates"]["with_stock_slurm"] == pytest.approx(4 * 130 / 3600)


def test_a_job_that_starts_from_its_kept_folder_redoes_only_the_work_since_that_save(site):
    job = site.start(4)
    site.cluster.sleep(1000)
    failed = int(site.time())
    site.report(min(job.nodes))
    site.run_for(20)
    again = site.job(job.id).started
    site.cluster.change_job(
        job.id, request=JobRequest(again, Notice.RESTORED, failed - 40), own_comment=""
    )
    site.run_for(200)
    record = report_of(site, [run(job.started, failed, "REQUEUED"), run(again, again + 100)])
    assert record["lost_by_class"]["work_redone"]["node_hours"] * 3600 == pytest.approx(4 * 40, 0.1)
    assert (len(record["incidents"]), site.job(job.id).own_comment) == (1, None)


def test_the_row_of_a_forgotten_resize_adds_no_time(site):
    began = int(site.time()) - 1000
    runs = [run(began + 5, 0, "RUNNING"), run(began, began + 19)]
    assert report_of(site, runs)["jobs"][0]["elapsed"] == 19


def test_the_text_gives_what_was_measured_first_and_the_estimates_apart(site):
    job = site.start(4)
    site.cluster.sleep(100)
    site.report(min(job.nodes))
    site.run_for(20)
    measured, estimated, *_ = summary(report_of(site))
    assert "1 incidents, in which jobs were out for 0.00 node-hours" in measured
    assert estimated.startswith("Estimated, not measured: 0.")


def test_each_kind_of_incident_has_its_outcome_with_no_accounting(site):
    swapped = Supervised(site)
    stalled, fixed = site.start(2), site.start(2, requeue=False)
    site.report(swapped.first[1])
    site.report(min(fixed.nodes), "Xid 48")
    site.ask(stalled, Cause.STALL)
    site.run_for(60)
    found = {each["job"]: (each["cause"], each["outcome"]) for each in report_of(site)["incidents"]}
    assert found == {
        swapped.id: ("Xid 79", "swapped"),
        stalled.id: ("stall", "restarted"),
        fixed.id: ("Xid 48", "no-requeue"),
    }


@pytest.mark.parametrize(("of_a_standby", "outcomes"), [(True, []), (False, ["swapped"])])
def test_a_standbys_fault_costs_its_job_nothing(site, of_a_standby, outcomes):
    job = Supervised(site)
    victim = max(job.job.nodes.difference(job.first)) if of_a_standby else job.first[1]
    site.report(victim)
    site.run_for(60)
    record = report_of(site)
    assert [fault["nodes"] for fault in record["faults"]] == [[victim]]
    assert [incident["outcome"] for incident in record["incidents"]] == outcomes
    assert bool(record["lost_by_class"]["work_redone"]["node_hours"]) == bool(outcomes)


def test_an_incident_does_not_begin_with_a_fault_that_an_earlier_one_dealt_with(site):
    job = Supervised(site)
    site.report(job.first[1])
    site.run_for(600)
    second = site.time()
    site.report(job.first[2], "Xid 48")
    site.run_for(60)
    swap, restart = report_of(site)["incidents"]
    assert (swap["cause"], swap["outcome"], restart["cause"]) == ("Xid 79", "swapped", "Xid 48")
    assert restart["began"] == pytest.approx(second, abs=1)


@pytest.mark.parametrize(
    ("faults_at", "times"), [([100], [(100, 104)]), ([100, 101.5], [(100, None), (101.5, 104)])]
)
def test_a_fence_that_comes_after_the_requeue_opens_no_second_incident(faults_at, times):
    """There was no room at first. With a new fault on that node, there are two incidents."""
    steps = [
        Step(1, 100.5, "Requeue", "", "done", "7", "a1", "7-100", "node-failed"),
        Step(2, 102.5, "SetFence", "", "done", "7", "b1", "7-102", "node-failed"),
        Step(3, 102.8, "Assign", "", "done", "7", "a1", "7-102", "node-failed"),
        Step(4, 104, "DropFence", "", "done", "7", "", "7-102", "running"),
    ]
    faults = [Fault("a1", "a", at, None, "Xid 79", False, "7:1", True) for at in faults_at]
    assert [(each.began, each.ended) for each in from_journal(steps, {}, faults, 200)] == times


def test_a_requeue_that_a_controller_lost_opens_no_second_incident():
    steps = [
        Step(1, 100.5, "Requeue", "", "done", "7", "a1", "7-100", "node-failed"),
        Step(2, 105.5, "Requeue", "", "done", "7", "a1", "7-105", "node-failed"),
    ]
    faults = [Fault("a1", "a", 100, None, "Xid 79", False, "7:1", True)]
    assert [each.began for each in from_journal(steps, {}, faults, 200)] == [100]


@pytest.mark.parametrize(
    ("faults_at", "times"),
    [
        ([(100, None)], [(100, 135)]),
        ([(100, 103), (105, None)], [(100, 102), (105, 135)]),
        ([], [(100.5, 102), (106, 135)]),
    ],
    ids=["one fault", "a relapse", "no record of faults"],
)
def test_a_whole_restart_that_a_controller_forgot_opens_no_second_incident(faults_at, times):
    steps = [
        Step(1, 100.5, "Requeue", "", "done", "7", "a1", "7-100", "node-failed"),
        Step(2, 102, "DropFence", "", "done", "7", "", "7-100", "running"),
        Step(3, 106, "Requeue", "", "done", "7", "a1", "7-106", "node-failed"),
        Step(4, 135, "DropFence", "", "done", "7", "", "7-106", "running"),
    ]
    faults = [Fault("a1", "a", *span, "Xid 79", False, "7:1", True) for span in faults_at]
    assert [(each.began, each.ended) for each in from_journal(steps, {}, faults, 200)] == times


def test_a_fence_that_is_made_anew_while_the_job_stops_opens_no_second_incident():
    steps = [
        Step(1, 100.5, "Requeue", "", "done", "7", "a1", "7-100", "node-failed"),
        Step(2, 124.5, "SetFence", "", "done", "7", "b1", "7-124", "node-failed"),
        Step(3, 126, "Assign", "", "done", "7", "", "7-124", "node-failed"),
        Step(4, 128, "DropFence", "", "done", "7", "", "7-124", "running"),
    ]
    faults = [Fault("a1", "a", 100, None, "Xid 79", False, "7:1", True)]
    assert [(each.began, each.ended) for each in from_journal(steps, {}, faults, 200)] == [
        (100, 128)
    ]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["node-failed"], [("restarted", 131)]),
        (["node-failed", "swapped"], [("swapped", 127.5), ("restarted", 131)]),
    ],
    ids=["cut short", "finished"],
)
def test_a_swap_that_gives_way_to_a_requeue_is_one_incident_with_it(codes, expected):
    """Slurm sets the script's node down two seconds after the swap has begun."""
    marks = enumerate(codes)
    steps = [Step(n, 126.5 + n, "Mark", "", "done", "7", "a1", "7-126", code) for n, code in marks]
    steps += [
        Step(2, 128.5, "Requeue", "", "done", "7", "a1", "7-128", "node-failed"),
        Step(3, 131, "DropFence", "", "done", "7", "", "7-128", "running"),
    ]
    faults = [Fault("a1", "a", 100, None, "not responding", False, "7:2", True)]
    assert [(each.outcome, each.ended) for each in from_journal(steps, {}, faults, 200)] == expected


@pytest.mark.parametrize("resized_at", [398, 401])
def test_a_node_that_slurm_takes_from_a_job_starts_no_new_run(resized_at):
    """Accounting has a row for each size, before or after the daemon has noticed."""
    steps = [
        Step(1, 400.5, "Requeue", "", "done", "1", "a1", "1-400", "node-failed"),
        Step(2, 404, "DropFence", "", "done", "1", "", "1-400", "running"),
    ]
    faults = [Fault("a1", "a", 100, None, "lost by Slurm", False, "1:4", True)]
    runs = [run(0, resized_at, "RESIZING"), run(resized_at, 402, "REQUEUED", size=3), run(403, 999)]
    (costs := Costs(Config(), ASSUMED, 999)).add(runs, from_journal(steps, {}, faults, 999))
    assert [(each.began, each.ended) for each in costs.incidents] == [(100, 403.5)]
    assert costs.jobs[0].lost_by_class["work_redone"] == 100


def test_an_incident_begins_with_its_nodes_first_fault_and_not_with_a_relapse():
    steps = [
        Step(1, 400, "Requeue", "", "done", "1", "a1", "1-400", "node-failed"),
        Step(2, 410, "DropFence", "", "done", "1", "", "1-400", "running"),
    ]
    faults = [
        Fault("a1", "a", 230, 405, "lost by Slurm", False, "1:4", True),
        Fault("a1", "a", 406, None, "Xid 149", False, "", True),
    ]
    (incident,) = from_journal(steps, {}, faults, 999)
    assert (incident.began, incident.cause) == (230, "lost by Slurm")


def test_a_first_run_that_slurm_has_forgotten_ends_where_the_next_begins():
    (costs := Costs(Config(), ASSUMED, 999)).add([run(0, 0, "RUNNING"), run(45, 60)], [])
    assert [job.elapsed for job in costs.jobs] == [60]


def test_a_standby_that_died_unnoticed_costs_its_job_time_only_from_the_swap_to_it():
    steps = [
        Step(1, 112.5, "Mark", "", "done", "1", "a1", "1-112", "node-failed"),
        Step(2, 114, "Mark", "", "done", "1", "", "1-112", "swapped"),
        Step(3, 122.5, "Requeue", "", "done", "1", "a2", "1-122", "node-failed"),
        Step(4, 131, "DropFence", "", "done", "1", "", "1-122", "running"),
    ]
    faults = [
        Fault("a2", "a", 100, None, "not responding", False, "1:2", True),
        Fault("a1", "a", 112, None, "Xid 79", False, "1:2", True),
    ]
    runs = [run(0, 129, "REQUEUED"), run(130, 999)]
    (costs := Costs(Config(), ASSUMED, 999)).add(runs, from_journal(steps, {}, faults, 999))
    assert [(each.began, each.ended) for each in costs.incidents] == [(112, 114), (114, 130.5)]


@pytest.mark.parametrize(
    ("runs", "began", "ended"),
    [
        ([run(0, 109, "NODE_FAIL"), run(112, 900, "REQUEUED"), run(901, 999)], 109.5, 112.5),
        ([run(0, 109, "NODE_FAIL"), run(112, 0, "RUNNING")], 109.5, 112.5),
        ([run(0, 50, "PREEMPTED"), run(112, 112, "NODE_FAIL"), run(113, 999)], 112, 113.5),
    ],
    ids=["the next", "the next, which still runs", "the one that was hit"],
)
def test_a_run_that_began_in_the_second_of_the_notice_is_told_by_its_end(runs, began, ended):
    steps = [
        Step(1, 112.2, "Assign", "", "done", "1", "a1", "1-111", "node-failed"),
        Step(2, 113.3, "DropFence", "", "done", "1", "", "1-111", "running"),
    ]
    faults = [Fault("a1", "a", 109.5, None, "Xid 79", False, "1:4", True)]
    (costs := Costs(Config(), ASSUMED, 999)).add(runs, from_journal(steps, {}, faults, 999))
    assert [(each.began, each.ended) for each in costs.incidents] == [(began, ended)]


def test_a_dead_nodes_fault_began_with_its_silence_though_a_crowd_fell_silent_later(site):
    victim, now = min(site.start(4).nodes), site.time()
    site.silences = lambda: {victim: Silence(site.time() - now, True, seconds_before=15)}
    site.run_for(60)
    assert [fault["at"] for fault in report_of(site)["faults"]] == [pytest.approx(now - 15, abs=1)]


def test_a_node_that_slurm_has_lost_failed_over_a_time_out_before(site):
    lost = int(site.time())
    site.cluster.change_node("r01n01", add={"down"}, reason="Not responding", since=lost)
    site.cluster.change_node("r01n02", add={"down"}, reason="smoke", since=lost)
    site.run_for(20)
    times = {fault["nodes"][0]: fault["at"] - lost for fault in report_of(site)["faults"]}
    assert times == pytest.approx({"r01n01": -400, "r01n02": 0}, abs=1)


def test_a_fault_counts_once_across_daemons_and_a_racks_is_one_and_no_nodes(site):
    site.cluster.change_node("r01n01", add={"down"}, reason="<script>smoke")
    for node in site.cluster.racks[2].nodes:
        site.report(node, "Xid 149")
    for _ in range(3):
        site.run_for(20)
    record = report_of(site)
    assert [(len(fault["nodes"]), fault["cause"]) for fault in record["faults"]] == [
        (1, "<script>smoke"),
        (6, "Xid 149"),
    ]
    assert list(record["scores"]) == ["r01n01"] and record["lemons"] == []
    html = page(record, site.cluster.racks)
    assert "&lt;script&gt;smoke" in html and "<script" not in html and "http" not in html


def faults_of(site):
    return [(len(fault["nodes"]), fault["cause"]) for fault in report_of(site)["faults"]]


@pytest.mark.parametrize("first", ["Xid 79", "smoke"])
def test_a_node_that_returns_and_fails_again_between_two_passes_has_two_faults(site, first):
    if first == "smoke":
        site.cluster.change_node("r01n01", add={"down"}, reason=first)
    else:
        site.report("r01n01", first)
    site.run_for(20)
    site.cluster.change_node("r01n01", remove={"down", "drain"}, reason="")
    site.report("r01n01")
    for _ in range(2):
        site.run_for(20)
    assert faults_of(site) == [(1, first), (1, "Xid 79")]


def test_a_nodes_own_fault_that_outlasts_its_racks_stays_its_own(site):
    own, *others = site.cluster.racks[2].nodes
    site.report(own)
    site.run_for(20)
    for node in others:
        site.report(node, "Xid 149")
    site.run_for(20)
    assert "CloseRack" in {step.kind for step in site.steps()}
    for node in others:
        site.cluster.change_node(node, comment="")
    site.run_for(20)
    assert faults_of(site) == [(1, "Xid 79"), (5, "Xid 149")]


def test_a_fault_that_a_reader_keeps_out_of_the_journal_is_written_at_the_next_pass(site):
    site.cluster.change_node("r01n01", add={"drain"}, reason="tests")  # so no step follows below
    daemon = site.daemon()
    daemon.run_once()
    site.cluster.change_node("r01n01", add={"down"}, reason="smoke")
    with reading(Path(site.config.daemon.state_dir, "journal.sqlite")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM faults").fetchall()
        daemon.one_pass()
    assert faults_of(site) == []
    daemon.one_pass()
    assert faults_of(site) == [(1, "smoke")]


def test_while_only_observing_it_says_what_acting_would_have_saved(tmp_path):
    site = Site(tmp_path, Config(daemon=DaemonSettings(observe_only=True)))
    site.report(min(site.start(8).nodes))
    site.run_for(30)
    record = report_of(site)
    assert (record["incidents"], len(record["faults"])) == ([], 1)
    assert record["estimates"]["acting_would_have_saved"] == pytest.approx(8 * 127 / 3600)


def test_a_users_incidents_come_from_accounting_and_no_estimate_exceeds_a_job():
    runs = [
        run(0, 50, "REQUEUED"),
        run(0, 90, "FAILED", job="2"),
        run(0, 50, "REQUEUED", job="3"),  # by its owner, with scontrol
        run(53, 60, nodes="r01n[02-05]", comment="nvl:restarts=1"),
        run(200, 300, job="3"),
    ]
    (costs := Costs(Config(), ASSUMED, 999)).add(runs, None)
    (incident,) = costs.incidents
    assert (incident.job, incident.nodes, incident.seconds) == ("1", ["r01n01"], 3)
    times = {job.job: (job.productive, job.lost) for job in costs.jobs}
    assert times == {"1": (0, 57), "2": (80, 10), "3": (150, 0)}


def test_sacct_may_print_a_sites_comment_of_several_lines(tmp_path, monkeypatch):
    rows = "7_1|ada|gpu|5|Unknown|RUNNING|2|a[1-2]|{\nx|y}\n"
    rows += "8|ada|gpu|None|9|CANCELLED by 0|1|None assigned|\n"
    (tmp_path / "sacct").write_text(f"#!/bin/sh\necho '{rows}'")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(read_runs(0)) == [Run("7_1", "ada", "gpu", 5, 0, "RUNNING", 2, "a[1-2]", "{")]


def test_the_command_with_and_without_slurmdbd(tmp_path):
    write_year(tmp_path, 0.003)
    variables = os.environ | {
        "PATH": f"{tmp_path}:/bin",
        "SLURM_NVL_CONFIG": f"{tmp_path}/nvl.yaml",
    }

    def report(*words):
        command = [sys.executable, "-m", "slurm_nvl", "report", "--since=1y", *words]
        return subprocess.check_output(command, env=variables, text=True)

    record = json.loads(report("--json", f"--html={tmp_path}/page.html"))
    assert (record["job_count"], len(record["jobs"]), len(record["incidents"])) == (3000, 3000, 5)
    assert record["outcomes"]["restarted"]["p50"] == pytest.approx(3.9, abs=0.01)
    assert (tmp_path / "page.html").read_text().count('class="rack"') == 128
    (tmp_path / "sacct").write_text("#!/bin/sh\necho accounting storage is disabled >&2; exit 1")
    said = " ".join(report().split())
    assert "5 incidents" in said and "left out, as sacct failed" in said and "holds 0" not in said


def test_a_run_whose_end_a_controller_forgot_lasts_only_until_the_next(site):
    site.run_for(1)
    runs = [run(100, 110, "REQUEUED"), run(111, 0, "RUNNING"), run(120, 200)]
    assert [job["elapsed"] for job in report_of(site, runs)["jobs"]] == [10 + 9 + 80]


def test_a_restart_whose_start_slurm_has_erased_is_timed_by_the_journal(site):
    job = site.start(4)
    site.cluster.sleep(1000)
    failed = int(site.time())
    site.report(min(job.nodes))
    site.run_for(600)
    rows = (
        f"1|ada|gpu|{job.started}|{failed}|REQUEUED|4|r01n[01-04]|",
        f"1|ada|gpu|None|{failed + 500}|PREEMPTED|4|r01n[02-05]|",
        f"1|ada|gpu|{failed + 510}|{failed + 520}|COMPLETED|4|r01n[02-05]|",
        f"2|ada|gpu|None|{failed}|CANCELLED by 0|4|None assigned|",
    )
    record = report_of(site, filter(None, map(accounting._run, rows)))
    (incident,), (time,) = record["incidents"], record["jobs"]
    assert incident["seconds"] < 20 and time["elapsed"] == failed - job.started + 10
