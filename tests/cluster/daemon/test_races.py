"""Whoever notices the fault first, the job keeps its racks."""

import pytest

from harness.cluster import LONG_HOLD, by_rack, wait
from harness.story import ORDERS, Story


@pytest.mark.parametrize("form", ["resident", "cron"])
@pytest.mark.parametrize("order", ORDERS)
def test_job_keeps_its_racks_against_a_rival(impatient_site, order, form):
    site = impatient_site
    if order == "job":
        site.configure(LONG_HOLD)
    if form == "cron":
        site.lab.service("daemon", "stop")
    story = Story(site)
    assert list(by_rack(story.nodes).values()) == [site.slice] * 2
    story.add_rival()

    outcome = story.fail(order=order, cron=form == "cron")

    assert outcome.before - outcome.after == {outcome.victim}
    (replacement,) = outcome.after - outcome.before
    assert replacement[:3] == outcome.victim[:3]
    site.wait_no_fence()
    job = site.wait_for_tasks(story.job, restarts=1)
    assert (job.restarts, job.reservation) == (1, "")
    assert site.job(story.rival).state == "PENDING"
    assert site.drained() == {outcome.victim}
    assert site.reason(outcome.victim).startswith("nvl: ")
    output = site.run("cat", f"slurm-{story.job}.out").splitlines()
    assert [line for line in output if line.startswith("run ")] == ["run 0", "run 1"]
    # An srun left from the first run would time out, and kill the second run's step of that number.
    left = (
        "for p in $(pgrep -x srun); do grep -Las SLURM_RESTART_COUNT /proc/$p/environ; done; true"
    )
    assert site.run("sh", "-c", left) == ""
    if order == "slurm":  # Slurm would have logged that it gave up on the dead node's report
        assert "no longer waits for" in site.read("/var/log/slurm/watcher.out")


@pytest.mark.parametrize(
    ("how", "rank"), [("crash", 0), pytest.param("hang", 20, marks=pytest.mark.thorough)]
)
def test_lost_batch_host_and_frozen_node(impatient_site, how, rank):
    site = impatient_site
    story = Story(site)
    story.add_rival()
    victim = sorted(story.nodes)[rank]
    site.lab.fail(victim, how)
    job = site.wait_running(story.job, restarts=1, limit=180)
    assert story.nodes - job.nodes == {victim}
    assert by_rack(job.nodes) == by_rack(story.nodes)
    assert site.job(story.rival).state == "PENDING"
    assert site.drained() == {victim}


def test_job_dies_of_a_crash_before_slurm_misses_the_node(small_site):
    story = Story(small_site, "--comment=my own words")
    story.add_rival()
    successor = small_site.submit("-N1", "-J", "training", "--dependency=singleton")
    victim = sorted(story.nodes)[4]
    small_site.wait_for_roll_call()
    small_site.lab.fail(victim, "crash")
    small_site.attempt("scancel", "--batch", "--signal=USR1", story.job)
    job = small_site.wait_running(story.job, restarts=1, limit=180)
    assert story.nodes - job.nodes == {victim}
    assert small_site.job(story.rival).state == "PENDING"
    assert small_site.drained() == {victim}
    small_site.wait_no_fence()
    assert small_site.job(successor).state == "PENDING"
    assert small_site.field(story.job, "Comment") == "my own words"


def test_under_cron_the_controllers_hook_starts_the_recovery_of_a_job_that_slurm_requeues(
    small_site,
):
    small_site.add_to_slurm_conf("EpilogSlurmctld=/etc/slurm/nvl-epilog-controller.sh")
    small_site.lab.service("daemon", "stop")
    story = Story(small_site)
    small_site.admin("update", f"NodeName={max(story.nodes)}", "State=DOWN", "Reason=smoke")
    assert story.nodes - small_site.wait_running(story.job, restarts=1).nodes == {max(story.nodes)}


def test_job_that_fails_by_itself_is_left_alone(small_site):
    story = Story(small_site)
    story.add_rival()
    small_site.admin("update", f"NodeName={min(story.nodes)}", "State=DRAIN", "Reason=firmware")
    small_site.crash_application(story.job)
    wait("the rival to get the racks", lambda: small_site.job(story.rival).state != "PENDING")
    job = small_site.job(story.job)
    assert (job.state, job.restarts) == ("FAILED", 0)
    assert small_site.drained() == {min(story.nodes)}
    assert small_site.fences() == {}


def with_slow_epilog_calls(cluster, seconds):
    """Each of the Epilog's scontrol calls waits, as it does behind a busy controller's locks."""
    cluster.run("mkdir", "/tmp/slow", root=True)
    script = f'echo "$*" >>/tmp/slow/calls; sleep {seconds}\n'
    cluster.write("/tmp/slow/scontrol", f'#!/bin/sh\n{script}exec /usr/bin/scontrol "$@"\n', "755")
    hook = "/etc/slurm/nvl-epilog-node.sh"
    cluster.write(hook, cluster.read(hook).replace("export PATH=", "export PATH=/tmp/slow:"), "755")


def test_a_busy_controller_delays_the_epilogs_fence_and_no_rival_gets_in_first(small):
    small.lab.service("daemon", "stop")
    with_slow_epilog_calls(small, 4)
    small.start(f"-N{len(small.lab.spec.nodes) - 6}")
    story = Story(small, nodes=6)
    rival = small.submit("-N1")
    small.admin("update", f"NodeName={max(story.nodes)}", "State=DOWN", "Reason=smoke")
    wait("the fence or the rival", lambda: small.fences() or small.job(rival).state != "PENDING")
    assert (list(small.fences().values()), small.job(rival).state) == ([story.nodes], "PENDING")


def test_nodes_that_are_held_already_wait_for_no_fence_and_fetch_no_node_table(small):
    small.lab.service("daemon", "stop")
    with_slow_epilog_calls(small, 0)
    small.write("/opt/slurm-nvl/slurm_nvl/agent/fence.py", "")
    story = Story(small, nodes=4)
    others = f"ReservationName=nvl-fence-99 Nodes={','.join(story.nodes)} Flags=IGNORE_JOBS"
    small.admin("create", *others.split(), "StartTime=now", "Duration=60", "Users=root")
    small.admin("update", f"NodeName={max(story.nodes)}", "State=DOWN", "Reason=smoke")
    small.wait_state(story.job, "PENDING")
    # The first node and the last go straight to making it. The two others look once each.
    assert small.read("/tmp/slow/calls").splitlines() == ["--oneliner show reservation"] * 2
