"""A new administrator's way, from the guide's own commands."""

import json
import re

import pytest

from administrator import findings, follow
from harness.cluster import wait
from harness.story import Story
from pages import blocks

SITE_PLUGIN = """
function slurm_job_submit(job) job.comment = "the site's" return slurm.SUCCESS end
function slurm_job_modify() return slurm.SUCCESS end
"""


def as_it_is(cluster):
    files = "cd /etc/slurm; find . -type f -exec md5sum {} +; find . /var/lib -printf '%p %m %u\\n'"
    listed = [x for x in cluster.run("sh", "-c", files, root=True).splitlines() if "-node" not in x]
    changing = re.compile("Configuration data|BOOT_TIME|HASH_VAL|NEXT_JOB_ID")
    live = [x for x in cluster.admin("show", "config").splitlines() if not changing.match(x)]
    return sorted(listed), live, cluster.reservations(), cluster.run("sinfo", "-NO", "Comment")


@pytest.mark.full_racks
def test_install_recover_and_uninstall_by_the_guide(stock):
    stock.write("/etc/slurm/job_submit.lua", SITE_PLUGIN)
    stock.write("/etc/slurm/topology.conf", "BlockName=r01 Nodes=r01n[01-18]\n")
    stock.add_to_slurm_conf("JobSubmitPlugins=lua", "SchedulerParameters=bf_continue # ours")
    before = as_it_is(stock)
    init, start, watch, act, drill, remove = blocks("admin/install.md")

    follow(stock, init.splitlines()[0])
    assert as_it_is(stock) == before
    assert "failure" not in follow(stock, init + start)
    assert "bf_continue,batch_sched_delay=1" in stock.admin("show", "config")

    large = stock.start("-N16")
    assert re.search("observing only.*would hold r01n", follow(stock, watch), re.S)
    advised = stock.attempt("env", "NVL_EP=32", "sbatch", "-N6", "--wrap", "true")
    assert (advised.returncode, "would be refused" in advised.stderr) == (0, True)
    assert stock.reservations() == {}

    follow(stock, act)
    wait("the spares", stock.spares)
    stock.run("scancel", large)
    told = follow(stock, drill)
    assert re.search(r"is RUNNING.*restarted because r01n\d+ failed", " ".join(told.split()))
    job = stock.start("-N16")
    assert "Comment=the site's" in stock.admin("show", "job", job)
    victim = min(stock.job(job).nodes)
    stock.lab.fail(victim)
    assert victim not in stock.wait_for_tasks(job, restarts=1).nodes
    stock.wait_no_fence()

    assert "daemon is running" in stock.attempt("slurm-nvl", "uninstall", root=True).stderr
    follow(stock, remove.partition("scontrol")[0])
    early = stock.attempt("slurm-nvl", "uninstall", root=True)
    assert (early.returncode, "still has our" in early.stderr) == (1, True)
    follow(stock, "".join(remove.partition("scontrol")[1:]))
    assert as_it_is(stock) == before
    assert (stock.job(job).state, stock.drained()) == ("RUNNING", {victim})


@pytest.mark.full_racks
def test_doctor_finds_each_thing_that_is_broken(small):
    usual = findings(small)
    assert usual == {"ProctrackType", "SwitchType"}
    small.lab.service("daemon", "stop")
    conf = small.read("/etc/slurm/slurm.conf")
    small.write("/etc/slurm/slurm.conf", re.sub("(TaskEpilog|JobSubmitP|JobFile).*", "", conf))
    small.add_to_slurm_conf("KillWait=90", "JobRequeue=0")
    damage = """
        cd /etc/slurm; echo 'submit: {mode: advise}' >>nvl.yaml; chmod 666 nvl-health.sh
        chmod 640 nvl.yaml
        chmod 755 /var/lib/slurm-nvl; touch -d yesterday /var/lib/slurm-nvl/heartbeat
        sed -i s/01-18/01-17/ topology.conf; scontrol update NodeName=r01n01 Weight=5
        mkdir /etc/nvidia-imex; echo IMEX_CMD_ENABLED=0 >/etc/nvidia-imex/config.cfg
        slurm-nvl pause
    """
    small.run("sh", "-ec", damage, root=True)
    assert findings(small) - usual == {
        *("TaskEpilog", "JobSubmitPlugins", "JobFileAppend", "JobRequeue", "KillWait", "IMEX"),
        *("files", "hooks", "code", "state", "daemon", "topology file", "node weights", "mode"),
        "users",
    }


def test_status_why_events_and_metrics_follow_a_recovery(cluster):
    cluster.run("install", "-d", "-o", "slurm", "/var/lib/textfile", root=True)
    size = cluster.slice
    cluster.configure("metrics: {port: 9477, file: /var/lib/textfile/nvl.prom, interval: 0}")
    story = Story(cluster)
    story.add_rival()
    outcome = story.fail()
    cluster.wait_no_fence()

    wait("a spare in each rack", lambda: len(cluster.spares()) == 3)
    status = json.loads(cluster.run("slurm-nvl", "status", "--json"))
    counts = {use: count for use, count in status["nodes"].items() if count}
    assert counts == {"busy": 2 * size, "free": size + 2, "spare": 3, "drained": 1}
    assert (status["free_slices"], list(status["drained"])) == (1, [outcome.victim])
    assert status["racks_with_a_spare"] == ["r01", "r02", "r03"]
    assert status["fault_costs"] == {story.job: "restart"}
    assert re.search(f"r02 ####X{'#' * (size - 5)}(#s|s#)", cluster.run("slurm-nvl", "status"))
    watched = cluster.run("sh", "-c", "slurm-nvl status --watch --interval 0.1 --json | head -n 2")
    assert [json.loads(line)["free_slices"] for line in watched.splitlines()] == [1, 1]

    told, waits = (" ".join(cluster.run("slurm-nvl", "why", j).split()) for j in ("1", "2"))
    assert f"2 segments of {size} nodes" in told
    assert f"restarted because {outcome.victim} failed" in told
    assert f"It needs {2 * size} nodes, and {size + 2} are free" in waits
    unknown = cluster.attempt("slurm-nvl", "why", "77")
    assert (unknown.returncode, "no longer knows job 77" in unknown.stderr) == (1, True)

    trail = json.loads(cluster.run("slurm-nvl", "events", "--job", "1", "--json", root=True))
    kinds = list(dict.fromkeys(event["kind"] for event in trail["events"] if event["incident"]))
    assert kinds == ["SetFence", "Requeue", "Assign", "DropFence"]
    refused = cluster.attempt("slurm-nvl", "events")
    assert (refused.returncode, "Permission denied" in refused.stderr) == (1, True)

    fetch = "from urllib.request import *; print(urlopen('http://127.0.0.1:9477').read().decode())"
    for text in (cluster.run("python3", "-c", fetch), cluster.read("/var/lib/textfile/nvl.prom")):
        assert 'nvl_nodes{rack="r02",use="drained"} 1.0' in text
        assert 'nvl_steps_total{action="Requeue",outcome="done"} 1.0' in text
    assert "nvl_free_slices 1.0" in cluster.run("slurm-nvl", "metrics")
    loose = "find /var/lib/slurm-nvl /var/lib/slurm-nvl-node/* -perm /077"
    assert cluster.run("sh", "-c", loose, root=True) == ""
