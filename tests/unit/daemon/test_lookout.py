"""What the daemon asks of a calm cluster, and how soon it sees a fault there."""

import socket
from dataclasses import replace

import pytest

from harness.memory import Site
from slurm_nvl.daemon.wakeups import Port
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.reports import CLEAN, with_report
from slurm_nvl.model.settings import DaemonSettings, DefragSettings
from slurm_nvl.policy import plan
from slurm_nvl.policy.defrag.proposal import propose
from slurm_nvl.slurm.conf import read_controllers
from slurm_nvl.slurm.wake import wake_daemons
from snapshots import ALL_SPARES
from stories import after, assert_recovered, count_reads, with_spares


@pytest.fixture
def site(tmp_path):
    return with_spares(Site(tmp_path))


def churn(site):
    for job in list(site.cluster.jobs.values()):
        if job.on_nodes and site.time() > job.started + 3:
            site.cluster.end_job(job.id, "COMPLETED")
    if sum(job.queued for job in site.cluster.jobs.values()) < 30:
        site.cluster.submit(1, marks=Marks(borrow=True))
        site.cluster.submit(4, marks=Marks(4))


def test_a_busy_cluster_with_no_fault_has_its_jobs_read_five_times_a_minute(site):
    site.at_each_sleep, reads = lambda: churn(site), count_reads(site)
    site.run_for(119)
    assert "spares-offered" in {step.code for step in site.steps()}
    assert +reads == {"snapshot": 10, "nodes": 20}


def test_a_drained_nodes_clean_checks_bring_no_pass_forward(site):
    site.report("r01n01")
    site.daemon().run_once()

    def count():
        site.slurm.set_node_comment(
            "r01n01", with_report("", str(int(site.time()) % 1000 + 1), CLEAN)
        )
        site.cluster.change_node("r02n01", comment=f"the site's note of {site.time()}")

    count()
    site.at_each_sleep, reads = count, count_reads(site)
    site.run_for(59)
    assert reads["snapshot"] == 5


def test_a_fault_is_seen_at_once_while_the_daemon_waits_for_a_restart_to_get_under_way(tmp_path):
    site = with_spares(Site(tmp_path, replace(ALL_SPARES, daemon=DaemonSettings(poll_interval=2))))
    job, reported = site.start(4), []
    site.report(min(job.nodes))
    site.run_for(3)
    after(site, 0, lambda: (reported.append(site.time()), site.report(max(job.nodes))))
    site.run_for(10)
    drains = [step.at for step in site.steps() if step.kind == "Drain"]
    assert drains[1] - reported[0] <= 0.5


def test_a_flood_of_wake_ups_causes_no_pass_and_few_glances(site):
    site.at_each_sleep, reads = site.wake, count_reads(site)
    site.run_for(115)
    assert reads["snapshot"] == 10
    assert 0 < reads["reservations"] < 40 and reads["nodes"] < 60


@pytest.mark.parametrize(("lost", "within"), [(False, 0.5), (True, 4)])
def test_a_fault_is_recovered_at_a_wake_up_or_else_at_the_next_glance(site, lost, within):
    job, rival = site.start(8), site.start(8)
    site.loses_wake_ups = lost
    began = after(site, 13, lambda: site.report(min(job.nodes)))
    site.run_for(30)
    (drain,) = [step for step in site.steps() if step.kind == "Drain"]
    assert (0.5 if lost else 0) < drain.at - began <= within
    assert_recovered(site, job, rival, min(job.nodes))


def test_the_end_of_a_pause_is_seen_at_its_wake_up(site):
    site.slurm.pause("for a test")
    site.report("r01n01")
    began = after(site, 1, lambda: (site.slurm.unpause(), site.wake()))
    site.run_for(5)
    assert [step.at - began for step in site.steps() if step.kind == "Drain"] == [0.5]


@pytest.mark.parametrize(
    ("text", "names", "addresses"),
    [
        ("SlurmctldHost=a", "a", "a"),
        ("slurmctldhost=a(10.0.0.1)\n#SlurmctldHost=x\nSlurmctldHost=b", "a b", "10.0.0.1 b"),
        ("SlurmctldHost=a,b(fd00::2)", "a b", "a fd00::2"),
        ("ControlMachine=a\nBackupController=b\nBackupAddr=b-mgmt", "a b", "a b-mgmt"),
    ],
)
def test_controllers_are_read_in_each_of_slurms_forms(tmp_path, text, names, addresses):
    (tmp_path / "slurm.conf").write_text("Include hosts.conf\nSlurmctldTimeout=30")
    (tmp_path / "hosts.conf").write_text(text)
    found = read_controllers(tmp_path / "slurm.conf")
    assert (found.names, found.addresses) == (tuple(names.split()), tuple(addresses.split()))
    assert found.takeover_after == 30


def test_every_controller_is_woken_and_many_datagrams_are_one_wake_up(tmp_path, monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        number = probe.getsockname()[1]
    ports = [Port(number, "127.0.0.1"), Port(number, "127.0.0.3")]
    conf = tmp_path / "slurm.conf"
    conf.write_text("SlurmctldHost=a(127.0.0.1),dead(127.0.0.2),b(127.0.0.3)")
    monkeypatch.setenv("SLURM_CONF", str(conf))
    assert [port.wait(0) for port in ports] == [False, False]
    for _ in range(3):
        wake_daemons(number)
    assert [(port.wait(60), port.wait(0)) for port in ports] == [(True, False)] * 2


def test_moves_are_looked_for_although_every_pass_lends_and_at_no_more_reads(tmp_path, monkeypatch):
    site, looks = (
        with_spares(Site(tmp_path, replace(ALL_SPARES, defrag=DefragSettings(enabled=True)))),
        [],
    )
    monkeypatch.setattr(plan, "propose", lambda *given: looks.append(1) or propose(*given))
    site.at_each_sleep, reads = lambda: churn(site), count_reads(site)
    churn(site)
    site.run_for(179)
    assert (len(looks) >= 4, reads["snapshot"]) == (True, 15)
