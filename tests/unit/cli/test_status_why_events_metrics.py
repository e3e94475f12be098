"""status, why, events and metrics."""

import contextlib
import json
import re
import shutil
import sqlite3
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from harness.memory import Site
from harness.scattered import scattered
from pages import PATH, ROOT, run_here
from released import STORED_V1
from slurm_nvl.cli.common import wrap
from slurm_nvl.cli.main import cli
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.daemon.metrics import Exporter
from slurm_nvl.model.actions import Requeue, SetGuard, SetSpares
from slurm_nvl.model.guard import Guard
from slurm_nvl.model.history import History
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.settings import Config, DaemonSettings, MetricsSettings
from slurm_nvl.slurm.commands import CommandBackend
from slurm_nvl.views.overview import survey
from slurm_nvl.views.why import explain
from snapshots import DRAINED, NOW, fence, job, snapshot

FILES = ROOT / "slurm_nvl" / "site" / "files"


def test_status_fits_128_racks_in_80_columns(monkeypatch):
    state = scattered(1, 128, (16, 1), 300)
    reason = {"states": DRAINED["states"], "reason": "\x1b[2J" + "long " * 40}
    state.nodes.update({n: replace(state.nodes[n], **reason) for n in ("r5n16", "r5n17")})
    monkeypatch.setattr(CommandBackend, "snapshot", lambda _: state)
    monkeypatch.setattr(CommandBackend, "settings", lambda _: {})
    text = CliRunner().invoke(cli, ["status"], env={"COLUMNS": "80"}, color=False).output
    assert max(map(len, text.splitlines())) <= 80
    drawn = dict(re.findall(r"(r\d+) +([#.sX]{18})", text))
    assert (len(drawn), drawn["r5"][-2:], "".join(drawn.values()).count(".")) == (128, "XX", 300)
    assert ("\\x1b[2J" in text, "no spare is left in r5" in text) == (
        True,
        not drawn["r5"].count("."),
    )
    assert len(text.splitlines()) < 65


def test_the_overview():
    jobs = job(1, "a[01-16]"), job(2, "b17", marks={"borrow": True}), job(3, "b01", requeue=False)
    state = snapshot(*jobs, changed={"a[17-18]": DRAINED}, fences=[fence(9, "b02", "b02")])
    found = survey(state, Config())
    counts = {
        "busy": 17,
        "free": 30,
        "spare": 3,
        "lent": 1,
        "fenced": 1,
        "reserved": 0,
        "drained": 2,
    }
    assert (found.counts, found.free_slices, found.fragmentation) == (counts, 1, 14 / 30)
    assert found.unprotected == {"1": "no spare is left in a", "3": "it may not be requeued"}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"size": 16}, "Moving 1 of the running jobs would make room"),
        ({"size": 32}, "they make 0 of the 2 sets of 16"),
        ({"size": 48}, "It needs 48 nodes, and 45 are free"),
        ({"size": 64}, "Too few of the nodes"),
        ({"size": 8, "marks": {"segment": 8, "group": 32}}, "groups of 32 GPUs"),
        ({"size": 19, "marks": {"off": True}}, "submitted with --nvl-off"),
        ({"reason": "QOSMaxNodePerJobLimit"}, "A limit of its account or QOS"),
        ({"reason": "JobHeldUser", "priority": 0}, "scontrol release"),
    ],
)
def test_why_a_job_waits(fields, said):
    small = [job(n, f"{rack}01", marks={"movable": n == 1}) for n, rack in enumerate("abc", 1)]
    waiting = job(9, "", "PENDING", **fields)
    assert said in " ".join(explain(waiting, snapshot(*small, waiting), Config(), History()))


@pytest.mark.parametrize(
    ("on", "state", "said"),
    [
        ("a01", "RUNNING", "Job 1 is RUNNING on 1 node in rack a."),
        ("a[01-08]", "RUNNING", "Job 1 is RUNNING on 8 nodes in rack a."),
        ("a[01-02],c01", "RUNNING", "Job 1 is RUNNING on 3 nodes: 2 in rack a, 1 in rack c."),
        ("", "CANCELLED", "Job 1 is CANCELLED."),
    ],
)
def test_why_says_first_where_a_job_is(on, state, said):
    asked = job(1, on, state)
    assert explain(asked, snapshot(asked), Config(), History())[0] == said


def test_events_by_job(tmp_path):
    journal = Journal(tmp_path)
    for each in (job(7), job(70), job(8, array_task="7_2")):
        journal.end(journal.begin(Requeue(each, "\x1b[2J")), "done")
    journal.observed("a01", NOW, True)
    (tmp_path / "c").write_text(f"daemon: {{state_dir: {tmp_path}}}")

    def shown(*options):
        text = CliRunner().invoke(cli, ["events", "--config", f"{tmp_path}/c", *options]).output
        return [line.split("  ")[1] for line in text.splitlines()]

    assert shown("--job", "7") == ["requeue job 7: \\x1b[2J", "requeue job 7_2: \\x1b[2J"]
    assert shown("--node", "a01") == shown("-n", "1") == ["node a01 is drained"]
    assert (len(shown("--since", "1h")), len(shown("-n", "0")), shown("--node", "a0")) == (3, 4, [])


def run_on(folder, *words):
    config = folder.parent / f"{folder.name}.yaml"
    config.write_text(f"daemon: {{state_dir: {folder}}}")
    return CliRunner().invoke(cli, [*words, "--config", str(config)])


def test_events_are_never_left_out_in_silence(tmp_path):
    journal = Journal(tmp_path)
    for number in range(102):
        journal.observed(f"a{number % 101}", time.time() - 60, True)

    def shown(*options):
        text, listed = (run_on(tmp_path, "events", *options, *more) for more in ([], ["--json"]))
        found = json.loads(listed.stdout)
        assert len(text.stdout.splitlines()) == len(found["events"])
        assert [step["id"] for step in found["events"][-1:]] in ([102], [])
        return len(found["events"]), found["truncated"], "--last 0" in text.stderr

    assert shown("--since", "7d") == shown("-n0") == shown("-n102") == (102, False, False)
    assert shown() == shown("--node", "a[0-100]") == (100, True, True)
    assert shown("--node", "a[0-98]") == (100, False, False)
    assert shown("--since", "7d", "-n5") == (5, True, False)
    assert shown("--since", "30s") == (0, False, False)


def test_events_find_a_node_inside_any_range(tmp_path):
    journal = Journal(tmp_path)
    for step in (
        SetSpares(frozenset(expand("a[08-11],b[9-10]")), new=True),
        SetGuard(Guard(frozenset({"1"}), frozenset(expand("a[01-09]")), 0), new=True),
        Requeue(job(1), "a[10-12],b7 failed or went to another job"),
        Requeue(job(1), "c[1-3],d[1,3,... (900 nodes) failed or went to another job"),
    ):
        journal.begin(step)

    def found(nodes):
        listed = run_on(tmp_path, "events", "--json", "--node", nodes).stdout
        return [step["id"] for step in json.loads(listed)["events"]]

    assert [found(node) for node in ("a05", "a09", "a11", "b10", "b7", "c2")] == [
        [2],
        [1, 2],
        [1, 3],
        [1],
        [3],
        [4],
    ]
    assert (found("a[01-02],c3"), found("a1"), found("a13")) == ([2, 4], [], [])
    assert "runs backwards" in str(run_on(tmp_path, "events", "--node", "a[3-1]").exception)


def steps_total(folder, monkeypatch):
    slurm = SimpleNamespace(snapshot=snapshot)
    monkeypatch.setattr("slurm_nvl.cli.metrics.connect", lambda config: slurm)
    done = run_on(folder, "metrics")
    found = re.findall(r'^nvl_steps_total{action="(\w+)",outcome="(.*)"} (.*)', done.stdout, re.M)
    return {(kind, outcome): value for kind, outcome, value in found if value != "0.0"}, done.stderr


def test_metrics_count_the_steps_of_a_daemon_that_exports_none(tmp_path, monkeypatch):
    site = Site(tmp_path)
    for node in ("r01n01", "r02n01"):
        site.report(node)
    site.daemon().run_once()
    counts, said = steps_total(tmp_path, monkeypatch)
    assert (counts["Drain", "done"], said) == ("2.0", "")


def test_counts_begin_with_an_earlier_journal_and_outlast_its_old_steps(tmp_path, monkeypatch):
    def sql(script):
        with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database:
            database.executescript(script)

    sql((STORED_V1 / "journal.sql").read_text())
    before, _ = steps_total(tmp_path, monkeypatch)
    assert before["Assign", "done"] == "17.0"  # as in that release's counts.json
    journal = Journal(tmp_path)
    journal.end(journal.begin(Requeue(job(1), "")), "failed: Slurm said: no")
    sql("DELETE FROM steps")
    assert steps_total(tmp_path, monkeypatch)[0] == before | {("Requeue", "failed"): "1.0"}


def test_counts_that_cannot_be_read_are_not_given_as_zero(tmp_path, monkeypatch):
    counts, said = steps_total(tmp_path / "elsewhere", monkeypatch)
    assert (set(counts.values()), "elsewhere" in said) == ({"NaN"}, True)
    assert steps_total(tmp_path, monkeypatch) == ({}, "")


# scripts/test installs it, which takes root, and so scripts/check may lack it.
@pytest.mark.skipif(not shutil.which("promtool", path=PATH), reason="promtool is not installed")
def test_counts_outlast_a_run_and_promtool_accepts_it_all(tmp_path):
    metrics = MetricsSettings(file=str(tmp_path / "nvl.prom"))
    config = Config(daemon=DaemonSettings(state_dir=str(tmp_path)), metrics=metrics)
    for _ in range(2):
        exporter = Exporter(config)
        exporter.count("Drain", "done")
        exporter.update(snapshot(job(1)))
    text = (tmp_path / "nvl.prom").read_text()
    assert 'nvl_steps_total{action="Drain",outcome="done"} 2.0' in text

    panels = json.loads((FILES / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = yaml.safe_load((FILES / "prometheus-rules.yml").read_text())["groups"][0]["rules"]
    used = re.findall(r"nvl_\w+", " ".join([*queries, *(rule["expr"] for rule in rules)]))
    assert set(used) <= set(re.findall(r"^nvl_\w+", text, re.M))
    runbook = (ROOT / "docs/admin/runbook.md").read_text()
    assert [rule["alert"] for rule in rules if rule["alert"] not in runbook] == []

    recorded = [{"record": f"q{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "q.yml").write_text(json.dumps({"groups": [{"name": "q", "rules": recorded}]}))
    run_here("promtool check metrics <nvl.prom; promtool check rules q.yml", tmp_path)
    run_here(f"promtool test rules {ROOT}/tests/alerts.yml", tmp_path)


@pytest.mark.parametrize("word", ["--nvl-borrow", "r01n[01-16]", "/long-name" * 9])
def test_no_line_break_falls_inside_a_word_that_a_user_would_copy(word):
    for before in range(60, 80):
        assert wrap(f"{'x' * before} {word}")[-1].endswith(word)
