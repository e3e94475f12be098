"""Installing on sites that keep Slurm's files in other ways than the plain lab."""

import json
import re
import shlex
import subprocess

import pytest

from administrator import STATE, findings, follow
from harness.cluster import wait
from harness.story import Story
from pages import blocks
from slurm_nvl.lab.layout import CONFIGLESS_DIR
from slurm_nvl.model.hostlist import fold

SLURM_CONF = "/etc/slurm/slurm.conf"
ON_A_NODE = "srun --quiet --no-allocate -w"
SITE_FILTER = """#!/usr/bin/lua
function slurm_cli_setup_defaults() return slurm.SUCCESS end
function slurm_cli_pre_submit(options) options["comment"] = "the site's" return slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
"""


@pytest.fixture
def configless(boot):
    yield from boot(1, stock=True, site="configless")


def command_of(cluster, service):
    """As systemd or cron would run it, with none of our shell's variables."""
    text = cluster.read(f"{cluster.lab.spec.slurm_dir}/nvl-services/{service}")
    return ["env", "-i", *shlex.split(re.search("/usr/bin/env .*?(?= 2>&1|$)", text, re.M)[0])]


def doctors_word_on_nodes(cluster):
    checks = json.loads(cluster.attempt("slurm-nvl", "doctor", "--json", root=True).stdout)
    return next((c["status"], c["found"]) for c in checks["checks"] if c["name"] == "nodes")


@pytest.mark.full_racks
def test_the_guide_on_a_configless_site_whose_slurm_conf_is_elsewhere(configless):
    lab, folder = configless, str(CONFIGLESS_DIR)
    pages = [block.replace("/etc/slurm", folder) for block in blocks("admin/install.md")]
    init, start, _, act, drill, remove = pages

    def runs_a_job_unharmed():
        job = lab.submit("-N4", script="#!/bin/sh\nsrun true\n")
        lab.wait_state(job, "COMPLETED")
        assert (lab.drained(), lab.output(job)) == (set(), "")

    assert lab.run("srun", "find", "/etc/slurm", folder, "-type", "f") == ""
    lab.write(f"{folder}/cli_filter.lua", SITE_FILTER)
    lab.add_to_slurm_conf("CliFilterPlugins=lua")
    before = lab.read(f"{folder}/slurm.conf")
    follow(lab, init)
    runs_a_job_unharmed()
    assert "failure" not in follow(lab, start)
    runs_a_job_unharmed()
    settings = "health: {kernel_log: '/var/log/kernel/{node}'}\nrecovery: {fault_grace: 30}\n"
    settings += f"topology: {{remote_shell: '{ON_A_NODE} {{node}}'}}\n"
    lab.write(f"{folder}/nvl.yaml", lab.read(f"{folder}/nvl.yaml") + settings)
    follow(lab, act)
    assert doctors_word_on_nodes(lab) == ("ok", "18 of 18 have the package and its files")
    lab.wait_for_a_pass()
    assert "restarted because" in " ".join(follow(lab, drill).split())

    # A job that is submitted on a node passes both filters, and the wrapper has the settings.
    job = lab.run(
        "srun", "sbatch", "--parsable", "-N4", "-n4", "--wrap=srun -N4 sleep infinity"
    ).strip()
    victim = max(lab.wait_for_tasks(job).nodes)
    assert (lab.field(job, "Comment"), "segment=4" in lab.job(job).comment) == ("the site's", True)
    grace = "import slurm_nvl; print(slurm_nvl.load_config().recovery.fault_grace)"
    assert lab.run("srun", "env", "-i", "python3", "-c", grace) == "30.0\n"

    # It dies first and is held. The watcher's unit and the daemon's cron entry recover it.
    for service in ("watcher", "daemon"):
        lab.lab.service(service, "stop")
    successor = lab.submit("-N1", f"--dependency=afterany:{job}")
    watch = [*ON_A_NODE.split(), victim, *command_of(lab, "slurm-nvl-watch.service")]
    with subprocess.Popen(lab.lab.command(watch, True), stderr=subprocess.PIPE, text=True) as unit:
        try:
            assert "watching" in unit.stderr.readline()
            lab.die_first(job)
            lab.lab.fail(victim)
            wait("the report", lambda: lab.reported(victim))
        finally:
            unit.kill()
    lab.run("setpriv", "--reuid=slurm", *command_of(lab, "slurm-nvl.cron"), root=True)
    assert victim not in lab.wait_for_tasks(job, restarts=1).nodes
    assert (lab.job(successor).state, lab.drained()) == ("PENDING", {victim})

    follow(lab, remove)
    assert lab.read(f"{folder}/slurm.conf") == before
    assert "nvl" not in lab.run("ls", folder) and lab.attempt("ls", STATE).returncode
    lab.lab.repair(victim)
    runs_a_job_unharmed()


def test_doctor_finds_the_nodes_that_lack_a_hook_or_the_package(small):
    def hide(node, path):
        mount = ("mount", "--no-mtab", "--bind", "/mnt" if "." not in path else "/etc/hosts", path)
        small.run(*ON_A_NODE.split(), node, *mount, root=True)

    hide("r01n02", "/etc/slurm/nvl-epilog-node.sh")
    hide("r01n03", "/opt/slurm-nvl")
    status, found = doctors_word_on_nodes(small)
    assert status == "failure"
    assert "r01n02: /etc/slurm/nvl-epilog-node.sh is not the controller's; r01n03: " in found
    assert found.endswith("cannot run this release of slurm-nvl")
    assert small.attempt("slurm-nvl", "doctor", "--no-nodes", root=True).returncode == 0


def test_doctor_fails_while_our_copy_of_a_list_hides_the_sites_newer_one(small_site):
    site, included = small_site, "/etc/slurm/scheduling.conf"
    assert "files" not in findings(site)
    site.write(included, site.read(included) + "SchedulerParameters=bf_continue\n")
    assert "files" in findings(site)
    site.run("slurm-nvl", "init", root=True)
    site.add_to_slurm_conf()
    assert "files" not in findings(site)
    assert "bf_continue,batch_sched_delay=1" in site.admin("show", "config")


def test_init_again_says_that_no_line_is_missing(small):
    again = small.attempt("slurm-nvl", "init", root=True)
    assert (again.stdout, "slurm.conf has every line" in again.stderr) == ("", True)
    small.run("sed", "-i", "/^JobFileAppend/d", "/etc/slurm/slurm.conf", root=True)
    assert small.run("slurm-nvl", "init", root=True) == "JobFileAppend=1\n"


@pytest.mark.full_racks
def test_a_rack_that_was_added_since_init_stays_after_uninstall(boot):
    for lab in boot(2, stock=True):
        lab.write("/etc/slurm/topology.conf", "BlockName=r01 Nodes=r01n[01-18]\n")
        lab.write("/tmp/racks.csv", "node,rack\nr01n[01-18],r01\nr02n[01-18],r02\n")
        init = ("slurm-nvl", "init", "--edit-slurm-conf", "--inventory", "/tmp/racks.csv")
        lab.run(*init, root=True)
        lab.add_to_slurm_conf()
        said = lab.attempt("slurm-nvl", "uninstall", root=True).stderr
        assert "topology.conf stays as it is" in said and "lacks r02n[01-18]" in said
        lab.add_to_slurm_conf()
        assert "is removed" in lab.run("slurm-nvl", "uninstall", root=True)
        lab.add_to_slurm_conf()
        assert "BlockName=r02" in lab.admin("show", "topology")


TREE_FIRST = """- topology: fabric
  cluster_default: true
  tree:
    switches: [{{switch: s, nodes: "{nodes}"}}]
- topology: racks
  block:
    blocks: [{{block: old, nodes: "{nodes}"}}]
"""


@pytest.mark.parametrize("release", ["26.05"])  # 24.11 has no topology.yaml
def test_a_sites_default_tree_stays_and_its_partitions_blocks_are_used(small):
    small.write("/etc/slurm/topology.yaml", TREE_FIRST.format(nodes=fold(small.lab.spec.nodes)))
    small.run("sed", "-i", "/^PartitionName=gpu/s/$/ Topology=racks/", SLURM_CONF, root=True)
    small.add_to_slurm_conf("PartitionName=other Nodes=ALL")
    small.run("slurm-nvl", "topology", "apply", "--format=yaml", root=True)
    assert "SwitchName=s " in small.admin("show", "topology")
    assert "BlockName=r01 " in small.admin("show", "topology", "racks")
    assert "partitions" in findings(small)
    small.configure("partitions: [gpu]")
    assert not {"partitions", "blocks", "topology file"} & set(findings(small))
    assert Story(small, nodes=4).fail(rank=0).kept_racks


def test_slurm_waits_for_the_sites_own_controller_epilog(small):
    waits = "#!/bin/sh\nuntil [ -e /tmp/go ]; do sleep 0.1; done\n"
    small.write("/etc/slurm/site-epilog.sh", waits, "755")
    small.add_to_slurm_conf("EpilogSlurmctld=/etc/slurm/site-epilog.sh")
    job = small.submit("-N2", script="#!/bin/sh\nsrun true\n")
    small.wait_state(job, "COMPLETING")
    wait("the nodes' epilogs", lambda: "completing" not in small.run("sinfo", "-ho%T"))
    assert small.job(job).state == "COMPLETING"
    small.run("touch", "/tmp/go")
    small.wait_state(job, "COMPLETED")


def test_doctor_fails_if_our_controller_hook_stands_beside_the_sites(small):
    small.add_to_slurm_conf("EpilogSlurmctld=/etc/slurm/nvl-epilog-controller.sh\n")
    assert "EpilogSlurmctld" not in findings(small)
    stepmgr = "SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain"
    small.add_to_slurm_conf("EpilogSlurmctld=/bin/true", *stepmgr)
    assert {"EpilogSlurmctld", "stepmgr"} <= findings(small)


def test_a_job_that_slurm_requeues_keeps_its_racks_under_run_in_job(small, release):
    if release < "25.11":  # where no job launches under that flag on nodes that have GRES
        small.write("/etc/slurm/gres.conf", "")
        small.run("sed", "-i", "/^GresTypes/d; s/ Gres=gpu:4//", SLURM_CONF, root=True)
    small.add_to_slurm_conf("PrologFlags=RunInJob")
    assert "files" in findings(small)
    small.configure("{}")
    small.lab.service("daemon", "stop")  # so only the Epilog can keep the rival out
    story = Story(small)
    story.add_rival()
    assert story.fail(order="slurm", cron=True).kept_racks
    assert "step 1.4294967292 no longer waits" in small.read("/var/log/slurm/watcher.out")
