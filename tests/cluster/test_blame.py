"""What is a node's fault, what is its rack's, and what is no fault at all."""

import json

from harness.cluster import by_rack, names, wait
from harness.story import Story

ALERTS = "alerts: {command: 'tee -a /tmp/alerts', gather: 0, gap: 0}"
STATE_DIR = "/var/lib/slurm-nvl"


def alerted(cluster, words):
    wait(f"an alert with {words!r}", lambda: words in cluster.read("/tmp/alerts"))


def test_a_rack_whose_switch_fails_is_closed_and_its_job_moves(cluster):
    cluster.configure(ALERTS)
    story = Story(cluster)
    broken, healthy = by_rack(story.nodes)
    cluster.crash_application(story.job)
    cluster.wait_state(story.job, "FAILED")
    cluster.lab.fail(broken, "switch")

    def elsewhere():
        job = cluster.job(story.job)
        return job.state == "RUNNING" and broken not in by_rack(job.nodes) and job.nodes

    assert by_rack(wait("the job to move", elsewhere)) == {"r01": 16, healthy: 16}
    newcomer = cluster.submit("-N1")
    wait("Slurm to pass it over", lambda: cluster.job(newcomer).reason != "None")
    status = json.loads(cluster.run("slurm-nvl", "status", "--json"))
    assert (list(status["closed_racks"]), status["nodes"]["free"]) == ([broken], 0)
    assert "nvl_closed_racks 1.0" in cluster.run("slurm-nvl", "metrics")
    assert f"Rack {broken} is closed" in " ".join(cluster.run("slurm-nvl", "why", newcomer).split())
    alerted(cluster, f"rack {broken} is closed")
    refused = cluster.attempt("slurm-nvl", "rack", "open", broken, root=True)
    assert (refused.returncode, "still report a fault" in refused.stderr) == (1, True)
    assert (cluster.job(newcomer).state, "nvl-paused" in cluster.reservations()) == (
        "PENDING",
        False,
    )

    cluster.lab.repair(broken)
    assert by_rack(cluster.wait_running(newcomer).nodes) == {broken: 1}


def test_a_rack_that_is_closed_by_hand_starts_no_job_until_it_is_opened(cluster):
    team = "create ReservationName=team StartTime=now Duration=600 Users=researcher"
    job = cluster.start("-N16")
    (rack,) = by_rack(nodes := cluster.job(job).nodes)
    cluster.admin(*team.split(), f"Nodes={rack}n[17-18]", "Flags=OVERLAP")
    reason = "tray 7 & $(reboot)"
    said = cluster.run("slurm-nvl", "rack", "close", rack, "--reason", reason, root=True)
    assert said == f"Rack {rack} is closed. Jobs that still run there: 1.\n"
    assert f"{rack}: by root: {reason}" in cluster.run("slurm-nvl", "status")
    assert cluster.attempt("slurm-nvl", "rack", "open", rack).returncode == 1
    assert "did you mean" in cluster.attempt("slurm-nvl", "rack", "close", "r04", root=True).stderr
    waiting = cluster.submit("-N1", "--reservation=team", "--time=5")

    cluster.crash_application(job)
    cluster.wait_state(job, "FAILED")
    cluster.lab.fail(min(nodes))
    assert rack not in by_rack(cluster.wait_running(job, restarts=1).nodes)
    cluster.wait_no_fence()
    assert cluster.job(waiting).state == "PENDING"

    cluster.run("slurm-nvl", "rack", "open", rack, root=True)
    cluster.wait_running(waiting)


def test_idle_nodes_that_fall_silent_return_by_themselves_and_use_up_no_cap(cluster):
    cluster.add_to_slurm_conf("ReturnToService=1")
    story = Story(cluster, nodes=8)
    silent = names("r01n[01-04],r02n[01-04]") | {min(names("r03n[01-16]") - story.nodes)}
    assert silent.isdisjoint(story.nodes)
    for node in silent:
        cluster.lab.fail(node, "crash")

    def down():
        return {node for node, states in cluster.node_states().items() if "down" in states}

    wait("Slurm to lose them", lambda: down() == silent)
    wait("the daemon to have seen that", lambda: len(cluster.spares()) < 6)
    for node in silent:
        cluster.lab.repair(node, resume=False)
    wait("them to return", lambda: not down())
    assert cluster.drained() == set()
    assert story.fail().kept_racks


def test_a_reboot_that_was_asked_for_is_no_reason_to_run_a_failed_job_again(small):
    small.add_to_slurm_conf("RebootProgram=/bin/true")
    job = small.start("-N4")
    node = min(small.job(job).nodes)
    small.admin("reboot", "ASAP", node)
    small.crash_application(job)
    wait("the reboot", lambda: "reboot_issued" in small.node_states()[node])
    assert small.fences(), "the reboot must begin while the job's verdict is awaited"
    small.wait_no_fence()
    assert (small.job(job).state, small.job(job).restarts) == ("FAILED", 0)


def test_a_fault_on_a_node_that_is_drained_for_an_upgrade_is_told_and_journalled(small):
    small.configure(ALERTS)
    small.admin("update", "NodeName=r01n01", "State=DRAIN", "Reason=upgrade")
    small.lab.fail("r01n01")
    alerted(small, "r01n01 reported a fault (Xid 79)")
    assert "Xid 79" in small.run("slurm-nvl", "events", "--node", "r01n01", root=True)
    assert small.reason("r01n01") == "upgrade"


def test_slurms_own_drains_for_lost_gpus_and_imex_start_a_recovery(small):
    job = small.start("-N4")
    reasons = ("gres/gpu:gb200 count too low (3 < 4)", "switch_g_job_postfini failed")
    for restarts, reason in enumerate(reasons, 1):
        node = min(small.job(job).nodes)
        small.admin("update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")
        assert node not in small.wait_for_tasks(job, restarts, limit=30).nodes
        small.wait_no_fence()


def test_no_step_is_taken_on_a_topology_that_could_not_be_read(small):
    """The controller goes away between two calls of a pass, and scontrol still exits with 0."""
    small.lab.service("daemon", "stop")
    spares = small.spares()
    conf = small.read("/etc/slurm/slurm.conf") + "\nSlurmctldPort=6999\nMessageTimeout=1\n"
    small.write("/etc/slurm/unreachable.conf", conf)
    script = '#!/bin/sh\n[ "$2" = topology ] && export SLURM_CONF=/etc/slurm/unreachable.conf\n'
    small.write("/usr/local/bin/scontrol", script + 'exec /usr/bin/scontrol "$@"\n', "755")
    assert small.attempt("scontrol", "show", "topology").returncode == 0
    done = small.cron()
    assert small.spares() == spares != set()
    assert (done.returncode, "slurm_load_topo" in done.stderr) == (1, True)


def test_with_a_full_state_folder_no_fence_is_made_and_status_and_doctor_say_why(small):
    small.lab.service("daemon", "stop")
    job = small.start("-N4")
    fill = f"mount -t tmpfs -o size=256k,uid=slurm,mode=700 full {STATE_DIR}; "
    small.run("sh", "-c", f"{fill} cat /dev/zero >{STATE_DIR}/filler; true", root=True)
    small.crash_application(job)
    small.wait_state(job, "FAILED")
    assert small.fences() == {}
    for command in ("status", "doctor"):
        said = " ".join(small.attempt("slurm-nvl", command, root=True).stdout.split())
        assert f"{STATE_DIR} is full" in said
