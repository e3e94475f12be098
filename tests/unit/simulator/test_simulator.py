"""The capacity model and the simulator."""

import csv
import json
import math
import re
import statistics
import subprocess
import sys
from collections import Counter
from datetime import datetime, timezone

import pytest

from pages import ROOT, blocks, run_here
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.model.actions import Drain
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import numbered_racks
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Node
from slurm_nvl.model.spans import DAY, HOUR, YEAR
from slurm_nvl.policy.plan import make_plan
from slurm_nvl.simulator import controller, jobs, report
from slurm_nvl.simulator.capacity import Capacity, fitting_sizes
from slurm_nvl.simulator.faults import FaultLog, Outage
from slurm_nvl.simulator.findings import Estimate, Findings
from slurm_nvl.simulator.jobs import Work
from slurm_nvl.simulator.policies import ALL_POLICIES, POLICIES, Assumptions
from slurm_nvl.simulator.read_faults import read_faults
from slurm_nvl.simulator.read_jobs import read_jobs
from slurm_nvl.simulator.replay import Replay, Scenario
from slurm_nvl.simulator.study import Study, run_study

TRACE = ROOT.parent / "shared" / "traces" / "infinitehbd-faults.json"
MODEL = Capacity(128, 18, 0.02, 490 * DAY, fitting_sizes(18, [2]))


def cli(*words):
    command = [sys.executable, "-m", "slurm_nvl", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_published_figures():
    found = json.loads(cli("capacity", "--racks", 128, "--unavailable", 0.02, "--json").stdout)
    usable = {row["size"]: round(row["usable_nodes"]) for row in found["slices"]}
    assert (usable[16], usable[18], usable[1], len(usable)) == (2037, 1602, 2258, 18)
    between = found["seconds_between_interruptions"]
    assert (found["best_size"], between["rack"] // DAY, between["cluster"] // HOUR) == (16, 27, 5)


def test_the_best_size_changes_where_the_curves_cross():
    assert [(s.below, s.above) for s in MODEL.switches] == [(18, 16), (16, 14), (14, 12)]
    p = MODEL.switches[0].unavailable
    at_least_16 = sum(math.comb(18, k) * p**k * (1 - p) ** (18 - k) for k in range(3))
    assert 16 * at_least_16 == pytest.approx(18 * (1 - p) ** 18, rel=1e-5)
    assert (fitting_sizes(18, [2, 3]), fitting_sizes(18, [16])) == ([12, 18], [16])
    assert [Capacity(1, 18, p, 1, [18]).usable[6] for p in (0, 1)] == [18, 0]


@pytest.mark.parametrize(
    "words",
    [
        "capacity --unavailable 2",
        "capacity --unavailable nan",
        "capacity --mttr 20",
        "capacity --unavailable 1% --mtbf 1d --mttr 1h",
        "capacity --group-gpus 128",
        "simulate --spares 18",
        "simulate --racks 10000 --days 3000",
    ],
)
def test_mistakes_are_wrong_usage(words):
    done = cli(*words.split())
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)


def replayed(policy, works, outages=(), length=10 * HOUR, racks=2):
    scenario = Scenario(numbered_racks(racks, 18), works, outages, length)
    replay = Replay(scenario, POLICIES[policy])
    replay.world.starts = []
    return replay.run(), replay.world.starts


def test_goodput_leaves_out_what_a_restart_loses():
    fault = [Outage("r02n05", 1.5 * HOUR, DAY)]
    figures, starts = replayed("recovery", [Work(0, 16, DAY, group=16)], fault)
    assert figures["goodput_node_hours"] == pytest.approx(16 * (10 - 0.5 - 303 / HOUR))
    assert (starts[1][0], starts[0][2] ^ starts[1][2]) == (1.5 * HOUR + 3, {"r02n05", "r02n17"})
    assert figures["recovered_in_place"] == 1


@pytest.mark.parametrize(
    ("policy", "failed", "redone"),
    [
        ("recovery", ["r02n05"], 60 + 300 + 15),  # the save of that second was not safe
        ("recovery", ["r02n05", "r02n06"], 1800 + 300),
        ("stock-segments", ["r02n05"], 1800 + 300),
    ],
)
def test_a_kept_folder_saves_the_work_up_to_its_last_copy(policy, failed, redone):
    faults = [Outage(node, 1.5 * HOUR, DAY) for node in failed]
    assumed, job = Assumptions(keep_interval=60), Work(0, 16, DAY, group=16)
    scenario = Scenario(numbered_racks(2, 18), [job], faults, 10 * HOUR, assumed=assumed)
    figures = Replay(scenario, ALL_POLICIES[policy]).run()
    assert figures["interruptions"] == 1
    assert figures["redone_nodes"] * 10 * HOUR == pytest.approx(16 * redone)


def test_a_kept_folder_does_not_wait_for_over_an_hour():
    times = {"r01n01": 1, "r01n02": 1, "r01n05": 1.5 * HOUR}
    faults = [Outage(node, at, 3 * HOUR) for node, at in times.items()]
    assumed, job = Assumptions(keep_interval=60), Work(2, 16, DAY, group=16)
    scenario = Scenario(numbered_racks(1, 18), [job], faults, 10 * HOUR, assumed=assumed)
    figures = Replay(scenario, POLICIES["recovery"]).run()
    assert figures["redone_nodes"] * 10 * HOUR == pytest.approx(16 * (1798 + 300))


def test_the_simulator_takes_its_steps_from_the_daemons_own_make_plan(monkeypatch):
    codes = set()

    def watched(*arguments, **named):
        plan = make_plan(*arguments, **named)
        codes.update(step.code.value for step in plan.actions)
        return plan

    monkeypatch.setattr(controller, "make_plan", watched)
    study = Study(numbered_racks(16, 18), 30 * DAY, backlog=True)
    Replay(study.scenario(1), POLICIES["lending"], jobs.backlog(1)).run()
    Replay(study.scenario(1), POLICIES["defrag"]).run()
    assert codes >= {"spares-due", "node-failed", "spares-offered", "evicted", "making-room"}


def test_without_recovery_a_waiting_job_takes_the_rack():
    works, fault = [Work(0, 16, DAY, group=16)] * 2, [Outage("r01n05", HOUR, DAY)]
    assert [job for _, job, _ in replayed("slices", works, fault, racks=1)[1]] == [1, 2]
    assert [job for _, job, _ in replayed("recovery", works, fault, racks=1)[1]] == [1, 1]


def test_stock_blocks_cut_a_group_and_slow_its_job():
    figures, starts = replayed("stock-blocks", [Work(0, 32, DAY, group=16)])
    assert sorted(Counter(node[:3] for node in starts[0][2]).values()) == [14, 18]
    assert (figures["groups_cut"], figures["goodput_nodes"]) == (0.5, pytest.approx(32 * 0.57))


def test_backfilling_does_not_delay_the_first_waiting_job():
    works = [Work(0, 8, HOUR, HOUR), Work(1, 16, HOUR), Work(2, 4, HOUR, DAY), Work(3, 4, 60, 60)]
    _, starts = replayed("slices", works, racks=1)
    assert [(at, job) for at, job, _ in starts] == [(0, 1), (3, 4), (HOUR, 2), (2 * HOUR, 3)]


@pytest.mark.parametrize("policy", POLICIES)
def test_no_node_is_used_twice_or_while_down_and_every_second_is_counted(policy):
    study = Study(numbered_racks(8, 18), 20 * DAY, load=0.9, unavailable=0.06, mtbf=15 * DAY)
    replay = Replay(study.scenario(1), POLICIES[policy])
    world, start = replay.world, replay.world.start

    def checked(task, nodes):
        assert len(set(nodes)) == task.size
        assert not set(nodes) & {*world.holder, *world.down}
        assert task.work.borrow or not set(nodes) & world.spares
        start(task, nodes)

    world.start = checked
    found = replay.run()
    used = sum(found[f"{name}_nodes"] for name in ("goodput", "slowed", "redone"))
    assert used == pytest.approx(found["busy_nodes"])
    assert (found["groups_cut"] == 0) == (policy not in ("no-topology", "stock-blocks"))
    assert (found["moves"] > 0) == (policy == "defrag")
    assert found["jobs_finished"] > 100


def test_the_simulator_converges_to_the_model():
    """On a sixteenth of the racks, with brief faults, which is as many samples in less time."""
    policies = {"slices": 16, "whole-racks": 18}
    study = Study(numbered_racks(8, 18), 2 * YEAR, workload="slices", load=1.1, mtbf=24.5 * DAY)
    for policy, size in policies.items():
        runs = [Replay(study.scenario(seed), POLICIES[policy]).run() for seed in range(2)]
        busy = statistics.mean(run["busy_nodes"] for run in runs)
        assert 16 * busy == pytest.approx(MODEL.usable[size], rel=0.015)


def test_a_backlog_fills_the_spares():
    study = Study(numbered_racks(8, 18), 10 * DAY, workload="slices", load=1.2, mtbf=49 * DAY)
    lent, idle = (
        Replay(study.scenario(1), POLICIES[name], jobs.backlog(1)).run()
        for name in ("lending", "recovery")
    )
    assert (lent["occupancy"] > 2230 / 2258, lent["groups_cut"]) == (True, 0)
    assert idle["occupancy"] < 0.93


def test_seeds_repeat_whatever_the_workers():
    study = Study(numbered_racks(3, 18), 5 * DAY, policies=["defrag"], seeds=[1, 2])
    (one, two), again = run_study(study)["defrag"], run_study(study, workers=2)
    assert ([one, two] == again["defrag"], one == two) == (True, False)


def test_intervals_and_losses():
    assert Estimate.of([1, 2, 3, None]) == (2, pytest.approx(4.3 / math.sqrt(3)))
    base, _ = replayed("slices", [Work(0, 1, HOUR)])

    def runs(*values):
        return [base | {"goodput_nodes": value} for value in values]

    clear = Findings({"stock-blocks": runs(10, 50, 90), "slices": runs(8, 48, 88)})
    assert clear.losses == ["slices against stock-blocks: goodput in nodes 48, not 50"]
    assert clear.advice.startswith("Most goodput: stock-blocks")
    noisy = Findings({"stock-blocks": runs(10, 50, 90), "slices": runs(30, 20, 88)})
    assert (noisy.losses, "cannot tell" in noisy.advice) == ([], True)
    idle = Findings({"stock-blocks": runs(0, 0, 0), "slices": runs(0, 0, 0)})
    assert idle.advice.startswith("No policy gets any work done")
    assert "&lt;script&gt;" in report.page(MODEL, clear, ["<script>"])


def test_the_page_tells_every_policy_apart(tmp_path):
    policies = " ".join(f"--policy={name}" for name in ALL_POLICIES)
    run_here(
        f"slurm-nvl simulate --racks=1 --days=1 --seeds=1 {policies} --report r.html", tmp_path
    )
    waits = next(
        svg for svg in (tmp_path / "r.html").read_text().split("<svg") if "mean wait, hours" in svg
    )
    legend = waits.partition('id="legend_1"')[2].partition("</svg>")[0]
    names = re.findall(r">([\w-]+)</text>", legend)
    assert len(set(re.findall(r"fill: (#\w+)", legend))) == len(names) == len(ALL_POLICIES)


def test_the_pages_commands_and_every_output(tmp_path):
    script = blocks("admin/planning.md")[0].rstrip() + " --report r.html --csv r.csv --json >r.json"
    assert "Use slices of 16" in run_here(script, tmp_path)
    found = json.loads((tmp_path / "r.json").read_text())["policies"]
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert float(rows[0]["mean"]) == found[0]["goodput_nodes"]["mean"] > 0
    page = (tmp_path / "r.html").read_text()
    assert (page.count("<svg"), "synthetic" in page) == (3, True)
    assert not re.search(r"""(src|href)=["'](?!#|data:)|<script|@import""", page)


NOON = datetime(2026, 3, 1, 12, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize(
    "text",
    [
        "node,start,end\nn[1-2],2026-03-01T12:00:00Z,2026-03-01T14:00:00Z\n",
        "Faults\n\nHost;From;Hours\nn2;2026/3/1 13:00+01:00;2,0\nn1;2026-03-01 12:00 UTC;2\n",
        f"node\tstart\tduration\nn1\t{NOON}\t1h\nn1\t{NOON + 60}\t119m\nn2\t{NOON}\t02:00:00\n",
        f'NodeName|TimeStart|TimeEnd|State|Reason\n|1|Unknown||x\nn1|{NOON}|Unknown|DOWN|"a|b\n'
        f"n2|{NOON}|{NOON + 7200}|DRAIN|\nn3|{NOON}|Unknown|FUTURE|\n",
    ],
    ids=["plain", "spreadsheet", "overlapping", "sacctmgr"],
)
def test_forms_of_faults(tmp_path, text):
    (tmp_path / "f").write_text(text)
    log = read_faults(tmp_path / "f")
    assert log.outages == [Outage(node, NOON, NOON + 2 * HOUR) for node in ("n1", "n2")]
    assert log.rates(8) == (0.25, 6 * HOUR)


def test_faults_from_the_journal(tmp_path):
    journal = Journal(tmp_path)
    journal.observed("n1", 100, True)
    journal.observed("n1", 400, False)
    journal.end(journal.begin(Drain(Node("n2"), "nvl: x")), "failed: no")
    assert read_faults(journal.path).outages == [Outage("n1", 100, 400)]


@pytest.mark.parametrize(
    ("read", "text", "said"),
    [
        (read_faults, "node,start,end\nn1,01/02/2026,5\n", r"f:2: '01/02/2026' is not a time"),
        (read_faults, "node,start,end\n\nn1,9,5\n", "f:3: this fault ends before"),
        (read_faults, "node,start,end\nlong-name+,1,5\n", "f:2: sacctmgr has cut"),
        (read_faults, '[{"node_id": 1}]', "record 1 needs"),
        (read_faults, "node,start,end\nn1,46082.5,46083\n", "a spreadsheet's day numbers"),
        (read_faults, "a,b\n", "columns node, start and end"),
        (read_faults, "SQLite format 3\0junk", "not a whole journal"),
        (lambda f: read_jobs(f, Config()), "Submit|NNodes|Elapsed\n5|x|9\n", "f:2: 'x' is not a"),
        (lambda f: read_jobs(f, Config()), "1|2|3\n", "save the output of 'sacct"),
    ],
)
def test_bad_input_names_the_place_and_the_fix(tmp_path, read, text, said):
    (tmp_path / "f").write_text(text)
    with pytest.raises(FileError, match=said):
        read(tmp_path / "f")


def test_sacct_rows(tmp_path):
    (tmp_path / "f").write_text(
        "JobID|JobName|Partition|Submit|Elapsed|Timelimit|NNodes\n"
        '7|"a|b|gpu|100|01:00:00|1-00:00:00|1K\n7.batch|batch||100|01:00:00||1\n'
        "7|a|gpu|4000|00:30:00|1-00:00:00|1K\n8|a|cpu|50|01:00:00||1\n9|a|gpu|60|00:00:00||2-4\n"
    )
    log = read_jobs(tmp_path / "f", Config(partitions={"gpu": Config().rack}))
    assert (log.jobs, log.start, log.skipped) == ([Work(0, 1024, 5400, DAY)], 100, 2)


def test_a_log_laid_over_a_larger_cluster_keeps_its_rate():
    log = FaultLog([Outage("a", 0, 10), Outage("b", 50, 80)], 0, 100)
    nodes = [f"n{n}" for n in range(40)]
    laid = log.laid_over(nodes, 4, 1000, seed=1)
    assert sum(min(o.end, 1000) - o.start for o in laid) == pytest.approx(0.1 * 40 * 1000)


@pytest.mark.skipif(not TRACE.exists(), reason="the public trace is not beside the checkout")
def test_the_public_trace():
    log = read_faults(TRACE)
    assert (len(log.nodes), round(log.rates(400)[0], 3)) == (231, 0.023)
    assert "add --fleet 400" in cli("capacity", "--faults", TRACE).stderr
