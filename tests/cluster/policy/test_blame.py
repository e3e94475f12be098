"""What is a node's fault, what is its rack's, and what is no fault at all."""

import json

import pytest

from harness.cluster import LONG_HOLD, by_rack, names, wait
from harness.story import Story
from slurm_nvl.lab.layout import kernel_log
from slurm_nvl.model.hostlist import fold

ALERTS = "alerts: {command: 'tee -a /tmp/alerts', gather: 0, gap: 0}"
STATE_DIR = "/var/lib/slurm-nvl"


def alerted(cluster, words):
    wait(f"an alert with {words!r}", lambda: words in cluster.read("/tmp/alerts"))


def test_a_crashed_node_logs_no_fault_of_its_switch(stock):
    stock.lab.fail("r01n01", "crash")
    stock.lab.fail("r01", "switch")
    logged = ["Xid" in stock.read(str(kernel_log(node))) for node in ("r01n01", "r01n02")]
    assert logged == [False, True]


@pytest.mark.all_spares
def test_a_rack_whose_switch_fails_is_closed_and_its_job_moves(site):
    site.configure(f"{ALERTS}\n{LONG_HOLD}")
    story = Story(site)
    broken, healthy = by_rack(story.nodes)
    site.die_first(story.job)
    site.lab.fail(broken, "switch")

    def elsewhere():
        job = site.job(story.job)
        return job.state == "RUNNING" and broken not in by_rack(job.nodes) and job.nodes

    assert by_rack(wait("the job to move", elsewhere)) == {"r01": site.slice, healthy: site.slice}
    newcomer = site.submit("-N1")
    wait("Slurm to pass it over", lambda: site.job(newcomer).reason != "None")
    status = json.loads(site.run("slurm-nvl", "status", "--json", root=True))
    assert (list(status["closed_racks"]), status["nodes"]["free"]) == ([broken], 0)
    assert "nvl_closed_racks 1.0" in site.run("slurm-nvl", "metrics", root=True)
    assert f"Rack {broken} is closed" in " ".join(
        site.run("slurm-nvl", "why", newcomer, root=True).split()
    )
    alerted(site, f"rack {broken} is closed")
    refused = site.attempt("slurm-nvl", "rack", "open", broken, root=True)
    assert (refused.returncode, "still report a fault" in refused.stderr) == (1, True)
    assert (site.job(newcomer).state, "nvl-paused" in site.reservations()) == (
        "PENDING",
        False,
    )

    site.lab.repair(broken)
    assert by_rack(site.wait_running(newcomer).nodes) == {broken: 1}


def test_a_rack_that_is_closed_by_hand_starts_no_job_until_it_is_opened(site):
    team = "create ReservationName=team StartTime=now Duration=600 Users=researcher"
    site.configure(LONG_HOLD)
    job = site.start(site.slices())
    (rack,) = by_rack(nodes := site.job(job).nodes)
    site.admin(*team.split(), f"Nodes={fold(site.rack(rack)[-2:])}", "Flags=OVERLAP")
    reason = "tray 7 & $(reboot)"
    said = site.run("slurm-nvl", "rack", "close", rack, "--reason", reason, root=True)
    assert said.startswith(f"Rack {rack} is closed. Jobs that still run there: 1.\nJob ")
    assert f"{rack}: by root: {reason}" in site.run("slurm-nvl", "status", root=True)
    for command in (["rack", "open", rack], ["resume"]):  # by a user, from whom it is hidden
        assert "hides reservations from this user" in site.attempt("slurm-nvl", *command).stderr
    assert "did you mean" in site.attempt("slurm-nvl", "rack", "close", "r04", root=True).stderr
    waiting = site.submit("-N1", "--reservation=team", "--time=5")

    site.die_first(job)
    site.lab.fail(min(nodes))
    assert rack not in by_rack(site.wait_running(job, restarts=1).nodes)
    site.wait_no_fence()
    assert site.job(waiting).state == "PENDING"

    site.run("slurm-nvl", "rack", "open", rack, root=True)
    site.wait_running(waiting)


@pytest.mark.all_spares
def test_idle_nodes_that_fall_silent_return_by_themselves_and_use_up_no_cap(impatient_site):
    site = impatient_site
    story = Story(site, nodes=5)
    silent = names("r01n[01-04],r02n[01-04]") | {min(set(site.rack("r03")) - story.nodes)}
    assert silent.isdisjoint(story.nodes)
    for node in silent:
        site.lab.fail(node, "crash")

    def down():
        return {node for node, states in site.node_states().items() if "down" in states}

    wait("Slurm to lose them", lambda: down() == silent)
    wait("the daemon to have seen that", lambda: len(site.spares()) < 6)
    for node in silent:
        site.lab.repair(node, resume=False)
    wait("them to return", lambda: not down())
    assert site.drained() == set()
    assert story.fail().kept_racks


def test_a_reboot_that_was_asked_for_is_no_reason_to_run_a_failed_job_again(small_site):
    small_site.configure("recovery: {fault_grace: 20}")
    small_site.add_to_slurm_conf("RebootProgram=/bin/true")
    small_site.without_task_epilog()
    job = small_site.start("-N4")
    small_site.wait_for_age(job, 3)
    node = min(small_site.job(job).nodes)
    small_site.admin("reboot", "ASAP", node)
    small_site.crash_application(job)
    wait("the reboot", lambda: "reboot_issued" in small_site.node_states()[node])
    assert small_site.fences(), "the reboot must begin while the job's verdict is awaited"
    small_site.wait_no_fence()
    assert (small_site.job(job).state, small_site.job(job).restarts) == ("FAILED", 0)


def test_a_fault_on_a_node_that_is_drained_for_an_upgrade_is_told_and_journalled(small_site):
    small_site.configure(ALERTS)
    small_site.admin("update", "NodeName=r01n01", "State=DRAIN", "Reason=upgrade")
    small_site.lab.fail("r01n01")
    alerted(small_site, "r01n01 reported a fault (Xid 79)")
    assert "Xid 79" in small_site.run("slurm-nvl", "events", "--node", "r01n01", root=True)
    assert small_site.reason("r01n01") == "upgrade"


def test_slurms_own_drains_for_lost_gpus_and_imex_start_a_recovery(small_site):
    job = small_site.start("-N4")
    reasons = ("gres/gpu:gb200 count too low (3 < 4)", "switch_g_job_postfini failed")
    for restarts, reason in enumerate(reasons, 1):
        node = min(small_site.job(job).nodes)
        small_site.admin("update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")
        assert node not in small_site.wait_for_tasks(job, restarts, limit=30).nodes
        small_site.wait_no_fence()


@pytest.mark.all_spares
def test_no_step_is_taken_on_a_topology_that_could_not_be_read(small_site):
    """The controller goes away between two calls of a pass, and scontrol still exits with 0."""
    small_site.lab.service("daemon", "stop")
    spares = small_site.spares()
    conf = small_site.read("/etc/slurm/slurm.conf") + "\nSlurmctldPort=6999\nMessageTimeout=1\n"
    small_site.write("/etc/slurm/unreachable.conf", conf)
    script = '#!/bin/sh\n[ "$2" = topology ] && export SLURM_CONF=/etc/slurm/unreachable.conf\n'
    small_site.write("/usr/local/bin/scontrol", script + 'exec /usr/bin/scontrol "$@"\n', "755")
    assert small_site.attempt("scontrol", "show", "topology").returncode == 0
    done = small_site.cron()
    assert small_site.spares() == spares != set()
    assert (done.returncode, "slurm_load_topo" in done.stderr) == (1, True)


def test_with_a_full_state_folder_no_fence_is_made_and_status_and_doctor_say_why(small_site):
    small_site.lab.service("daemon", "stop")
    job = small_site.start("-N4")
    fill = f"mount -t tmpfs -o size=256k,uid=slurm,mode=700 full {STATE_DIR}; "
    small_site.run("sh", "-c", f"{fill} cat /dev/zero >{STATE_DIR}/filler; true", root=True)
    small_site.crash_application(job)
    small_site.wait_state(job, "FAILED")
    assert small_site.fences() == {}
    for command in ("status", "doctor"):
        said = " ".join(small_site.attempt("slurm-nvl", command, root=True).stdout.split())
        assert f"{STATE_DIR} is full" in said


@pytest.mark.parametrize("nodes", [1, pytest.param(4, marks=pytest.mark.thorough)])
def test_a_job_whose_gpu_vanishes_with_no_xid_is_restarted_without_that_node(small_site, nodes):
    story = Story(small_site, nodes=nodes)
    victim = max(story.nodes)
    small_site.lab.fail(victim, "gpu")
    small_site.crash_application(story.job)
    assert victim not in small_site.wait_running(story.job, restarts=1, limit=30).nodes
    assert small_site.reason(victim) == "nvl: 3 of 4 GPUs are present"


def test_a_probe_that_hangs_is_waited_for_beyond_the_grace(small_site):
    small_site.configure(
        "recovery: {fault_grace: 5}\nhealth: {probe_timeout: 8, rules: {hung-gpus: failed}}"
    )
    story = Story(small_site, nodes=2)
    small_site.wait_for_age(story.job, 5)
    gpus = f"/var/lib/gpus/{max(story.nodes)}.xml"
    small_site.run("sh", "-c", f"rm {gpus}; mkfifo {gpus}", root=True)
    small_site.crash_application(story.job)
    assert story.nodes - small_site.wait_running(story.job, 1, limit=40).nodes == {max(story.nodes)}


@pytest.mark.parametrize("watcher", ["start", "stop"])
def test_a_failed_jobs_node_is_probed_before_the_next_job_gets_it(small_site, watcher):
    """A job that may not be requeued gets no hold, so here the Epilog alone must see to it."""
    small_site.lab.service("watcher", watcher)
    job = small_site.start("-N1", "--no-requeue")
    (node,) = small_site.job(job).nodes
    following = small_site.submit("-N1", f"--nodelist={node}")
    small_site.lab.fail(node, "gpu")
    small_site.crash_application(job)
    small_site.wait_state(job, "FAILED")
    assert (small_site.drained(), small_site.job(following).state) == ({node}, "PENDING")


def test_a_vanished_gpu_is_reported_though_the_controller_restarts_meanwhile(small_site):
    site, story = small_site, Story(small_site, nodes=2)
    victim = max(story.nodes)
    site.lab.fail(victim, "gpu")
    # The probe waits on this pipe until the controller has gone.
    gpus = f"/var/lib/gpus/{victim}.xml"
    site.run("sh", "-c", f"mv {gpus} /tmp/gpus; mkfifo {gpus}", root=True)
    site.crash_application(story.job)
    answer = f"exec >{gpus}; touch /tmp/probing; until [ -e /tmp/go ]; do sleep 0.1; done; "
    answer += f"cat /tmp/gpus; mv /tmp/gpus {gpus}"
    site.run("sh", "-c", f"({answer}) >/dev/null 2>&1 &", root=True)
    wait("the probe", lambda: not site.attempt("test", "-e", "/tmp/probing").returncode)
    site.lab.service("slurmctld", "stop")
    site.run("touch", "/tmp/go")
    watcher = "/var/log/slurm/watcher.out"
    wait("the report to fail", lambda: "could not report" in site.read(watcher), limit=120)
    site.lab.service("slurmctld", "start")
    assert story.nodes - site.wait_running(story.job, restarts=1).nodes == {victim}
    assert site.reason(victim) == "nvl: 3 of 4 GPUs are present"


SLOW_WATCHER = """
_at_once = Checker.check_after_failure
Checker.check_after_failure = lambda checker: time.sleep(8) or _at_once(checker)
"""


def test_a_hold_lasts_until_watchers_that_are_short_of_cpu_have_answered(small):
    checker = "/opt/slurm-nvl/slurm_nvl/agent/checker.py"
    small.write(checker, small.read(checker) + SLOW_WATCHER)
    small.configure("recovery: {fault_grace: 2}\nhealth: {}")  # which restarts the watchers
    story = Story(small, nodes=2)
    victim = max(story.nodes)
    small.lab.fail(victim, "gpu")
    small.crash_application(story.job)
    wait("its end or restart", lambda: (j := small.job(story.job)).restarts or j.state == "FAILED")
    assert story.nodes - small.wait_running(story.job, restarts=1, limit=20).nodes == {victim}
