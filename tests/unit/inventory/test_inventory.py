"""Every form of inventory, as people and programs save it. All data here is synthetic."""

import json
from pathlib import Path

import pytest
import yaml

from slurm_nvl.inventory import read_inventory
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.settings import TopologySettings

SAMPLES = Path(__file__).parents[4] / "shared" / "samples"
TWO_RACKS = (Rack("r1", ("n1", "n2")), Rack("r2", ("n10",)))
A, B, ZERO = (f"{n}0000000-0000-0000-0000-00000000000{n}" for n in "ab0")
RULE = "-" * 15 + "\n"
FABRIC = {"n1": A, "n2": A, "n10": B}


@pytest.fixture
def read(tmp_path):
    def run(*contents, **settings):
        files = contents[0] if isinstance(contents[0], dict) else dict(enumerate(contents))
        paths = [tmp_path / str(name) for name in files]
        for path, data in zip(paths, files.values(), strict=True):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_inventory(paths, 18, TopologySettings(**settings))

    return run


def members(inventory):
    return [rack.nodes for rack in inventory.racks]


def text(uuid, clique=32766, state="Completed"):
    gpu = f"GPU 0\n    Fabric\n        State   : {state}\n        Status  : Success\n"
    gpu += f"        CliqueId    : {clique}\n        ClusterUUID : {uuid}\n"
    return "\n=====NVSMI LOG=====\nTimestamp  : 10:00:00\n" + gpu * 2


def xml(uuid, clique=32766):
    gpu = f"<gpu>\n<fabric>\n<state>Completed</state>\n<cliqueId>{clique}</cliqueId>\n"
    return f"<nvidia_smi_log>\n{gpu}<clusterUuid>{uuid}</clusterUuid>\n</fabric>\n</gpu>\n"


def prefixed(outputs):
    """With the nodes' lines interleaved, as they arrive."""
    lines = [
        (number, f"{node}: {line}\n")
        for node, output in outputs.items()
        for number, line in enumerate(output.splitlines())
    ]
    return "".join(line for _, line in sorted(lines))


def kubernetes(fabric):
    labels = {node: {"nvidia.com/gpu.clique": f"{uuid}.32766"} for node, uuid in fabric.items()}
    items = [{"metadata": {"name": node, "labels": labels[node]}} for node in fabric]
    return {"apiVersion": "v1", "items": items}


@pytest.mark.parametrize(
    "data",
    [
        b"node,rack\nn1,r1\nn2,r1\nn10,r2\n",
        "Rack;Host Name\r\nr2;n10\r\n;\r\n r1 ; n2\r\nr1;n1".encode("utf-8-sig"),
        "Hall A\nnode\track\tnote\nn[1-2]\tr1\té\nn10\tr2\n".encode("utf-16"),
        b"node,rack,domain,group\nn1,r1,example.com,x\nn2,r1,example.com,y\nn10,r2,example.com,\n",
        b"Name,Rack,Role\nn1,r1,GPU\nsw,r1,NVSwitch\nn2,r1,Compute\npdu,,PDU\nn10,r2,GPU\n",
        b"node,cabinet,NVLink domain\nn1,c1,r1\nn2,c2,r1\nn10,r2,\n",
        b"racks:\n- {name: r2, nodes: n10}\n- name: r1\n  nodes: [n2, n1]\n",
        b"racks:\n- {name: c, nodes: n1, nvlink_domain: r1}\n- {name: r1, nodes: n2}\n"
        b"- {name: r2, nodes: n10}",
        b'{\n\t"racks": [{"name": "r1", "nodes": ["n1", "n2"]}, {"name": "r2", "nodes": "n10"}]}',
        b'blockname=r1 NODES="n[1-2]" # note\nBlockName=r2 \\\n  Nodes=n10\n',
        b"- topology: t\n  flat: true\n- topology: b\n  block:\n    blocks:\n"
        b"    - {block: r1, nodes: 'n[1-2]'}\n    - {block: r2, nodes: n10}\n",
    ],
)
def test_named_racks_read_the_same(read, data):
    assert read(data).racks == TWO_RACKS


@pytest.mark.parametrize(
    "files",
    [
        {f"{node}.xml": xml(uuid) for node, uuid in FABRIC.items()},
        {f"nvidia-smi-{node}.txt": text(uuid.upper()) for node, uuid in FABRIC.items()},
        {f"{node}/nvidia-smi.xml": xml(uuid).encode("utf-16") for node, uuid in FABRIC.items()},
        {"all": prefixed({node: text(uuid) for node, uuid in FABRIC.items()})},
        {"all": prefixed({node: xml(uuid) for node, uuid in FABRIC.items()})},
        {
            "all": "".join(
                f"{n}: ClusterUUID : {u}\n{n}: CliqueId : 32766\n" for n, u in FABRIC.items()
            )
        },
        {"all": f"{RULE}n[1-2] (2)\n{RULE}{text(A)}{RULE}n10\n{RULE}{xml(B)}"},
        {"all": json.dumps(kubernetes(FABRIC))},
        {"all": yaml.dump(kubernetes(FABRIC))},
        {
            "all": "NAME  STATUS  GPU.CLIQUE\n"
            + "".join(f"{n} Ready {u}.32766\n" for n, u in FABRIC.items())
        },
    ],
)
def test_every_record_of_the_fabric_reads_the_same(read, files):
    assert read(files).racks == read(json.dumps(kubernetes(FABRIC))).racks
    assert members(read(files)) == [("n1", "n2"), ("n10",)]


def test_a_tables_title_does_not_make_it_another_form(read):
    assert read({"a.csv": "Racks: hall A\nnode,rack\nn[1-2],r1\nn10,r2"}).racks == TWO_RACKS


def test_a_domain_is_the_uuid_with_the_clique(read):
    dump = prefixed({"n1": text(A, 1), "n2": text(A, 2), "n3": text(B, 1)})
    assert members(read(dump)) == [("n1",), ("n2",), ("n3",)]


def test_nodes_without_a_fabric_are_in_no_rack(read, tmp_path):
    outputs = {"n1": text(A), "n2": text(ZERO), "n3": text(A, 0, "In Progress"), "n4": text("N/A")}
    found = read(prefixed(outputs) + "pdsh@head: n5: ssh exited with exit code 255\n")
    assert (members(found), sorted(found.unplaced)) == ([("n1",)], ["n2", "n3", "n4", "n5"])
    read({"dumps/n1.xml": xml(A), "dumps/n2.xml": ""})
    assert list(read_inventory([tmp_path / "dumps"]).unplaced) == ["n2"]


@pytest.mark.skipif(not SAMPLES.exists(), reason="the public samples are not beside the checkout")
def test_public_samples():
    names = ("real-gb200", "real-h100", "mock-gb200-lost")
    found = read_inventory([SAMPLES / f"{name}.xml" for name in names])
    assert members(found) == [("mock-gb200-lost",), ("real-gb200",)]
    assert found.unplaced == {"real-h100": "in no NVLink domain"}


def test_clouds(read, tmp_path):
    (tmp_path / "names").write_text("Instance ID;Node\ni-1;n1\ni-2;n2\ni-3;n3\n")
    aws = [{"InstanceId": f"i-{n}", "NetworkNodes": ["a"], "CapacityBlockId": "cb"} for n in (1, 2)]
    pages = json.dumps({"Instances": aws[:1], "NextToken": "t"})
    assert "one page of a longer list" in read(pages).notes[0]
    pages += json.dumps({"Instances": [aws[1], {"InstanceId": "i-3", "NetworkNodes": ["a"]}]})
    found = read(pages, names=str(tmp_path / "names"))
    assert (members(found), list(found.unplaced), found.notes) == ([("n1", "n2")], ["n3"], ())

    def instance(name, machine, block):
        host = {"physicalHostTopology": {"cluster": "c", "block": block, "subblock": "s"}}
        return {"name": name, "machineType": f"zones/z/{machine}", "resourceStatus": host}

    google = [instance("n1", "a4x-4g", "b1"), instance("n2", "a4x-4g", "b2")]
    found = read(json.dumps({"items": [*google, instance("n3", "a3-8g", "b1")]}))
    assert (members(found), list(found.unplaced)) == ([("n1",), ("n2",)], ["n3"])

    hosts = [{"instanceId": name, "gpuMemoryFabricId": "f"} for name in ("o1", None, "o2")]
    assert members(read(json.dumps({"items": hosts}))) == [("o1", "o2")]


def test_short_names(read):
    assert members(read("node,rack\nn1.example.com,r\n", short_names=True)) == [("n1",)]
    with pytest.raises(FileError, match=r":3: n1\.b has no short name of its own"):
        read("node,rack\nn1.a,r\nn1.b,r\n", short_names=True)


def test_netbox_rack_names_are_unique_only_within_a_site(read):
    table = "Name,Site,Rack,Role\nn1,East,Rack 1,GPU\nn2,West,Rack 1,GPU\n"
    with pytest.raises(FileError, match=":3: rack 'Rack 1' is at another site"):
        read(table)
    found = read(table, where={"site": "west"})
    assert found.racks == (Rack("Rack-1", ("n2",)),)
    assert "rack 'Rack 1' is block Rack-1" in found.notes[0]
    with pytest.raises(FileError, match="did you mean 'Site'"):
        read(table, where={"sit": "west"})


def test_the_fabric_fills_in_a_table_and_contradictions_name_both(read):
    fabric = json.dumps(kubernetes(FABRIC))
    assert read(fabric, "node,rack\nn1,r1\nn10,r2\n").racks == TWO_RACKS
    swapped = prefixed({"n1": text(A), "n2": text(B), "n3": text(A), "n4": text(B), "n5": text(B)})
    with pytest.raises(FileError, match=r"1:\d+: node n2 is in rack r1 at .*0:2, .* of rack r2"):
        read("node,rack\nn[1-3],r1\nn[4-5],r2\n", swapped)
    with pytest.raises(FileError, match=r"node n2 is in another NVLink domain at .*/0"):
        read(fabric, swapped)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(40)
)
MANY = "node,rack\n" + "n[1-18],r1\n" * 30_000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no inventory found"),
        ("node,rack\n", "lists no nodes"),
        ("node,rack\nn1,\n", ":2: this row"),
        ("node,rack\nn1,r1\nn1,r2\n", ":3: node n1 is in rack r2 here and in rack r1 at .*:2"),
        ("node,rack\nn1,r1\nn2,R1\n", ":3: rack R1 is spelled r1"),
        ("node,rack\nn1,r 1\nn2,r-1\n", ":3: rack 'r-1' is also spelled 'r 1'"),
        ("node,rack\ntray 1,r1\n", "has a space"),
        (f"node,rack\nn{10**20},r1\n", "a number too long for Slurm"),
        ("node,rack,nvlink_domain\nn1,r1,d\nn2,r1,\n", ":3: only some rows of rack 'r1'"),
        ("node,rack\nn[1-19],r1\n", ":2: rack r1 has more than 18"),
        ("node,rack\nn[1-999999999],r1\n", ":2: .* more than 65,536"),
        pytest.param(MANY, "over 500,000 nodes", id="many"),
        ('node,rack\nn1,"r1\nBlockName=x"\n', "cannot name a Slurm block"),
        ('node,rack\n"n1\nBlockSizes=1",r1\n', "is not a node name"),
        ('racks:\n- {name: "r\\nBlockName=x", nodes: n1}', "cannot name a Slurm block"),
        ("racks:\n- name: r1\n  node: n1\n", ":3: unknown key 'node'.*'nodes'"),
        ("racks:\n- name: r1\n  name: r2\n", ":3: 'name' is given twice"),
        ("racks: &a [*a]", "alias of itself"),
        pytest.param(BOMB + "racks: *a40", "more than 1,000,000 values", id="aliases"),
        ("block_sizes: [18, 54]\nracks: []", ":1: '18,54' are not block sizes"),
        ("BlockName=a Nodes=n1\nBlockName=a Nodes=n2\n", ":2: block 'a' is also at"),
        ("BlockName=a Node=n1\n", ":1: this line is not"),
        ("SwitchName=s Nodes=n1\n", ":1: a tree of switches"),
        ("BlockName=a Nodes=n1\nInclude 0\n", ":2: files include each other"),
        ('{"items": [\n{"metadata"', ":2: this is not valid JSON"),
        ('{"items": [], "items": [1]}', "'items' is given twice"),
        ('{"hello": 1}', "lists no racks or nodes"),
        pytest.param("[" * 100_000, "nested too deeply|no inventory", id="deep"),
        (text(A) + text(B), "GPUs of '0' are in different NVLink domains"),
        (text(ZERO), r"no node is in a rack \(in no NVLink domain\)"),
    ],
)
def test_bad_inventory_is_named_with_its_place(read, data, message):
    with pytest.raises(FileError, match=message):
        read(data)


def test_yaml_does_not_reinterpret_names(read):
    assert read("racks:\n- {name: 010, nodes: no}\n").racks == (Rack("010", ("no",)),)
    assert read('{"racks": [{"name": 1.10, "nodes": 1e3}]}').racks == (Rack("1.10", ("1e3",)),)
