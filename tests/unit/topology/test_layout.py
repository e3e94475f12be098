"""From an inventory to blocks, and from blocks to files and back."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, strategies as st

import examples
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.hostlist import expand, fold, natural
from slurm_nvl.model.racks import Inventory, Rack, Topology
from slurm_nvl.model.settings import Config, TopologySettings
from slurm_nvl.slurm.conf import read_slurm_conf
from slurm_nvl.topology import discover, store
from slurm_nvl.topology.diff import changes
from slurm_nvl.topology.layout import propose
from slurm_nvl.topology.parse import parse_conf, parse_yaml
from slurm_nvl.topology.render import render_conf, render_yaml

OLD, NEW = (24, 11, 5), (26, 5, 5)


def command(*arguments):
    line = [sys.executable, "-m", "slurm_nvl", "topology", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, cwd=examples.FOLDER)


def rack(name, count=18, of=None, **more):
    return Rack(name, expand(f"{of or name}n[01-{count}]"), **more)


def laid_out(racks, version=NEW, installed=(), old_sizes=(18,), known=None, **more):
    inventory, before = Inventory(tuple(racks), **more), Topology(tuple(installed), old_sizes)
    made, findings = propose(inventory, Config(), version, before, known)
    return made, [f"{finding.level.value}: {finding.text}" for finding in findings]


def order(topology):
    return " ".join(block.name if block.nodes else "-" for block in topology.blocks)


@pytest.mark.parametrize("form", ["conf", "yaml"])
@pytest.mark.parametrize(("name", "arguments"), examples.TABLE)
def test_examples_generate_what_is_stored(name, arguments, form):
    done = command("generate", *arguments.split(), "--format", form, "--slurm", "24.11")
    assert done.stdout == (examples.FOLDER / f"generated/{name}.topology.{form}").read_text()


def test_mistakes_give_a_message_and_a_status_and_lose_nothing(tmp_path):
    inventory, output = tmp_path / "racks.csv", tmp_path / "topology.conf"
    inventory.write_text("node,rack\nn1,r1\nn1,r2\n")
    output.write_text("old")
    done = command("generate", inventory, "-o", output)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"slurm-nvl: {inventory}:3: ")
    (tmp_path / "topology.yaml").touch()
    done = command("generate", "three-racks.csv", "--strict", "-o", output)
    assert (done.returncode, "shadows" in done.stderr, output.read_text()) == (1, True, "old")
    for wrong in ([], ["x", "--block-sizes=18,20"], ["x", "--slurm=new"], ["x", "--where=y"]):
        assert command("generate", *wrong).returncode == 2


@st.composite
def topologies(draw):
    name = st.sampled_from(["010", "no", "1e3", "null", "r-1"]) | examples.names
    blocks = draw(st.lists(name, min_size=1, max_size=6, unique_by=str.lower))
    homes = draw(st.dictionaries(examples.names, st.sampled_from(blocks), max_size=40))
    nodes = sorted(homes, key=natural)
    base, levels = draw(st.integers(1, 72)), draw(st.sets(st.integers(0, 5)))
    racks = (Rack(block, tuple(n for n in nodes if homes[n] == block)) for block in blocks)
    return Topology(tuple(racks), tuple(base << level for level in sorted(levels)))


@given(topologies())
def test_parse_undoes_render(topology):
    assert parse_conf(Path("t"), render_conf(topology)) == topology
    assert parse_yaml(Path("t"), render_yaml(topology)) == topology


@given(st.sets(examples.names))
def test_expand_undoes_fold(names):
    assert sorted(expand(fold(names))) == sorted(names)


def test_host_lists_keep_slurms_order_and_padding():
    assert expand("n[3,08-10],m[9-010]x") == ("n3", "n08", "n09", "n10", "m9x", "m10x")
    assert expand("n[01-100]")[-2:] == ("n99", "n100")


def test_topology_yaml_is_never_a_whole_number_of_pages():
    topologies = (Topology((Rack("r", ("n" * length,)),), (18,)) for length in range(3800, 4000))
    sizes = {len(render_yaml(topology)) for topology in topologies}
    assert {4095, 4096, 4097} & sizes == {4095, 4097}


@pytest.mark.parametrize(
    ("version", "count", "size", "level"),
    [(NEW, 12, 18, None), (OLD, 17, 17, "warning"), (OLD, 12, 12, "risk")],
)
def test_short_racks(version, count, size, level):
    made, findings = laid_out([rack("a"), rack("b", count)], version, old_sizes=(17, 34))
    assert made.sizes == (size, 2 * size)
    assert [finding.split(":")[0] for finding in findings] == [level] * bool(level)


def test_order_stays_put_as_racks_come_and_go():
    before = [rack(name) for name in "dbca"]
    now, known = [rack(name) for name in "acde"], expand("an[01-18]")
    assert order(laid_out(now, NEW, before)[0]) == "d c a e"
    paired, findings = laid_out(now, NEW, before, (18, 36), known)
    assert (order(paired), findings) == ("d - c a e", [])
    assert order(laid_out([*now, rack("b")], NEW, paired.blocks, (18, 36))[0]) == "d b c a e"
    shifted, findings = laid_out(now, OLD, before, (18, 36), known)
    assert (order(shifted), "from c on" in findings[0]) == ("d c a e", True)


def test_groups_start_on_a_larger_block():
    racks = [rack(name, group=group) for name, group in zip("abcde", "xyxxy", strict=True)]
    made, _ = laid_out(racks, block_sizes=(18, 36, 72))
    assert order(made) == "a c d - b e"
    assert laid_out(racks, NEW, made.blocks, made.sizes)[0] == made
    assert order(laid_out(racks)[0]) == "a b c d e"


def test_what_is_only_observed_keeps_names_and_silent_nodes():
    installed = [rack("a"), rack("b"), rack("c")]
    seen = [rack("nvl-1", 17, of="b", named=False), rack("nvl-2", of="a", named=False)]
    silent = dict.fromkeys(rack("c").nodes, "no answer")
    made, findings = laid_out(seen, OLD, installed, declared=False, unplaced=silent)
    assert made == Topology(tuple(installed), (18,))
    assert [finding.split()[1] for finding in findings] == ["cn[01-18]:", "bn18:"]
    findings = laid_out(seen, OLD, installed, declared=False)[1]
    assert findings[-1].startswith("risk: 18 of the 54 nodes now in blocks are missing")


def test_losing_a_rack_or_a_tenth_is_a_risk_unless_slurm_loses_them_too():
    racks = [rack(f"r{number}") for number in range(20)]
    assert laid_out(racks[1:], NEW, racks)[1][0].startswith("risk: 18 of the 360")
    assert laid_out(racks[1:], NEW, racks, known=Topology(tuple(racks[1:])).homes)[1] == []
    assert laid_out([rack(each.name, 17) for each in racks], NEW, racks)[1] == []
    assert laid_out([rack(each.name, 16) for each in racks[:1]], NEW, racks[:1])[1][0][:4] == "risk"


def test_interleaved_names():
    odd, even = (tuple(f"n{n}" for n in range(start, 37, 2)) for start in (1, 2))
    (finding,) = laid_out([Rack("a", odd), Rack("b", even), rack("c")])[1]
    assert "among those of a,b, which cuts groups" in finding


def test_changes():
    old = Topology((rack("a", 3), rack("b", 3), rack("c", 3)), (3,))
    new = Topology((rack("d", 3), rack("b", 4), rack("a", 2)), (3, 6))
    assert changes(old, new) == [
        "remove from a: an03",
        "add to b: bn04",
        "remove block c: cn[01-03]",
        "add block d: dn[01-03]",
        "reorder the blocks",
        "change the block sizes from 3 to 3,6",
    ]
    assert changes(Topology(old.blocks), Topology(old.blocks, (3, 6, 12))) == []


def test_a_sites_topology_yaml_is_asked_for_and_keeps_its_other_topologies(tmp_path):
    path = tmp_path / "topology.yaml"
    tree = {"topology": "ib", "tree": {"switches": [{"switch": "010", "nodes": "c[1-2]"}]}}
    blocks = {"topology": "gpu", "cluster_default": True, "block": {"blocks": []}}
    path.write_text(yaml.dump([tree, blocks], sort_keys=False))
    with pytest.raises(FileError, match=r"shadows topology\.conf"):
        store.to_write(tmp_path, NEW)
    assert store.to_write(tmp_path, OLD).path.name == "topology.conf"
    wanted = Topology((rack("a"),), (18,))
    path.write_bytes(store.to_write(tmp_path, NEW, "yaml").render(wanted))
    ours, other = yaml.safe_load(path.read_text())
    assert (ours["topology"], other) == ("gpu", tree)
    assert store.to_write(tmp_path, NEW).topology() == wanted


@pytest.mark.parametrize("marked", [{"cluster_default": True}, {}])
def test_a_sites_default_tree_stays_the_default(tmp_path, marked):
    tree = {"topology": "ib", **marked, "tree": {"switches": []}}
    blocks = {"topology": "gpu", "block": {"blocks": []}}
    (tmp_path / "topology.yaml").write_text(yaml.dump([tree, blocks]))
    written = store.to_write(tmp_path, NEW, "yaml").render(Topology((rack("a"),), (18,)))
    first, ours = yaml.safe_load(written)
    assert (first, ours["topology"], ours["cluster_default"]) == (tree, "gpu", False)


def test_slurm_conf_with_includes(tmp_path):
    (tmp_path / "slurm.conf").write_text(
        "ClusterName=c\ninclude %c-*.conf\nNodeName=DEFAULT CPUs=2\n#NodeName=no\n"
        'PartitionName=a Nodes=ALL \\\n Default="yes"\nTopologyPlugin=topology/block\n'
    )
    (tmp_path / "c-nodes.conf").write_text('nodename=n[1-2] Features="a b"\n')
    conf = read_slurm_conf(tmp_path)
    assert (conf.nodes, conf.default_partition, conf.has_blocks) == ({"n1", "n2"}, "a", True)


def test_discovery_asks_side_by_side_and_outlasts_a_node_that_hangs(tmp_path):
    # Each answers only once all have been asked.
    script = f"""touch {tmp_path}/$1.asked
    until [ $(ls {tmp_path}/*.asked | wc -l) = 5 ]; do sleep 0.05; done
    case $1 in n4) sleep 600 & wait;; n5) echo "no route to $1" >&2; exit 255;; esac
    echo "CliqueId : 1"; echo "ClusterUUID : 0000000$(test $1 = n3; echo $?)-0000-0000-0000-{1:012}"
    """
    (tmp_path / "shell").write_text(script)
    asking = TopologySettings(remote_shell=f"sh {tmp_path}/shell {{node}}", answer_within=8)
    answers = discover.ask(expand("n[1-5]"), asking, lambda done: None)
    assert answers.silent == {"n4": "no answer in 8 s", "n5": "no answer ('no route to NODE')"}
    found = discover.compare(Inventory((Rack("a", expand("n[1-4]")),)), answers)
    assert [each.nodes for each in found.inventory.racks] == [("n1", "n2", "n4"), ("n3",)]
    assert found.disagreements[0].startswith("n3: listed in a, but")
    assert found.silences == ["n4: no answer in 8 s; kept where it was"]
