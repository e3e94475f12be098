"""Inventories as other tools really write them. All data here is synthetic."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from slurm_nvl.cli.main import cli
from slurm_nvl.inventory import read_inventory
from slurm_nvl.model.errors import FileError, TopologyError
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.settings import Config, TopologySettings
from slurm_nvl.topology.layout import propose, remarks_on
from slurm_nvl.topology.lint import Level
from slurm_nvl.topology.parse import parse_conf, parse_yaml

CASES = Path(__file__).parents[1] / "input_cases"
A, B = (f"{n}0000000-0000-0000-0000-00000000000{n}.7" for n in "ab")


def summary(path, **settings):
    """The racks by name, or by number if the source names none, and all that was said."""
    found = read_inventory([path], 18, TopologySettings(**settings))
    racks = {r.name if r.named else n: fold(r.nodes) for n, r in enumerate(found.racks)}
    return racks, "\n".join(remarks_on(found))


@pytest.fixture
def read(tmp_path):
    def run(text, **settings):
        (tmp_path / "f").write_text(text)
        return summary(tmp_path / "f", **settings)

    return run


def aws(**blocks):
    records = [
        {"InstanceId": f"i-{name}", "NetworkNodes": ["nn"], "CapacityBlockId": block}
        for name, block in blocks.items()
    ]
    return json.dumps({"Instances": records})


def topologies(default=None, **named):
    return yaml.dump(
        [
            {
                "topology": name,
                "cluster_default": name == default,
                "block": {"blocks": [{"block": b, "nodes": nodes} for b, nodes in blocks.items()]},
            }
            for name, blocks in named.items()
        ]
    )


@pytest.mark.parametrize(
    ("name", "racks", "said"),
    [
        ("aws-block-id-is-the-word-null.json", {0: "i-0a[01-02]"}, "i-0b[01-02]: in no Ultra"),
        ("one-block-topology-per-partition.yaml", {"r1": "a[01-18]", "r2": "b[01-18]"}, ""),
        ("netbox-other-equipment.csv", {"A1": "tray[01-16]"}, "1 'KVM', 1 'Cooling'"),
        ("catch-all-block.conf", {"rack-a": "gpu-[0-17]"}, "'unknown', which is no rack"),
        ("clique-table-with-own-headings.txt", {0: "tray-[1-2]"}, ""),
    ],
)
def test_the_reported_files(name, racks, said):
    found, remarks = summary(CASES / name)
    assert found == racks
    assert said in remarks if said else not remarks


def test_a_word_for_nothing_is_no_domain(read):
    racks, said = read(aws(a="cb-1", b="None", c="NULL"))
    assert racks == {0: "i-a"}
    assert "i-b,i-c: in no UltraServer" in said
    hosts = [("o1", "f"), ("o2", "null"), (None, "f")]
    racks, said = read(json.dumps([{"instanceId": i, "gpuMemoryFabricId": f} for i, f in hosts]))
    assert racks == {0: "o1"}
    assert "o2: in no GPU memory fabric" in said
    assert "run no instance: 1" in said
    table = "node,rack,nvlink_domain\nn1,r1,N/A\nn2,r2,N/A\n"
    assert read(table) == ({"r1": "n1", "r2": "n2"}, "")


@pytest.mark.parametrize(
    "text",
    [
        "BlockName=r1 Nodes=n1\nBlockName=ib0.unknown Nodes=c[1-40]\n",
        topologies(t={"unassigned": "c[1-40]", "r1": "n1"}),
        "node,rack\nn1,r1\nc[1-40],N/A\n",
    ],
)
def test_a_catch_all_is_no_rack_whatever_its_size(read, text):
    racks, said = read(text)
    assert racks == {"r1": "n1"}
    assert said.startswith("c[1-40]: listed under")


def test_taking_out_an_installed_catch_all_needs_force():
    path = CASES / "catch-all-block.conf"
    installed = parse_conf(path, path.read_text())
    made, findings = propose(read_inventory([path]), Config(), installed=installed)
    assert ([block.name for block in made.blocks], made.sizes) == (["rack-a"], (18,))
    (risk,) = (finding.text for finding in findings if finding.level is Level.RISK)
    assert risk.startswith("6 of the 24 nodes now in blocks")


def test_an_installed_file_is_read_as_slurm_reads_it():
    assert parse_conf(Path("t"), "BlockName=unknown Nodes=n1").homes == {"n1": "unknown"}
    two = topologies("b", a={"r1": "n1"}, b={"r2": "n2"})
    assert parse_yaml(Path("t"), two).homes == {"n2": "r2"}


@pytest.mark.parametrize(
    ("other", "racks", "said"),
    [
        ({"r3": "c1"}, {"r3": "c1"}, ""),
        ({"same-rack": "a[1-2]", "part": "b1"}, {}, ""),
        ({"r1": "a[2-3]"}, {"r1": "a[1-3]"}, ""),
        ({"r1": "c1"}, {"serve-r1": "c1"}, "is called serve-r1"),
        ({"pod": "a[1-2],b[1-2],c1"}, {}, "c1: only in a block that overlaps others"),
    ],
)
@pytest.mark.parametrize("default", ["train", None])
def test_a_further_topology_adds_its_racks(read, other, racks, said, default):
    named = {"train": {"r1": "a[1-2]", "r2": "b[1-2]"}, "serve": other}
    order = reversed(named) if default else named
    found, remarks = read(topologies(default, **{name: named[name] for name in order}))
    assert found == named["train"] | racks
    assert said in remarks if said else not remarks


def test_every_role_is_named_and_labels_are_no_host_names(read):
    rows = ["n1,r1,Server", "n2,r1,Liquid Cooling Compute", "x1,r1,Widget", "Door 1,r1,RDHx"]
    rows += ["Leak rope A,r1,Detector", ",r1,Filler", "nas,,Appliance"]
    racks, said = read("\n".join(["Name,Rack,Role", *rows]))
    assert racks == {"r1": "n[1-2],x1"}
    assert "left out by their role: 1 'RDHx'" in said
    assert "'Leak rope A' (Detector), '' (Filler), 'nas' (Appliance)" in said
    assert "taken for nodes, by their role: 1 'Server', 1 'Liquid Cooling Compute', 1 'Wid" in said


@pytest.mark.parametrize(
    "text",
    [
        f"n1 {A}\nc1 \nn2 {A}\nn3 {B}\n",
        f"c1 Ready <none> 1d v1\nn1 Ready <none> 1d v1 {A}\nn2 NotReady x 1d v1 {A}\nn3 Ready {B}",
        f"$ kubectl get nodes\nDOMAIN NODE\n<none> c1\n{A} n1\n{A} n2\n{B} n3\n",
        f"MACHINE\xa0\xa0NVL\nn1\xa0{A}\nn2 \x1b[1m{A}\x1b[0m\nn3 {B}\nc1 <none>\n",
        f"node,clique\nn1,{A}\nn2,{A}\nn3,{B}\nc1,\n",
        "NAME STATUS LABELS\nc1 Ready a=b\n"
        + "".join(f"n{n} Ready a=,nvidia.com/gpu.clique={c}\n" for n, c in enumerate([A, A, B], 1)),
    ],
)
def test_cliques_in_columns(read, text):
    racks, said = read(text)
    assert racks == {0: "n[1-2]", 1: "n3"}
    assert said.startswith("c1: no NVLink domain")


def test_what_the_table_of_names_lacks_is_named(read, tmp_path):
    names = tmp_path / "names.csv"
    names.write_text("instance,node\ni-a,n1\n")
    expected = {0: "n1"}, f"i-b: not in {names}, so in no block"
    assert read(aws(a="cb-1", b="cb-1"), names=str(names)) == expected
    command = ["topology", "generate", str(tmp_path / "f"), "--names", str(names), "--strict"]
    with pytest.raises(TopologyError, match="i-b: not in"):
        CliRunner().invoke(cli, command, catch_exceptions=False)
    racks, said = read("node,rack\ni-a,r1\nold2,r1\n", names=str(names))
    assert (racks, said.endswith(f"old2: not in {names}, so not renamed")) == (
        {"r1": "n1,old2"},
        True,
    )
    assert read("node,rack\nn[1-2],r1\n", names=str(names)) == ({"r1": "n[1-2]"}, "")


def test_a_pasted_table_with_a_total_and_a_repeated_column(read):
    racks, said = read("```csv\nnode,rack,Rack\nn1,r1,r1\nTotal,1,1\n```\n")
    assert racks == {"r1": "n1"}
    assert said.endswith("left out line 4, which is a total")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("node,rack,rack\nn1,r1,r1\nn2,r1,r2\n", ":3: two columns are headed 'rack', and differ"),
        ("node,rack\nn1,r1\n#REF!,r1\n", ":3: '#REF!' is a spreadsheet's error"),
        ("node,rack\nn1,r1\nTBD,r1\n", ":3: this row .* has no node"),
        ("Name,Rack,Role\ntray 1,r1,GPU\n", "has a space"),
        ("Name,Rack,Role\nk1,r1,KVM\n", "lists no nodes: left out by their role: 1 'KVM'"),
        (aws(a="**cb-1**"), "is no id from AWS"),
        (f"NAME OLD NEW\nn1 {A} {B}\n", ":2: this row has two NVLink domains"),
        (f"Mar 3 host gfd: label set to {A}\n", "no inventory found"),
        ("// saved today\n" + aws(a="cb-1"), ":1: this is not valid JSON.*remove the comment"),
        (aws(a="cb-1")[:-1] + ",}", "remove the comma"),
    ],
)
def test_refusals_name_the_cause(read, text, said):
    with pytest.raises(FileError, match=said):
        read(text)
