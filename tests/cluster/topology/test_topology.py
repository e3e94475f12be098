"""Topologies on a real controller."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import examples
from harness.cluster import by_rack, names, wait
from slurm_nvl.model.hostlist import expand, fold

pytestmark = pytest.mark.full_racks

CONF, INVENTORY = "/etc/slurm/topology.conf", "/etc/slurm/inventory.csv"


def topology(cluster, *arguments):
    return cluster.attempt("slurm-nvl", "topology", *arguments, root=True)


def blocks(cluster):
    found = re.findall(
        r"^BlockName=(\S+) \S+(?: Nodes=(\S+))?", cluster.admin("show", "topo"), re.M
    )
    return [(name, names(listed)) for name, listed in found]


def reconfigures(cluster):
    return cluster.read("/var/log/slurm/slurmctld.log").count("Attempting to reconfigure")


def edit(cluster, path, change):
    cluster.write(path, change(cluster.read(path)))


def rename_rack(cluster, name):
    edit(cluster, INVENTORY, lambda text: re.sub(r"(r01n\d+),.*", rf"\1,{name}", text))


def test_every_example_loads(small, release):
    files = sorted(examples.FOLDER.glob("generated/*.conf"))
    files += sorted(examples.FOLDER.glob("generated/*.yaml")) * (release != "24.11")
    pattern = r'(?:BlockName=|block: ")([\w-]+)"?\s+(?:Nodes=|nodes: ")([^\s"]+)'
    listed = {file: re.findall(pattern, file.read_text()) for file in files}
    assert {file.name.split(".")[0] for file in files} == {name for name, _ in examples.TABLE}
    nodes = {node for found in listed.values() for _, each in found for node in names(each)}
    future = f"NodeName={fold(nodes - set(small.lab.spec.nodes))} State=FUTURE\n"
    edit(small, "/etc/slurm/slurm.conf", lambda text: text + future)
    for file in files:
        small.write(f"/etc/slurm/topology{file.suffix}", file.read_text())
        small.admin("reconfigure")
        assert blocks(small) == [(name, names(each)) for name, each in listed[file]], file
        drift = topology(small, "diff", f"/etc/slurm/topology{file.suffix}", "--json")
        assert json.loads(drift.stdout)["controller"] == [], file


def test_host_lists_agree_with_slurms(small):
    @settings(derandomize=True, database=None, deadline=None, max_examples=20)
    @given(
        st.lists(examples.host_lists, min_size=10, max_size=10),
        st.lists(st.sets(examples.names, min_size=1), min_size=10, max_size=10),
    )
    def check(texts, sets):
        script = 'for list; do echo $(scontrol show hostnames "$list"); done'
        lines = small.run("sh", "-c", script, "-", *texts, *map(fold, sets)).splitlines()
        assert [tuple(dict.fromkeys(line.split())) for line in lines[:10]] == [*map(expand, texts)]
        assert [sorted(line.split()) for line in lines[10:]] == [*map(sorted, sets)]

    check()


def without_nodes(conf, *gone):
    """The lab has one line for all its nodes. Those that stay keep their ports."""
    line = re.search(r"NodeName=(\S+) (\S+) Port=\[(\d+)-\d+\](.*\n)", conf)
    kept = [
        f"NodeName={node} {line[2]} Port={port}{line[4]}"
        for port, node in enumerate(expand(line[1]), int(line[3]))
        if node not in gone
    ]
    return conf.replace(line[0], "".join(kept))


@pytest.mark.debian_slurm  # its new nodes share a munged, which other builds do not allow
@pytest.mark.all_spares
def test_adding_a_rack_and_swapping_nodes_under_running_jobs(cluster):
    job = cluster.start("-N48")
    before = cluster.job(job)
    cluster.run("sh", "-c", f"chown slurm:munge {CONF}; chmod 664 {CONF}", root=True)
    assert topology(cluster, "diff").returncode == 0
    assert (topology(cluster, "apply").stdout, reconfigures(cluster)) == ("No change.\n", 0)

    # A new rack, a new tray for a spare, a CPU node, and two busy trays that trade racks.
    edit(cluster, INVENTORY, lambda text: text.replace("r01n18", "r01n19") + "r04n[01-18],r04\n")
    traded = {"r02n01,r02": "r02n01,r03", "r03n01,r03": "r03n01,r02"}
    edit(cluster, INVENTORY, lambda text: "\n".join(traded.get(x, x) for x in text.split()))
    refused = topology(cluster, "apply")
    assert refused.returncode == 1
    assert "slurm.conf does not have r01n19,r04n[01-18]" in refused.stderr
    new = ["r01n19", "cpu1", *expand("r04n[01-18]")]
    lines = [
        f"NodeName={node} NodeAddr=127.0.0.1 Port={18000 + index} CPUs=8 Gres=gpu:4\n"
        for index, node in enumerate(new)
    ]
    lines += ["PartitionName=cpu Nodes=cpu1\n"]
    racked = "Nodes=r01n[01-17,19],r[02-04]n[01-18]"
    conf = cluster.read("/etc/slurm/slurm.conf").replace("Nodes=ALL", racked) + "".join(lines)
    cluster.write("/etc/slurm/slurm.conf", without_nodes(conf, "r01n18", "r01n02"))
    assert f"job {job} runs on r01n02, which slurm.conf no" in topology(cluster, "apply").stderr
    cluster.write("/etc/slurm/slurm.conf", without_nodes(conf, "r01n18"))

    drift = topology(cluster, "diff")
    assert drift.returncode == 1
    assert "add block r04" in drift.stdout
    assert f"job {job} on r02n01,r03n01" in drift.stdout
    old = cluster.read(CONF)
    assert "Would write" in topology(cluster, "apply", "--dry-run").stdout
    assert (cluster.read(CONF), reconfigures(cluster)) == (old, 0)
    done = topology(cluster, "apply")
    assert (done.returncode, reconfigures(cluster)) == (0, 1), done.stderr
    assert "cuts groups" in done.stderr
    found = dict(blocks(cluster))
    assert list(found) == ["r01", "r02", "r03", "r04"]
    assert (found["r01"], "r03n01" in found["r02"]) == (names("r01n[01-17,19]"), True)
    assert cluster.run("stat", "-c", "%U %G %a", CONF) == "slurm munge 664\n"
    assert (cluster.read(f"{CONF}.1.bak"), topology(cluster, "diff").returncode) == (old, 0)

    cluster.run("sh", "-c", 'for n; do slurmd -N "$n" >/dev/null 2>&1; done', "-", *new, root=True)
    wait("the new spares", lambda: names("r01n19,r04n[17-18]") <= cluster.spares())
    assert by_rack(cluster.job(cluster.start("-N16")).nodes) == {"r04": 16}
    cluster.wait_state(cluster.submit("-pcpu", script="#!/bin/sh\n"), "COMPLETED")
    assert cluster.job(job) == before
    assert before.nodes <= cluster.tasks()
    assert "slurm.conf does not have r01n18" in topology(cluster, "rollback").stderr


def test_a_rejected_file_or_a_kill_leaves_a_working_controller(small):
    job = small.start("-N2")
    small.write("/tmp/faulty.py", Path(__file__).with_name("faulty_apply.py").read_text())

    def faulty(faults, verb="apply"):
        return small.attempt("python3", "/tmp/faulty.py", faults, "topology", verb, root=True)

    old = small.read(CONF)
    rename_rack(small, "new")
    done = faulty("junk")
    assert (done.returncode, "the controller runs as before" in done.stderr) == (1, True)
    assert (small.read(CONF), blocks(small)[0][0]) == (old, "r01")

    # Killed with the rejected file in place, and then the controller is restarted on it.
    assert faulty("junk,3").returncode == -9
    small.lab.service("slurmctld", "stop")
    rename_rack(small, "r01")
    line = small.lab.command(["slurm-nvl", "topology", "apply"], root=True)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as run:
        assert "undid an interrupted change" in run.stderr.readline()
        small.lab.service("slurmctld", "start")
    assert small.read(CONF) == old

    for step in range(1, 10):
        rename_rack(small, f"name{step}")
        killed = faulty(str(step)).returncode == -9
        small.lab.service("slurmctld", "restart")
        assert topology(small, "apply").returncode == 0
        assert (blocks(small)[0][0], topology(small, "diff").returncode) == (f"name{step}", 0)
        if not killed:
            break
    assert step == 5  # the backup, the file, the reconfigure and the commit
    assert faulty("4", "rollback").returncode == -9
    for name in ("name3", "name2", "name1", "r01"):
        assert (topology(small, "rollback").returncode, blocks(small)[0][0]) == (0, name)
    assert "no earlier topology" in topology(small, "rollback").stderr
    assert (small.read(CONF), small.job(job).state, small.job(job).restarts) == (old, "RUNNING", 0)


def test_guards_and_turns(small):
    old = small.read(CONF)
    for text, said in (("", "lists no nodes"), ("r01n[01-09],r01", "9 of the 18 nodes")):
        small.write("/tmp/few.csv", f"node,rack\n{text}")
        done = topology(small, "apply", "/tmp/few.csv")
        assert (done.returncode, said in done.stderr, small.read(CONF)) == (1, True, old)
    done = topology(small, "apply", "/tmp/few.csv", "--force")
    assert (done.returncode, "r01n[10-18] is in no block" in done.stderr) == (0, True)
    assert blocks(small) == [("r01", names("r01n[01-09]"))]

    line = small.lab.command(["slurm-nvl", "topology", "apply"], root=True)
    runs = [subprocess.Popen(line, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [run.communicate()[0] for run in runs].count("No change.\n") == 2
    assert (reconfigures(small), small.read(CONF)) == (2, old)

    # The controller reads another folder, so it reconfigures without the change.
    rename_rack(small, "new")
    small.run("cp", "-a", "/etc/slurm", "/tmp/copy", root=True)
    done = topology(small, "apply", "--slurm-dir=/tmp/copy")
    assert (done.returncode, "has other blocks than the file" in done.stderr) == (1, True)
    assert small.read("/tmp/copy/topology.conf") == old

    small.write(CONF, "junk")
    assert topology(small, "diff").returncode == 1
    assert (topology(small, "apply").returncode, blocks(small)[0][0]) == (0, "new")


@pytest.mark.both_releases
def test_yaml_and_larger_blocks(cluster, release):
    rows = "node,rack,group\nr01n[01-18],r01,a\nr02n[01-18],r02,b\nr03n[01-18],r03,b\n"
    cluster.write(INVENTORY, rows)
    done = topology(cluster, "apply", "--block-sizes=18,36", "--format=yaml")
    if release == "24.11":
        assert (done.returncode, "from 25.05 on" in done.stderr) == (1, True)
        assert "takes no empty block" in topology(cluster, "apply", "--block-sizes=18,36").stderr
        assert "Nodes=r01n[01-18],r02n[01-18] BlockSize=36" in cluster.admin("show", "topo")
        return
    assert [name for name, _ in blocks(cluster)] == ["r01", "nvl-gap-1", "r02", "r03"]
    job = cluster.start("--nvl-off", "-N20", using="nvl-sbatch")
    assert list(by_rack(cluster.job(job).nodes)) == ["r02", "r03"]
    assert "shadows topology.conf" in topology(cluster, "apply", "--format=conf").stderr
    edit(cluster, "/etc/slurm/topology.yaml", lambda text: text + "- topology: f\n  flat: true\n")
    cluster.write(INVENTORY, rows.replace(",r01,", ",new,"))
    assert (topology(cluster, "apply").returncode, "new" in dict(blocks(cluster))) == (0, True)
    assert "flat: true" in cluster.read("/etc/slurm/topology.yaml")
    assert [topology(cluster, "rollback").returncode for _ in range(2)] == [0, 0]
    assert [name for name, _ in blocks(cluster)] == ["r01", "r02", "r03"]
    assert "topology.yaml" not in cluster.run("ls", "/etc/slurm").split()


def test_discovery(cluster):
    job = cluster.start("-N16")
    before = blocks(cluster)
    done = topology(cluster, "discover", "--apply")
    assert (done.returncode, done.stdout) == (0, "No change.\n"), done.stderr

    cluster.run("sh", "-c", "cd /var/lib/gpus; rm r02n03.xml; : >r02n04.xml", root=True)
    cluster.lab.fail("r01n18", "crash")
    done = topology(cluster, "discover", "--apply", "--timeout=20")
    assert (done.returncode, done.stdout, reconfigures(cluster)) == (1, "No change.\n", 0)
    assert re.findall(r" (r\w+): .*kept where", done.stderr) == ["r01n18", "r02n03", "r02n04"]

    swap = "cd /var/lib/gpus; mv r01n01.xml x; mv r02n01.xml r01n01.xml; mv x r02n01.xml"
    cluster.run("sh", "-c", swap, root=True)
    few = "--nodes=r01n[01-03],r02n[01-02,05]"
    done = topology(cluster, "discover", few, "--apply")
    assert "r01n01: listed in r01, but on the NVLink fabric of r02" in done.stderr
    assert (done.returncode, blocks(cluster)) == (1, before)
    topology(cluster, "discover", few, "-o", "/tmp/found.yaml")
    assert topology(cluster, "apply", "/tmp/found.yaml").returncode == 0
    assert dict(blocks(cluster))["r02"] == names("r01n01,r02n[02-18]")

    done = topology(cluster, "discover", "--remote-shell=false {node}", "--apply")
    assert (done.returncode, "no node named its NVLink domain" in done.stderr) == (1, True)
    assert (cluster.job(job).state, cluster.job(job).restarts) == ("RUNNING", 0)
