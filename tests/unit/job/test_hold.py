"""The hold on a cluster in memory: which facts it takes from Slurm, and what it says there."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.memory import Site
from harness.memory_nodes import Nodes
from slurm_nvl.job import cut_off, verdict
from slurm_nvl.job.probe_request import Broadcast
from slurm_nvl.model.marks import Marks
from slurm_nvl.model.protocol import Died
from slurm_nvl.model.reports import with_report
from slurm_nvl.model.rules import RETIRING


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def hold(site, job, meanwhile=lambda nodes: None):
    """Kill the job's work, with no daemon. Return the seconds until it has left RUNNING."""
    nodes = Nodes(site)
    site.cluster.sleep(60)
    nodes.catch_up()
    meanwhile(nodes)
    nodes.kill_the_work(site.job(job.id))
    began, site.said = site.time(), set()
    while nodes.catch_up() or site.job(job.id).on_nodes:
        site.said.add(site.job(job.id).died)
        site.cluster.sleep(1)
    return site.time() - began


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, 10),
        ({"requeue": False}, 0),
        ({"preempted": True}, 0),
        ({"marks": Marks(early=10)}, 0),
        ({"marks": Marks(restarts=10)}, 10),
        ({"time_limit": 67}, 4),
    ],
)
def test_only_a_job_that_would_be_restarted_is_held(site, fields, seconds):
    assert hold(site, site.start(2, **fields)) == seconds


def test_nor_is_one_held_in_a_pause_or_where_we_only_observe(site):
    site.slurm.pause("by root")
    assert hold(site, site.start(2)) == 0
    site.slurm.unpause()
    site.config = replace(site.config, daemon=replace(site.config.daemon, observe_only=True))
    assert hold(site, site.start(2)) == 0


@pytest.mark.parametrize("paused", [False, True])
def test_a_job_whose_srun_was_cut_off_requeues_itself_but_not_in_a_pause(site, monkeypatch, paused):
    requeued = []
    monkeypatch.setattr(cut_off, "was_cut_off", lambda *_: True)
    monkeypatch.setattr(cut_off, "requeue", lambda job, slurm: requeued.append(job.id))
    if paused:
        site.slurm.pause("by root")
    assert hold(site, job := site.start(2, time_limit=61)) == 0  # so it asks for no probe
    assert requeued == ([] if paused else [job.id])


def test_a_request_that_has_only_just_been_sent_is_waited_for_though_no_watcher_has_taken_it(site):
    """A hold that a cut has stopped sends it when its own time is up already."""
    slurm = SimpleNamespace(nodes_refusing=lambda job, path: frozenset())
    assert Broadcast(slurm, [site.start(2)]).still_probing


def test_beside_a_retiring_node_it_says_that_it_has_exited_and_takes_that_back(site):
    job = site.start(2)
    site.slurm.set_node_comment(max(job.nodes), with_report("", "Xid 94", RETIRING))
    assert (hold(site, job), site.said, site.job(job.id).died) == (85, {None, Died.SCRIPT}, None)


def test_a_node_that_takes_no_request_has_it_say_at_once_that_it_is_failing(site):
    job = site.start(2)
    hold(site, job, lambda nodes: nodes.cut.add(max(job.nodes)))
    assert site.said == {Died.WORK, Died.SCRIPT}


def test_a_job_that_ends_at_its_signal_requeues_itself(site):
    job = site.start(2)
    site.cluster.change_job(job.id, marks=Marks(leave=job.started + 100, run=job.started))
    assert hold(site, job) == 0
    site.cluster.sleep(2)
    assert site.job(job.id).state == "PENDING"


@pytest.mark.parametrize(("singly", "asked_about_each"), [(4, 1), (3, 0)])
def test_each_node_is_asked_about_once_and_then_only_one_that_is_in_trouble(
    site, monkeypatch, singly, asked_about_each
):
    monkeypatch.setattr(verdict, "_MOST_ASKED_SINGLY", singly)
    asked, node = Counter(), type(site.slurm).node
    monkeypatch.setattr(
        type(site.slurm), "node", lambda slurm, name: asked.update([name]) or node(slurm, name)
    )
    job = site.start(4)
    site.report(victim := max(job.nodes))
    assert hold(site, job) == 85
    assert asked[victim] >= 74
    assert {asked[name] for name in job.nodes - {victim}} == {asked_about_each}
