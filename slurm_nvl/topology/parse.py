"""The text of topology.conf or topology.yaml as a topology."""

from __future__ import annotations

from pathlib import Path

from slurm_nvl.files import yamltree
from slurm_nvl.inventory import from_slurm
from slurm_nvl.inventory.entry import Source
from slurm_nvl.inventory.merge import Merger
from slurm_nvl.model.racks import Topology
from slurm_nvl.model.settings import TopologySettings


def parse_conf(path: Path, text: str) -> Topology:
    return _topology(path, from_slurm.read_conf(path, text))


def parse_yaml(path: Path, text: str) -> Topology:
    top = yamltree.parse(path, text)
    return _topology(path, from_slurm.read_yaml(top)) if top else Topology()


def _topology(path: Path, source: Source) -> Topology:
    merger = Merger(TopologySettings())
    merger.add(path, source)
    inventory = merger.inventory()
    return Topology(inventory.racks, inventory.block_sizes)
