"""Inventories, topology files and the config."""

import subprocess
import sys
from pathlib import Path

import pytest

from slurm_nvl.config import load_config
from slurm_nvl.core.errors import FileError, SlurmError
from slurm_nvl.core.hostlist import expand
from slurm_nvl.core.racks import Inventory, Rack
from slurm_nvl.core.settings import Config, Shape
from slurm_nvl.inventory import read_inventory
from slurm_nvl.site.install import install
from slurm_nvl.topology.render import render_yaml

EXAMPLES = Path(__file__).parents[2] / "topology"
TWO_RACKS = Inventory((Rack("r1", ("n1", "n2")), Rack("r2", ("n10",))))


def command(*arguments):
    line = [sys.executable, "-m", "slurm_nvl", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("form", ["conf", "yaml"])
@pytest.mark.parametrize("source", ["csv", "yaml"])
def test_examples_generate_what_is_stored(source, form):
    done = command("topology", "generate", EXAMPLES / f"three-racks.{source}", "--format", form)
    assert done.stdout == (EXAMPLES / f"three-racks.topology.{form}").read_text()


def test_mistakes_give_a_message_and_a_status_and_lose_nothing(tmp_path):
    inventory, output = tmp_path / "racks.csv", tmp_path / "topology.conf"
    inventory.write_text("node,rack\nn1,r1\nn1,r2\n")
    output.write_text("old")
    done = command("topology", "generate", inventory, "-o", output)
    assert (done.returncode, done.stdout, output.read_text()) == (1, "", "old")
    assert done.stderr.startswith(f"slurm-nvl: {inventory}:3: ")
    assert command("topology", "generate").returncode == 2


@pytest.mark.parametrize(
    "data",
    [
        b"node,rack\nn1,r1\nn2,r1\nn10,r2\n",
        "Rack;Host Name\r\nr2;n10\r\n\r\n r1 ; n2\r\nr1;n1".encode("utf-8-sig"),
        "Hall A\nnode\track\tnote\nn[1-2]\tr1\té\nn10\tr2\n".encode("utf-16"),
        b"racks:\n- {name: r2, nodes: n10}\n- name: r1\n  nodes: [n2, n1]\n",
    ],
)
def test_variations_read_the_same(tmp_path, data):
    (tmp_path / "inventory").write_bytes(data)
    assert read_inventory([tmp_path / "inventory"]) == TWO_RACKS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no inventory found"),
        ("node,rack\n", "lists no nodes"),
        ("node,rack\nn1,\n", ":2: this row"),
        ("node,rack\nn[1-19],r1\n", ":2: rack r1 has more than 18"),
        ("node,rack\nn[1-999999999],r1\n", ":2: .* more than 65,536"),
        ('node,rack\nn1,"r1\nBlockName=x"\n', "cannot name a Slurm block"),
        ("racks:\n- name: r1\n  node: n1\n", ":3: unknown key 'node'.*'nodes'"),
        ("racks:\n- name: r1\n  name: r2\n", ":3: 'name' is given twice"),
    ],
)
def test_bad_inventory_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "inventory").write_text(text)
    with pytest.raises(FileError, match=message):
        read_inventory([tmp_path / "inventory"], 18)


def test_yaml_does_not_reinterpret_names(tmp_path):
    (tmp_path / "racks.yaml").write_text("racks:\n- {name: 010, nodes: no}\n")
    assert read_inventory([tmp_path / "racks.yaml"]).racks == (Rack("010", ("no",)),)


def test_topology_yaml_is_never_a_whole_number_of_pages():
    sizes = {
        len(render_yaml(Inventory((Rack("r", ("n" * length,)),)), 18))
        for length in range(3800, 4000)
    }
    assert {4095, 4097} <= sizes
    assert 4096 not in sizes


def test_hostlist_keeps_padding():
    assert expand("n[08-10],m[9-10]") == ("n08", "n09", "n10", "m9", "m10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rack:\n  spare: 2\n", ":2: unknown key 'spare' in rack: did you mean 'spares'"),
        ("rack: {spares: 18}", "leaves none for jobs"),
        ("rack: {nodes: 1.5}", "use a whole number"),
        ("recovery: {give_up_after: nan}", "from 5 to"),
        ("submit: {partition_modes: {gpu: advice}}", "partition_modes.gpu .* mean 'advise'"),
        ("daemon: {state_dir: here}", "absolute path"),
        ("rack:\n\tnodes: 9\n", ":2: this is not valid YAML"),
    ],
)
def test_bad_config(tmp_path, text, message):
    (tmp_path / "nvl.yaml").write_text(text)
    with pytest.raises(FileError, match=message):
        load_config(tmp_path / "nvl.yaml")


def test_partition_shapes_inherit_from_the_rack(tmp_path):
    (tmp_path / "nvl.yaml").write_text("rack: {spares: 1}\npartitions: {a: , b: {nodes: 9}}")
    assert load_config(tmp_path / "nvl.yaml").partitions == {
        "a": Shape(18, 4, 1),
        "b": Shape(9, 4, 1),
    }


def test_documented_config_is_the_default(tmp_path):
    page = (EXAMPLES.parent / "docs" / "configuration.md").read_text()
    (tmp_path / "nvl.yaml").write_text(page.split("```yaml\n")[1].split("```")[0])
    assert load_config(tmp_path / "nvl.yaml") == Config()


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
