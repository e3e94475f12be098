"""Saved ``nvidia-smi -q`` output, as XML or text, of one node or as clush or pdsh gather it.

It is scanned by line, so output that was cut down with grep reads the same.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import domain_of

WITNESS = "the NVLink fabric"

_MARK = re.compile(r"<nvidia_smi_log|NVSMI LOG|NVIDIA-SMI has failed|<clusterUuid>|ClusterUUID\s*:")
_FIELD = re.compile(
    r"<(fabric|state|status|cliqueId|clusterUuid)>([^<]*)"
    r"|^\s*(Fabric|State|Status|CliqueId|ClusterUUID)\s*(?::(.*))?$"
)
_PREFIX = re.compile(r"\s*(?:(?:clush|pdsh@\S+): )?(?!CliqueId|ClusterUUID)(\w[\w.,\[\]-]*):(.*)")
_BANNER = re.compile(r"^-{10,} *\n(\S+)(?: \(\d+\))? *\n-{10,} *$", re.M)
_SUFFIXES = re.compile(r"(\.(xml|txt|text|log|out|smi))+$", re.I)
_COMMAND = re.compile(r"[-_.]?(nvidia[-_]?smi|\bsmi\b)([-_]q)?([-_]x)?[-_.]?", re.I)


@dataclass
class Fabric:
    """What one node's GPUs say."""

    line: int | None = None
    domains: set[str] = field(default_factory=set)
    why_none: str = "gave no fabric data"
    _gpu: dict[str, str] = field(default_factory=dict)

    def feed(self, line: str, number: int) -> None:
        for found in _FIELD.finditer(line):
            key, value = (found[1] or found[3]).lower(), (found[2] or found[4] or "").strip()
            if key == "fabric":
                self._gpu = {key: ""}
            elif key in ("cliqueid", "clusteruuid") or "fabric" in self._gpu:
                self._gpu[key] = value
            if "cliqueid" in self._gpu and "clusteruuid" in self._gpu:
                self._judge(self._gpu, number)
                self._gpu = {}

    def _judge(self, gpu: dict[str, str], number: int) -> None:
        domain = domain_of(gpu["clusteruuid"], gpu["cliqueid"])
        if (
            gpu.get("state", "Completed") != "Completed"
            or gpu.get("status", "Success") != "Success"
        ):
            self.why_none = "the fabric is not up"
        elif domain is None:
            self.why_none = "in no NVLink domain"
        else:
            self.domains.add(domain)
            self.line = self.line or number


def fabric_in(text: str) -> Fabric:
    fabric = Fabric()
    for number, line in enumerate(text.split("\n"), 1):
        fabric.feed(line, number)
    return fabric


def looks_like(text: str) -> bool:
    return bool(_MARK.search(text, 0, 2**20))


def node_of(path: Path) -> str:
    """Return the node that a file is named for: n1.xml, nvidia-smi-n1.txt or n1/nvidia-smi.xml."""
    return _COMMAND.sub("", _SUFFIXES.sub("", path.name)) or path.absolute().parent.name


def read(path: Path, text: str) -> Source:
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    fabrics: dict[str, Fabric] = {}
    for number, nodes, line in _owned_lines(path, text):
        if nodes not in fabrics:
            fabrics[nodes] = Fabric()
        fabrics[nodes].feed(line, number)
    entries, source = [], Source(witness=WITNESS)
    for nodes, fabric in fabrics.items():
        if len(fabric.domains) > 1:
            listed = " and ".join(sorted(fabric.domains)[:2])
            problem = f"the GPUs of {nodes[:80]!r} are in different NVLink domains ({listed})"
            fix = "check its cabling, or, if this is several nodes' output, save it with clush"
            raise FileError(path, f"{problem}: {fix}", fabric.line)
        entries += [Entry(domain, nodes, path, fabric.line) for domain in fabric.domains]
        source.unplaced |= {} if fabric.domains else {nodes: fabric.why_none}
    source.entries = entries
    return source


def _owned_lines(path: Path, text: str) -> Iterable[tuple[int, str, str]]:
    """Return each line's number, the nodes that printed it, and the line."""
    if _BANNER.search(text):
        return _under_banners(text)
    mark = _MARK.search(text)
    start = text.rfind("\n", 0, mark.start()) + 1 if mark else 0
    lines = enumerate(text.split("\n"), 1)
    if _PREFIX.match(text, start):
        prefixed = ((number, _PREFIX.match(line)) for number, line in lines)
        return ((at, _SUFFIXES.sub("", found[1]), found[2]) for at, found in prefixed if found)
    node = node_of(path)
    return ((number, node, line) for number, line in lines)


def _under_banners(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield the numbered lines under each banner that clush -b or dshbak prints, with its nodes."""
    before, *parts = _BANNER.split(text)
    number = before.count("\n")
    for nodes, body in zip(parts[::2], parts[1::2], strict=True):
        for offset, line in enumerate(body.split("\n"), 3):
            yield number + offset, nodes, line
        number += 2 + body.count("\n")
