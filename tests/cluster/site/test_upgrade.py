"""What the release printed is still printed, and a site that it set up can be upgraded."""

import json

import pytest

from harness.cluster import wait
from harness.releases import FIRST_RELEASE, LAST_RELEASE, cluster_of, in_history, unpack, upgrade
from harness.story import Story
from released import recorded, surface
from slurm_nvl.lab.layout import Spec


def test_every_json_key_and_metric_is_there(cluster):
    cluster.configure("daemon: {log_format: json}")
    Story(cluster).fail()
    cluster.wait_no_fence()
    now = surface.outputs(cluster)
    gone = {line: set(keys) - set(now[line]) for line, keys in recorded("outputs").items()}
    assert {line: keys for line, keys in gone.items() if keys} == {}


def trail(cluster):
    return json.loads(cluster.run("slurm-nvl", "events", "-n0", "--json", root=True))["events"]


def drains(cluster):
    return json.loads(cluster.read("/var/lib/slurm-nvl/history.json"))["drains"]


@pytest.mark.debian_slurm  # the earlier release's lab has no --slurm-from
@pytest.mark.parametrize(
    "commit", [pytest.param(FIRST_RELEASE, marks=pytest.mark.thorough), LAST_RELEASE]
)
def test_an_upgrade_finishes_the_recovery_that_the_release_began(release, commit, tmp_path):
    if not in_history(commit):
        pytest.skip("this checkout lacks the release's commit")
    with cluster_of(unpack(commit, tmp_path), Spec(3, release)) as cluster:
        assert cluster.run("slurm-nvl", "--version").split()[-1] == "0.1.0"
        # Or else the release's own hook would see the recovery through.
        with_config = cluster.read("/etc/slurm/nvl.yaml") + "daemon: {start_from_hook: false}\n"
        cluster.write("/etc/slurm/nvl.yaml", with_config)
        story = Story(cluster)
        story.add_rival()
        first = story.fail(rank=20)
        cluster.wait_no_fence()
        cluster.wait_for_tasks(story.job, restarts=1)
        resume = cluster.stall_epilogs()
        victim = min(first.after)
        cluster.lab.fail(victim)
        cluster.wait_state(story.job, "COMPLETING")
        wait("the second drain to be on record", lambda: victim in drains(cluster))
        cluster.lab.service("daemon", "kill")
        steps, history = trail(cluster), drains(cluster)
        assert list(cluster.fences()) == ["nvl-fence-1"]
        assert ("incident" in steps[0]) == (commit != FIRST_RELEASE)

        upgrade(cluster)
        cluster.run("slurm-nvl", "init", root=True)
        for service in ("daemon", "watcher"):
            cluster.lab.service(service, "restart")
        resume()

        job = cluster.wait_for_tasks(story.job, restarts=2)
        cluster.wait_no_fence()
        assert (first.after - job.nodes, job.restarts) == ({victim}, 2)
        assert "restarts=2" in cluster.job(story.job).comment
        assert cluster.job(story.rival).state == "PENDING"
        now = trail(cluster)
        for old, new in zip(steps, now[: len(steps)], strict=True):
            assert new.items() >= (old | {"outcome": old["outcome"] or "interrupted"}).items()
        last = [step for step in now if step["incident"]][-1]
        assert (last["kind"], last["incident"][:2]) == ("DropFence", "1-")
        assert [step["node"] for step in now if step["kind"] == "Drain"] == [first.victim, victim]
        assert drains(cluster) == history
