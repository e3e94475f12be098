"""The daemon's loop and the controller's hook, on the back end in memory."""

import itertools
import json
import time
from dataclasses import replace

import pytest
from click.testing import CliRunner

from harness.memory import Killed, Site
from slurm_nvl.cli.main import cli
from slurm_nvl.model.errors import NoAnswer
from slurm_nvl.model.history import REFUSALS_KEPT
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.settings import AlertSettings, Config, DaemonSettings, DefragSettings
from snapshots import ALL_SPARES
from stories import assert_recovered, hit, kill_at, with_spares

MOVING = replace(ALL_SPARES, defrag=DefragSettings(enabled=True, min_wait=0, grace=5, interval=1))


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path))


def killed_runs(tmp_path, config, begin):
    """For each point before and after a write: a site whose daemon died there, and was rerun."""
    for point in itertools.count(1):
        site = with_spares(Site(tmp_path / str(point), config))
        story = begin(site)
        kill_at(site, point)
        try:
            site.daemon().run_once()
        except Killed:
            assert site.daemon().run_once()
            (step,) = [step for step in site.steps() if step.outcome == "interrupted"]
            yield site, story, step.kind
        else:
            return


@pytest.mark.parametrize("order", ["probe", "job", "slurm"])
def test_a_recovery_outlasts_a_kill_at_every_step(tmp_path, order):
    kinds = set()
    for site, story, kind in killed_runs(tmp_path, Config(), lambda site: hit(site, order)):
        assert_recovered(site, *story)
        kinds.add(kind)
    by_us = set() if order == "slurm" else {"Requeue"}
    assert kinds == {"Drain", "SetFence", "SetSpares", "Assign", "DropFence", "Mark", *by_us}


def test_an_eviction_outlasts_a_kill_at_every_step(tmp_path):
    def begin(site):
        site.start(8), site.start(4)
        borrowers = [site.start(1, marks=Marks(borrow=True)) for _ in range(6)]
        site.run_for(5)
        assert {site.job(each.id).state for each in borrowers} == {"RUNNING"}
        site.report("r01n01")
        return borrowers

    kinds = []
    for site, borrowers, kind in killed_runs(tmp_path, ALL_SPARES, begin):
        assert sorted(site.job("1").nodes)[:4] == ["r01n02", "r01n03", "r01n04", "r01n05"]
        assert sum(site.job(each.id).troubled for each in borrowers) == 1
        kinds.append(kind)
    assert kinds.count("Requeue") == 4


def fragmented(site):
    """One node of each rack is busy, so a job of a whole slice waits."""
    jobs = [site.start(1, marks=Marks(movable=True)) for _ in range(12)]
    for job in jobs:
        if not min(job.nodes).endswith("01"):
            site.cluster.end_job(job.id, "COMPLETED")
    site.cluster.sleep(1)
    return site.start(4)


def test_a_move_outlasts_a_kill_at_every_step(tmp_path):
    kinds = set()
    for site, waiting, kind in killed_runs(tmp_path, MOVING, fragmented):
        site.run_for(30)
        assert site.job(waiting.id).state == "RUNNING"
        running = [job for job in site.slurm.jobs().values() if job.state == "RUNNING"]
        assert sorted(job.marks.moves for job in running) == [0, 0, 0, 1]
        assert site.slurm.reservations().moves == {}
        kinds.add(kind)
    assert kinds == {"SetFence", "Assign", "Warn", "Requeue", "DropFence"}


@pytest.mark.parametrize("noticed_by", ["probe", "hook"])
def test_a_job_that_is_hit_while_it_is_being_moved_is_recovered(tmp_path, noticed_by):
    site = with_spares(Site(tmp_path, MOVING))
    jobs = [site.start(2, marks=Marks(2, movable=True)) for _ in range(6)]
    for job in jobs[1::2]:
        site.cluster.end_job(job.id, "COMPLETED")
    waiting = site.start(4)
    site.run_for(2)
    (mover,) = (site.job(n) for n in site.slurm.reservations().moves if n != waiting.id)
    if noticed_by == "hook":
        site.cluster.end_job(mover.id, "FAILED")
        site.cluster.sleep(2)
    site.report(min(mover.nodes))
    site.run_for(20)
    assert site.job(mover.id).state == "RUNNING"
    assert min(mover.nodes) not in site.job(mover.id).nodes
    assert {step.outcome for step in site.steps()} == {"done", "seen"}


def test_a_mover_is_signalled_once_even_if_that_cannot_be_recorded(tmp_path):
    site = with_spares(Site(tmp_path, MOVING))
    fragmented(site)
    site.refusing.add("update_fence")
    site.run_for(20)
    assert list(site.cluster.output.values()) == [["SIGUSR1", "SIGUSR1"]]  # its script and tasks


def events(site, *options):
    config = f"{site.config.daemon.state_dir}/nvl.yaml"
    with open(config, "w") as file:
        file.write(f"daemon: {{state_dir: {site.config.daemon.state_dir}}}")
    said = CliRunner().invoke(cli, ["events", "--json", "--config", config, *options]).output
    return json.loads(said)["events"]


@pytest.mark.parametrize("order", ["probe", "job"])
def test_every_step_of_a_recovery_has_one_incident_and_a_code(site, order):
    job, _, victim = hit(site, order)
    site.daemon().run_once()
    *recovery, afterwards = events(site, "--job", job.id)
    assert afterwards["code"] == "progress-made"
    (incident,) = {step["incident"] for step in recovery}
    steps = events(site, "--incident", incident)
    assert list(dict.fromkeys((s["kind"], s["job"], s["code"]) for s in steps)) == [
        ("Drain", "", "node-failed"),
        ("SetFence", "1", "node-failed"),
        ("Requeue", "1", "node-failed"),
        ("Assign", "1", "node-failed"),
        ("Assign", "1", "running"),
        ("DropFence", "1", "running"),
    ]
    assert "SetFence" in [step["kind"] for step in events(site, "--node", "r02n03")]
    assert {"Drain", "Requeue"} <= {step["kind"] for step in events(site, "--node", victim)}
    assert events(site, "--job", "2") == events(site, "--node", "r03n01") == []


def test_a_move_is_one_incident_and_is_found_by_the_job_that_it_serves(tmp_path):
    site = with_spares(Site(tmp_path, MOVING))
    waiting = fragmented(site)
    site.daemon().run_once()
    steps = events(site, "--job", waiting.id)
    assert len({step["incident"] for step in steps}) == 1
    (requeue,) = [step for step in steps if step["kind"] == "Requeue"]
    assert (requeue["code"], requeue["serves"]) == ("making-room", waiting.id)


def test_the_hook_holds_a_failed_jobs_nodes_only_for_the_grace_period(site):
    job, rival = site.start(8), site.start(8)
    site.cluster.end_job(job.id, "FAILED")
    site.run_for(9)
    assert (site.slurm.reservations().fences["1"].nodes, site.job(rival.id).state) == (
        job.nodes,
        "PENDING",
    )
    site.run_for(4)
    assert (site.job(job.id).state, site.job(rival.id).state) == ("FAILED", "RUNNING")
    assert site.steps()[-1].code == "no-fault"


@pytest.mark.parametrize("stopped_by", ["pause", "observing"])
def test_the_hook_does_nothing_while_the_daemon_would_not(site, stopped_by):
    if stopped_by == "pause":
        site.slurm.pause("upgrade")
    else:
        site.config = replace(site.config, daemon=DaemonSettings(observe_only=True))
    job, rival = site.start(8), site.start(8)
    site.cluster.end_job(job.id, "FAILED")
    site.cluster.sleep(2)
    assert (site.slurm.reservations().fences, site.job(rival.id).state) == ({}, "RUNNING")


def alerting(tmp_path):
    alerts = AlertSettings(command=f"sh -c 'cat >>{tmp_path}/alerts'", gap=0)
    return with_spares(Site(tmp_path / "state", Config(alerts=alerts)))


def wait_for_alert(tmp_path, words):
    deadline, path = time.monotonic() + 30, tmp_path / "alerts"
    while not (path.exists() and words in path.read_text()):
        assert time.monotonic() < deadline, f"no alert says {words!r}"
        time.sleep(0.01)


@pytest.mark.parametrize("form", ["resident", "cron"])
def test_a_job_whose_fence_is_refused_is_requeued_without_one(tmp_path, form):
    site = alerting(tmp_path)
    job, began = hit(site)[0], site.time()
    site.refusing.add("create_fence")
    site.run_for(30) if form == "resident" else site.daemon().run_once()
    (requeue,) = [step for step in site.steps() if step.kind == "Requeue"]
    assert (requeue.code, 10 <= requeue.at - began < 20) == ("fence-refused", True)
    assert len({step.incident for step in site.steps() if step.job == job.id}) == 1
    assert site.job(job.id).state == "PENDING"
    wait_for_alert(tmp_path, "Slurm refuses the fence of job 1")


def test_a_fence_that_is_refused_only_for_a_moment_is_waited_for(site):
    story = hit(site)
    site.refusing.add("create_fence")
    site.run_for(5)
    site.refusing.clear()
    site.cluster.sleep(300)  # no daemon runs, so this time does not count
    site.daemon().run_once()
    assert_recovered(site, *story)


def test_a_controller_that_does_not_answer_has_refused_nothing(site, monkeypatch):
    def silence(fence):
        raise NoAnswer("no answer")

    story = hit(site)
    with monkeypatch.context() as patch:
        patch.setattr(site.slurm, "create_fence", silence)
        site.run_for(60)
    site.daemon().run_once()
    assert_recovered(site, *story)


def test_a_refused_requeue_is_given_up_with_an_alert_and_tried_again_later(tmp_path):
    site = alerting(tmp_path)
    job, rival, victim = hit(site)
    site.refusing.add("requeue")
    site.run_for(220)
    assert (site.slurm.reservations().fences, site.job(job.id).nodes) == ({}, job.nodes)
    assert len({step.incident for step in site.steps() if step.job == job.id}) == 1
    assert site.cluster.output[job.id] == [
        f"slurm-nvl: {victim} failed; slurm-nvl does not restart this job, as Slurm refuses to "
        "requeue it"
    ]
    wait_for_alert(tmp_path, "Slurm refuses to requeue job 1")
    site.refusing.clear()
    site.cluster.sleep(REFUSALS_KEPT)
    site.daemon().run_once()
    assert_recovered(site, job, rival, victim)


def test_the_daemon_wakes_when_a_planner_asks_however_slow_its_poll(tmp_path):
    config = Config(daemon=DaemonSettings(poll_interval=60))
    site = with_spares(Site(tmp_path, config))
    began = site.time()
    site.report("r01n01", "fabric status of GPU 0 is bad")  # which settles for 5 s
    site.run_for(30)
    assert [round(step.at - began) for step in site.steps() if step.kind == "Drain"] == [5]


def test_keys_of_a_later_release_outlast_a_recovery(site):
    job = site.start(8, marks=Marks.parse("theirs nvl:segment=4,later=1,unheard-of"))
    site.cluster.end_job(job.id, "FAILED")
    site.cluster.sleep(2)
    site.cluster.reservations["nvl-fence-1"].comment += "&later=a+b&empty="
    site.report(min(job.nodes))
    site.daemon().one_pass()
    assert site.cluster.reservations["nvl-fence-1"].comment.endswith("r01n01&later=a+b&empty=")
    site.daemon().run_once()
    assert str(site.job(job.id).marks).startswith("theirs nvl:segment=4,restarts=1,moved=")
    assert ",later=1,unheard-of " in str(site.job(job.id).marks)


def test_a_node_whose_report_is_withdrawn_after_the_plan_is_not_drained(site):
    site.report("r01n01")
    plan = site.daemon().preview()
    site.slurm.set_node_comment("r01n01", "")
    assert not site.daemon().begin(plan.actions[:1])
    assert (str(plan.actions[0])[:12], site.slurm.node("r01n01").in_service) == (
        "drain r01n01",
        True,
    )
