"""init, uninstall, and the files that a site gets."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from examples import FOLDER
from pages import ROOT
from slurm_nvl.config import load_config
from slurm_nvl.lab import container, layout, roots
from slurm_nvl.model.errors import FileError, SlurmError
from slurm_nvl.model.settings import Config
from slurm_nvl.site import conf_block, generated, hooks
from slurm_nvl.site.earlier_topology import misfit
from slurm_nvl.site.install import install
from slurm_nvl.site.uninstall import Removal
from slurm_nvl.slurm.conf import read_slurm_conf
from slurm_nvl.topology.store import TopologyFile
from snapshots import snapshot

RACKS = FOLDER / "three-racks.csv"


def make(changes):
    for change in changes:
        change.make()


@pytest.mark.parametrize(
    "text",
    [
        b"ClusterName=a",
        b"# caf\xe9\r\nschedulerparameters = bf_continue\r\nTopologyPlugin=topology/tree\r\n\r\n",
        b"SchedulerParameters=bf_continue,\\\n  defer\nJobSubmitPlugins=require_timelimit # x\n",
        b"SchedulerParameters=batch_sched_delay=0\nJobSubmitPlugins=job_submit/lua\nEpilog=/e\n",
    ],
)
def test_slurm_conf_comes_back_to_the_byte(tmp_path, text):
    (tmp_path / "slurm.conf").write_bytes(text)
    before, lines = read_slurm_conf(tmp_path).settings, generated.conf_lines(tmp_path)
    make(conf_block.adding(tmp_path, lines))
    after = read_slurm_conf(tmp_path).settings
    assert (after["topologyplugin"], after["jobsubmitplugins"].count("lua")) == (
        "topology/block",
        1,
    )
    assert after["schedulerparameters"].count("batch_sched_delay") == 1
    for key in ("schedulerparameters", "jobsubmitplugins"):
        assert after[key].startswith(before.get(key, ""))
    assert conf_block.adding(tmp_path, lines) == []
    make(conf_block.removing(tmp_path))
    assert (tmp_path / "slurm.conf").read_bytes() == text


def test_the_sites_later_lines_are_kept(tmp_path):
    conf = tmp_path / "slurm.conf"
    conf.write_text("A=1")
    make(conf_block.adding(tmp_path, generated.conf_lines(tmp_path)))
    conf.write_text(conf.read_text() + "B=2\n")
    make(conf_block.removing(tmp_path))
    assert conf.read_text() == "A=1\nB=2\n"
    make(conf_block.adding(tmp_path, generated.conf_lines(tmp_path)))
    conf.write_text(conf.read_text().replace("JobFileAppend=1", "C=3"))
    make(conf_block.removing(tmp_path))
    assert conf.read_text().split() == ["A=1", "B=2", "C=3"]


class Reconfigured:
    """A controller that has the site's own settings."""

    def snapshot(self):
        return snapshot(spares="")

    def settings(self):
        return {}

    def setting(self, name):
        return ""


def test_a_tree_topology_comes_back_and_the_config_is_kept(tmp_path):
    folder, state = tmp_path / "slurm", tmp_path / "state"
    folder.mkdir()
    files = {
        "slurm.conf": "TopologyPlugin=topology/tree\n",
        "topology.conf": "SwitchName=s Nodes=a\n",
    }
    for name, text in {**files, "nvl.yaml": f"daemon: {{state_dir: {state}}}"}.items():
        (folder / name).write_text(text)
    config = folder / "nvl.yaml"
    lines = install([RACKS], folder, (26, 5, 0), config).conf_lines
    removal = Removal(folder, load_config(config), config, Reconfigured(), keep_topology=False)
    (folder / "slurm.conf").write_text("\n".join(lines))
    with pytest.raises(FileError, match=r"slurm\.conf:4: this line runs a script of ours"):
        removal.run(False, lambda *_: True)
    (folder / "slurm.conf").write_text(lines[0])
    shown = []
    removal.run(False, lambda changes, _: shown.extend(change.summary for change in changes))
    assert (bool(shown), any(summary.startswith("put") for summary in shown)) == (True, False)
    (folder / "slurm.conf").write_text(files["slurm.conf"])
    install([RACKS], folder, (26, 5, 0), config, edit_conf=True)

    assert [removal.run(False, lambda *_: True)[1] for _ in range(2)] == [False, True]

    assert {path.name: path.read_text() for path in folder.iterdir()} == files
    assert load_config(state / "nvl.yaml").daemon.state_dir == str(state)


def command(tmp_path, version, *words, **streams):
    """With a stand-in for sinfo, which only says its version."""
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho slurm {version}\n")
    (tmp_path / "sinfo").chmod(0o755)
    line = [sys.executable, "-m", "slurm_nvl", *map(str, words)]
    variables = os.environ | {"PATH": str(tmp_path), "SLURM_NVL_CONFIG": ""}
    return subprocess.run(line, env=variables, text=True, **streams or {"capture_output": True})


@pytest.mark.parametrize(
    "words", [["init", "--inventory", RACKS], ["doctor"], ["daemon", "--once"]]
)
def test_an_older_slurm_is_refused(tmp_path, words):
    done = command(tmp_path, "22.05.8", *words)
    assert done.returncode == 1
    assert "needs Slurm 24.11 or later, and this is 22.5.8" in done.stdout + done.stderr


def test_on_a_terminal_init_asks_first(tmp_path):
    (folder := tmp_path / "slurm").mkdir()
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    words = "init", "--inventory", RACKS, "--slurm-dir", folder
    done = command(tmp_path, "26.05.1", *words, stdin=theirs, stderr=theirs, stdout=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert f"add {folder}/topology.conf" in terminal.read(4096).decode()
    assert (done.returncode, list(folder.iterdir())) == (1, [])


def test_the_docker_files_match_the_lab():
    text = (ROOT / "docker" / "Dockerfile").read_text()
    assert container.recipe(roots.packages()) in text
    assert yaml.safe_load(text.partition("ENTRYPOINT")[2].splitlines()[0]) == layout.BOOT
    service = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]["lab"]
    given = [service[key] for key in ("cap_add", "security_opt", "devices")]
    assert given == [container.CAPABILITIES, container.SECURITY, container.DEVICES]


@pytest.mark.parametrize("added_by", ["init", "the administrator, in its place", "nobody"])
def test_the_sites_task_epilog_stays_chained_however_often_init_runs(tmp_path, added_by):
    conf, ours = tmp_path / "slurm.conf", tmp_path / "nvl-task-epilog.sh"
    conf.write_text('TaskEpilog="/opt/site\'s hooks/end.sh"\n')
    for _ in range(2):
        make(generated.changes(tmp_path, Config(), tmp_path, read_slurm_conf(tmp_path), (24, 11)))
        if added_by == "init":
            make(conf_block.adding(tmp_path, generated.conf_lines(tmp_path)))
        elif added_by != "nobody":
            conf.write_text(f"TaskEpilog={ours}\n")
        assert hooks.chained_by(ours.read_text()) == "/opt/site's hooks/end.sh"
    conf.write_text("")
    assert generated.sites_task_epilog(tmp_path) == ""


def test_a_configless_sites_nodes_get_the_same_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_NVL_CONFIG")
    text = f"# caf\u00e9 \\\r\nrack: {{spares: 1}}\r\ndaemon:\r\n  state_dir: {tmp_path}/state"
    (tmp_path / "nvl.yaml").write_bytes(text.encode("utf-16"))
    (tmp_path / "slurm.conf").write_text("SlurmctldParameters=Enable_Configless\n")
    install([RACKS], tmp_path, (24, 11, 5), None, edit_conf=True)
    wanted, conf = load_config(tmp_path / "nvl.yaml"), (tmp_path / "slurm.conf").read_text()
    assert "\nEpilog=nvl-epilog-node.sh\n" in conf
    assert conf_block.missing(tmp_path, generated.conf_lines(tmp_path, shipped=True)) == []
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "nvl.yaml").unlink()
    assert load_config() == wanted != Config()


def test_a_site_may_say_that_its_nodes_are_not_configless(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_NVL_CONFIG")
    config = f"site: {{configless: no}}\ndaemon: {{state_dir: {tmp_path}/state}}"
    (tmp_path / "nvl.yaml").write_text(config)
    (tmp_path / "slurm.conf").write_text("SlurmctldParameters=enable_configless\n")
    done = install([RACKS], tmp_path, (24, 11, 5), None)
    assert f"Epilog={tmp_path}/nvl-epilog-node.sh" in done.missing_lines


def test_a_task_epilog_that_slurm_would_stop_sending_is_refused(tmp_path):
    conf = "SlurmctldParameters=enable_configless\nTaskEpilog=end.sh\n"
    (tmp_path / "slurm.conf").write_text(conf)
    with pytest.raises(FileError, match="put the script on every node"):
        install([RACKS], tmp_path, (26, 5, 0), None, edit_conf=True)
    assert [path.name for path in tmp_path.iterdir()] == ["slurm.conf"]


@pytest.mark.parametrize(
    ("earlier", "said"),
    [
        ("SwitchName=s Nodes=a[1-2]", ""),
        ("SwitchName=s Nodes=a1", "lacks a2"),
        ("BlockName=a Nodes=a[1-3]", "names a3, which slurm.conf does not"),
    ],
)
def test_whether_an_earlier_topology_still_fits(tmp_path, earlier, said):
    (backup := tmp_path / "topology.conf.1.bak").write_text(earlier)
    (ours := tmp_path / "topology.conf").write_text("BlockName=a Nodes=a[1-2]")
    assert misfit(backup, TopologyFile(ours), {"a1", "a2"}) == said


EXAMPLES = Path(__file__).parents[3] / "topology"


def test_init_keeps_the_sites_files_and_can_be_repeated(tmp_path):
    config = tmp_path / "nvl.yaml"
    config.write_text(f"daemon: {{state_dir: {tmp_path}/state}}")
    (tmp_path / "job_submit.lua").write_text("-- the site's")
    (tmp_path / "topology.conf").write_text("# the site's")

    def init(version):
        return install([EXAMPLES / "three-racks.csv"], tmp_path, version, config)

    with pytest.raises(SlurmError, match="or later"):
        init((23, 11, 4))
    assert "JobSubmitPlugins=lua" in init((26, 5, 5)).conf_lines
    assert '["sets_segment"] = true' in (tmp_path / "job_submit.lua").read_text()
    assert init((26, 5, 5)).messages == []
    init((24, 11, 5))
    assert '["sets_segment"] = false' in (tmp_path / "job_submit.lua").read_text()
    assert (tmp_path / "job_submit.site.lua").read_text() == "-- the site's"
    assert "job_submit.site.lua" in (tmp_path / "job_submit.lua").read_text()
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ["# the site's"]
