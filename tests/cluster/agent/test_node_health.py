"""Probes, guardrails and returns to service on real Slurm. The GPUs' output is synthetic."""

import json
import shlex
import subprocess

import pytest

from harness.cluster import by_rack, names, wait
from harness.story import Story

ECHO = "NVRM: Xid (PCI:0018:01:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 02 (0x00000003 0x0)"
FATAL = "NVRM: Xid (PCI:0018:01:00): 149, NETIR_LINK_DOWN  Fatal   XC0 i0 Link 07 (0x0210e5c6 0x0)"
CONTAINED = "NVRM: Xid (PCI:0018:01:00): 94, pid=7, name=train, Contained: SM (0x1). RST: No"
DCGMI = """#!/bin/sh
echo "$SLURMD_NODENAME" >>/tmp/asked-dcgm
case $SLURMD_NODENAME in r01n1[78]) exec echo '| Overall Health | Healthy |' ;; esac
echo '| Overall Health        | Warning                                          |
| GPU                   |                                                  |
| -> 0                  | Warning                                          |
|    -> Errors          |                                                  |
|       -> Power system | Warning                                          |
|                       | Detected clocks event due to power violation in  |
|                       | GPU 0. Monitor the power conditions.             |'
"""
UNTIL_TOLD = "#!/bin/sh\nsrun sh -c 'until [ -e /tmp/finish ]; do sleep 0.5; done'\necho finished\n"
ALERTS = "alerts: {command: 'tee -a /tmp/alerts', gather: 3}"


def log(cluster, line, nodes):
    script = 'line=$1; shift; for n; do echo "$line" >>/var/log/kernel/$n; done'
    cluster.run("sh", "-c", script, "-", line, *sorted(nodes), root=True)


def spoil(cluster, node, old, new):
    cluster.run("sed", "-i", f"s/{old}/{new}/", f"/var/lib/gpus/{node}.xml", root=True)


def check(cluster, node, *options):
    return cluster.attempt("slurm-nvl", "health", "check", "--node", node, *options, root=True)


def alerts(cluster):
    return [json.loads(line)["alerts"] for line in cluster.read("/tmp/alerts").splitlines()]


def daemon_said(cluster, text):
    return wait(text, lambda: text in cluster.read("/var/log/slurm/daemon.out"))


@pytest.mark.full_racks
def test_echoes_drain_one_node_and_a_fault_on_every_node_stops_at_the_cap(cluster):
    story = Story(cluster)
    story.add_rival()
    victim = min(story.nodes)
    log(cluster, ECHO, names(f"{victim[:3]}n[01-18]") - {victim})
    log(cluster, FATAL, {victim})
    job = cluster.wait_for_tasks(story.job, restarts=1)
    assert (story.nodes - job.nodes, by_rack(job.nodes)) == ({victim}, by_rack(story.nodes))
    assert (cluster.drained(), cluster.reason(victim)) == ({victim}, "nvl: Xid 149")
    cluster.wait_no_fence()

    cluster.run("scancel", story.job, story.rival)
    cluster.configure("alerts: {command: 'tee -a /tmp/alerts', gather: 25, gap: 600}")
    log(cluster, FATAL, cluster.lab.spec.nodes)
    (alert,) = wait("the alert", lambda: alerts(cluster))
    assert any("the breaker has tripped" in line for line in alert)
    drained = cluster.drained()
    assert len(drained) <= 8
    assert max(by_rack(drained).values()) <= 4
    last = max(set(cluster.lab.spec.nodes) - drained)
    assert "not draining: the breaker" in check(cluster, last, "--drain").stderr
    cluster.lab.service("daemon", "stop")
    assert "until 'slurm-nvl resume'" in cluster.cron().stderr
    assert (cluster.drained(), len(alerts(cluster))) == (drained, 1)


def test_a_retiring_node_lets_its_job_finish_and_a_job_that_dies_there_is_recovered(small_site):
    site = small_site
    finishing, dying = site.submit("-N2", script=UNTIL_TOLD), site.start("-N4")
    successor = site.submit("-N1", f"--dependency=afterany:{dying}")
    before = {job: site.wait_running(job).nodes for job in (finishing, dying)}
    first, second = (max(nodes) for nodes in before.values())
    log(site, CONTAINED, {first, second})
    spoil(site, second, "able>0", "able>1")  # the same error, as nvidia-smi counts it
    wait("the drains", lambda: site.drained() == {first, second})
    said = json.loads(check(site, second, "--json", "--report").stdout)
    assert (said["verdict"], said["retiring"]) == ("suspect", True)
    assert {site.reason(first), site.reason(second)} == {"nvl-retiring: Xid 94"}
    status = json.loads(site.run("slurm-nvl", "status", "--json", root=True))
    assert status["retiring"] == {first: "Xid 94", second: "Xid 94"}
    assert f"{first} is retiring" in site.why(finishing)
    assert (site.job(dying).state, site.job(dying).restarts, site.fences()) == ("RUNNING", 0, {})

    site.crash_application(dying)
    assert before[dying] - site.wait_for_tasks(dying, restarts=1).nodes == {second}
    assert (site.reason(second), site.job(successor).state) == ("nvl: Xid 94", "PENDING")

    assert site.reason(first) == "nvl-retiring: Xid 94"
    site.write("/tmp/finish", "")
    site.wait_state(finishing, "COMPLETED")
    wait("the node to be out for good", lambda: site.reason(first) == "nvl: Xid 94")
    assert (site.job(finishing).restarts, site.output(finishing)) == (0, "finished\n")
    assert "let its jobs finish" in site.run("slurm-nvl", "events", "--node", first, root=True)


@pytest.mark.full_racks
def test_throttled_nodes_raise_no_incident_and_imex_may_be_off_under_a_one_node_job(small):
    small.write("/usr/local/bin/dcgmi", DCGMI, "755")
    small.configure("health: {interval: 4}")

    def checked_twice():
        asked = small.read("/tmp/asked-dcgm").split()
        return all(asked.count(node) > 1 for node in small.lab.spec.nodes)

    wait("every node to have reported", checked_twice)
    small.lab.service("watcher", "stop")
    assert "[nvl" not in small.admin("show", "nodes")
    assert "incident" not in small.read("/var/log/slurm/daemon.out")
    assert "healthy: DCGM: Detected clocks event" in check(small, "r01n01").stdout

    small.write("/usr/local/bin/nvidia-imex-ctl", "#!/bin/sh\necho Connection refused\n", "755")
    alone, spanning = (max(small.job(small.start(size)).nodes) for size in ("-N1", "-N2"))
    assert "healthy: IMEX is not running" in check(small, alone).stdout
    assert "suspect: IMEX is not running" in check(small, spanning).stdout


@pytest.mark.full_racks
def test_nodes_that_drain_themselves_keep_to_the_caps(small):
    small.lab.service("daemon", "stop")
    nodes = small.lab.spec.nodes[:8]
    for node in nodes:
        spoil(small, node, "able>0", "able>1")
    assert (check(small, nodes[0]).stdout[:6], small.reported(nodes[0])) == ("failed", False)
    assert "drained r01n01" in check(small, nodes[0], "--drain").stderr
    line = ["slurm-nvl", "health", "check", "--drain", "--node"]
    runs = [
        subprocess.Popen(small.lab.command([*line, node], root=True), stderr=subprocess.PIPE)
        for node in nodes[1:]
    ]
    said = b"".join(run.communicate()[1] for run in runs)
    assert len(small.drained()) <= 4
    assert said.count(b"not draining: incident in rack r01") == 8 - len(small.drained())


@pytest.mark.all_spares
def test_a_hung_probe_a_return_and_a_flapping_node(small):
    small.configure(
        "health: {interval: 0, probe_timeout: 5}\n"
        "returns: {clean_checks: 2, wait: 0, max_returns: 1,\n"
        "          repair_command: 'touch /tmp/fix-{node}'}\n" + ALERTS
    )
    small.run("sh", "-c", "cd /var/lib/gpus; rm r01n01.xml; mkfifo r01n01.xml", root=True)
    done = check(small, "r01n01", "--report", "--json")
    assert json.loads(done.stdout)["cause"] == "probe gpus hung for 5 s"
    wait("the repair command", lambda: "fix-r01n01" in small.run("ls", "/tmp"))
    assert small.reason("r01n01") == "nvl: probe gpus hung for 5 s"
    small.lab.fail("r01n02")  # and then an administrator takes it over
    small.lab.fail("r01n03")  # and nobody repairs it
    wait("the drains", lambda: len(small.drained()) == 3)
    small.admin("update", "NodeName=r01n02", "State=DRAIN", "Reason=cable on order")
    for node in ("r01n01", "r01n02"):
        small.lab.repair(node, resume=False)

    small.configure("health: {interval: 3, probe_timeout: 60}")
    wait("r01n01 to return", lambda: "r01n01" not in small.drained())
    assert small.drained() == {"r01n02", "r01n03"}
    small.lab.repair("r01n03", resume=False)
    wait("r01n03 to return", lambda: "r01n03" not in small.drained())
    assert small.spares() == {"r01n03"}

    small.lab.fail("r01n01")
    wait("the second drain", lambda: "r01n01" in small.drained())
    small.lab.repair("r01n01", resume=False)
    wait("clean checks", lambda: "[nvl clean: 2]" in small.admin("show", "node", "r01n01"))
    small.lab.service("daemon", "stop")
    assert "r01n01 has failed 2 times, so it stays out" in small.cron().stderr
    assert (small.drained(), small.reason("r01n02")) == ({"r01n01", "r01n02"}, "cable on order")
    assert "r01n01 is drained (nvl: probe gpus hung for 5 s)" in alerts(small)[0]


def test_an_administrators_drain_during_a_hung_probe_is_untouched(small):
    small.run("sh", "-c", "cd /var/lib/gpus; rm r01n01.xml; mkfifo r01n01.xml", root=True)
    line = small.lab.command(
        ["slurm-nvl", "health", "check", "--node=r01n01", "--drain"], root=True
    )
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        wait("the probe", lambda: small.attempt("pgrep", "-f", r"^cat \S+r01n01.xml").stdout)
        small.admin("update", "NodeName=r01n01", "State=DRAIN", "Reason=firmware")
        small.write("/var/lib/gpus/r01n01.xml", "No devices were found")
        assert "already out of service" in run.communicate()[1]
    assert small.reason("r01n01") == "firmware"


def test_pause_observing_and_other_peoples_drains(small):
    job = small.start("-N4", "--time=UNLIMITED")
    first, second, *_ = sorted(small.job(job).nodes)
    assert small.attempt("slurm-nvl", "pause").returncode == 1  # as an ordinary user
    small.run("slurm-nvl", "pause", "--reason", "upgrade", root=True)
    small.lab.service("slurmctld", "restart")
    small.admin("update", f"NodeName={first}", "State=DRAIN", "Reason=NHC: check_fs_mount")
    daemon_said(small, "paused by root: upgrade")
    small.run("scancel", small.start("-N2", "--time=UNLIMITED"))  # Slurm itself goes on
    small.configure("daemon: {observe_only: true, log_format: json}")
    assert "Resumed" in small.run("slurm-nvl", "resume", root=True)
    daemon_said(small, f'"observing only, or would requeue job {job}')
    assert (small.job(job).restarts, small.fences()) == (0, {})

    small.configure("daemon: {observe_only: false}")
    assert first not in small.wait_for_tasks(job, restarts=1).nodes
    assert small.reason(first) == "NHC: check_fs_mount"
    daemon_said(small, f'"action": "Requeue", "job": "{job}"')

    spoil(small, second, "Success", "Timeout")
    check(small, second, "--report")
    assert second not in small.wait_running(job, restarts=2).nodes


def test_every_way_of_running_a_check(small):
    small.write("/tmp/nhc", '#!/bin/sh\n[ "$SLURMD_NODENAME" != r01n01 ]\n', "755")
    small.configure("health: {scripts: {nhc: /tmp/nhc}}")
    small.lab.service("watcher", "stop")
    script = "/etc/slurm/nvl-health.sh"
    small.add_to_slurm_conf(
        f"HealthCheckProgram={script}", "HealthCheckInterval=3600", f"Epilog={script}"
    )
    small.lab.repair("r01n01", resume=False)  # slurmd runs it when it starts
    wait("HealthCheckProgram", lambda: small.reason("r01n01") == "nvl: script-nhc: it failed")

    small.write("/tmp/lost", "No devices were found")
    small.run("chmod", "666", "/var/lib/gpus/r01n03.xml", root=True)
    once = '[ -n "$SLURM_RESTART_COUNT" ] && exit; cp /tmp/lost /var/lib/gpus/r01n03.xml; exit 1'
    small.submit("-wr01n03", script=f"#!/bin/sh\n{once}\n")
    wait("the epilog", lambda: small.reason("r01n03") == "nvl: 0 of 4 GPUs are present")

    def shipped(name, skipped):
        *_, line = (
            x for x in small.read(f"/etc/slurm/nvl-services/{name}").splitlines() if "env" in x
        )
        return shlex.split(line.removeprefix("ExecStart=").partition(" 2>&1")[0])[skipped:]

    small.lab.service("daemon", "stop")
    small.lab.fail("r01n04")
    as_node = ["env", "-i", "SLURMD_NODENAME=r01n04"]
    small.attempt(*as_node, *shipped("slurm-nvl-health.cron", 6), root=True)
    small.run(*as_node, *shipped("slurm-nvl.cron", 6), root=True)
    assert small.reason("r01n04") == "nvl: Xid 79"
    line = small.lab.command(
        [*as_node[:2], "SLURMD_NODENAME=r01n05", *shipped("slurm-nvl-watch.service", 0)], root=True
    )
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert "watching" in watcher.stderr.readline()
            small.lab.fail("r01n05")
            assert "reported Xid 79 on r01n05" in watcher.stderr.readline()
        finally:
            watcher.kill()


def test_events_says_that_an_administrator_has_taken_our_drain_over(small_site):
    site, node = small_site, "r01n01"

    def seen():
        events = json.loads(site.run("slurm-nvl", "events", "--json", root=True))["events"]
        return [event["what"] for event in events if event["outcome"] == "seen"]

    site.lab.fail(node)
    wait("our drain", seen)
    site.admin("update", f"NodeName={node}", "State=DRAIN", "Reason=RMA 42")
    assert wait("the change", lambda: seen()[1:])[0].endswith("someone else's reason: RMA 42")
    site.lab.repair(node)
    assert wait("its return", lambda: seen()[2:]) == [f"node {node} is back in service"]
