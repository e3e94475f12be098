"""Asking the nodes which NVLink domain they are in, and comparing that with the inventory."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from slurm_nvl.files.programs import Result, run_all
from slurm_nvl.inventory import from_smi
from slurm_nvl.inventory.merge import name_for
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.hostlist import brief, natural
from slurm_nvl.model.racks import Inventory, Rack, homes, match_racks
from slurm_nvl.model.settings import TopologySettings

_QUERY = ("nvidia-smi", "-q", "-x")


@dataclass
class Answers:
    domains: dict[str, str] = field(default_factory=dict)  # by node
    silent: dict[str, str] = field(default_factory=dict)  # node: why it names no domain


@dataclass(frozen=True)
class Discovery:
    inventory: Inventory  # as the fabric has it, with silent nodes where they were
    disagreements: list[str]
    silences: list[str]  # of nodes that have a rack


def remote_shells(nodes: Collection[str], settings: TopologySettings) -> dict[str, list[str]]:
    """Return, for each node, the words that run a program there."""
    try:
        shell = shlex.split(settings.remote_shell)
    except ValueError:
        shell = []
    if not any("{node}" in word for word in shell):
        raise UsageError("the remote shell must be a command with {node} in it: 'ssh {node}'")
    return {node: [word.replace("{node}", node) for word in shell] for node in nodes}


def ask(
    nodes: Collection[str], settings: TopologySettings, progress: Callable[[int], None]
) -> Answers:
    commands = {node: [*shell, *_QUERY] for node, shell in remote_shells(nodes, settings).items()}
    answers = Answers()
    for count, (node, result) in enumerate(run_all(commands, settings.answer_within), 1):
        fabric = from_smi.fabric_in(result.output)
        if len(fabric.domains) == 1:
            answers.domains[node] = fabric.domains.pop()
        elif fabric.domains:
            answers.silent[node] = "its GPUs are in different NVLink domains"
        else:
            answers.silent[node] = _failure(result, node, settings) or fabric.why_none
        progress(count)
    return answers


def _failure(result: Result, node: str, settings: TopologySettings) -> str:
    if result.status is None:
        return f"no answer in {settings.answer_within:g} s"
    last = (result.errors.strip() or result.output.strip()).rpartition("\n")[2]
    return f"no answer ({last.replace(node, 'NODE')[:120]!r})" if result.status else ""


def compare(expected: Inventory, answers: Answers) -> Discovery:
    domains: dict[str, list[str]] = {}
    for node, domain in answers.domains.items():
        domains.setdefault(domain, []).append(node)
    before = homes(expected.racks)
    paired = match_racks(domains, before)
    racks = {rack.name: replace(rack, nodes=()) for rack in expected.racks}
    for domain in sorted(
        domains.keys() - paired.keys(), key=lambda d: min(map(natural, domains[d]))
    ):
        name = name_for(domain)
        while name in racks:  # the rack that was named after this domain is now in another
            name = name_for(name)
        paired[domain], racks[name] = name, Rack(name, (), named=False)
    after = before | {node: paired[domain] for node, domain in answers.domains.items()}
    members: dict[str, list[str]] = {}
    for node in sorted(after, key=natural):
        members.setdefault(after[node], []).append(node)
    found = tuple(replace(racks[n], nodes=tuple(members[n])) for n in racks if n in members)
    unplaced = {node: why for node, why in answers.silent.items() if node not in after}
    moves = {
        node: f"listed in {rack}, but on the NVLink fabric of {after[node]}: miscabled or swapped?"
        for node, rack in before.items()
        if after[node] != rack
    }
    kept = {n: f"{why}; kept where it was" for n, why in answers.silent.items() if n in before}
    inventory = replace(expected, racks=found, unplaced=unplaced)
    return Discovery(inventory, list(grouped(moves)), list(grouped(kept)))


def grouped(remarks: Mapping[str, str]) -> Iterator[str]:
    """Yield one line for each remark, with all the nodes that it is about."""
    nodes: dict[str, list[str]] = {}
    for node in sorted(remarks, key=natural):
        nodes.setdefault(remarks[node], []).append(node)
    return (f"{brief(names)}: {remark}" for remark, names in nodes.items())
