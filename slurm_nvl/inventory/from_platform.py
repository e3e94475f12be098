"""What Kubernetes, AWS, Google Cloud and Oracle Cloud list about their nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slurm_nvl.inventory import from_smi
from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.inventory.from_csv import NODE
from slurm_nvl.inventory.placeholders import is_blank
from slurm_nvl.inventory.table import letters
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import domain_of

_LABEL = "nvidia.com/gpu.clique"
_CLIQUE_HEADINGS = {"gpuclique", "clique", "labels"}
_NO_LABEL = f"no NVLink domain in the label {_LABEL}"


class _Seen(NamedTuple):
    node: str
    domain: str
    group: str = ""


def _get(record: Any, *keys: str) -> Any:
    """Return a nested field, however its keys are spelled: instance-id, instanceId."""
    for key in map(letters, keys):
        fields = record.items() if isinstance(record, dict) else ()
        record = next((value for name, value in fields if letters(name) == key), None)
    return record


def _text(record: Any, *keys: str) -> str:
    """Return a nested text field, or "" if there is none, which AWS writes as "null"."""
    value = _get(record, *keys)
    return value.strip() if isinstance(value, str) and not is_blank(value.strip()) else ""


def _clique(label: str) -> str:
    uuid, _, clique = label.partition(".")
    return domain_of(uuid, clique) or ""


def _kubernetes(record: Any) -> _Seen:
    label = _text(record, "metadata", "labels", _LABEL)
    return _Seen(_text(record, "metadata", "name"), _clique(label))


def _aws(record: Any) -> _Seen:
    return _Seen(_text(record, "InstanceId"), _text(record, "CapacityBlockId"))


def _google(record: Any) -> _Seen:
    """Every dense machine type has sub-blocks, but only those of A4X are NVLink domains."""
    host = _get(record, "resourceStatus", "physicalHostTopology")
    machine = _text(record, "machineType").rpartition("/")[2] or "a4x"
    block = f"{_text(host, 'cluster')}/{_text(host, 'block')}"
    subblock = _text(host, "subblock") if machine.startswith("a4x") else ""
    return _Seen(_text(record, "name"), subblock and f"{block}/{subblock}", block)


def _oracle(record: Any) -> _Seen | None:
    """Read a host's record, or return None if it runs no instance."""
    fabric, block = _text(record, "gpuMemoryFabricId"), _text(record, "networkBlockId")
    return _Seen(node, fabric, block) if (node := _text(record, "instanceId")) else None


class _Platform(NamedTuple):
    witness: str
    telltales: tuple[str, ...]  # fields that only its records have
    read: Callable[[Any], _Seen | None]
    why_none: str


_PLATFORMS = (
    _Platform("Oracle", ("gpuMemoryFabricId", "hpcIslandId"), _oracle, "in no GPU memory fabric"),
    _Platform("AWS", ("NetworkNodes", "CapacityBlockId"), _aws, "in no UltraServer"),
    _Platform("Google", ("resourceStatus",), _google, "in no A4X sub-block"),
    _Platform(from_smi.WITNESS, ("metadata",), _kubernetes, _NO_LABEL),
)


def _records(document: Any) -> Iterator[Any]:
    """Yield the nodes' records, out of the lists and envelopes that they come in."""
    inner = next((got for key in ("data", "items", "Instances") if (got := _get(document, key))), 0)
    if isinstance(document, list):
        for member in document:
            yield from _records(member)
    elif inner:
        yield from _records(inner)
    else:
        yield document


def read(path: Path, documents: list[Any]) -> Source | None:
    """Read a platform's list of nodes, or return None if these are no platform's records."""
    records = list(_records(documents))
    for platform in _PLATFORMS:
        if any(_get(record, key) for record in records for key in platform.telltales):
            break
    else:
        return None
    found = [seen for record in records if (seen := platform.read(record))]
    for number, seen in enumerate(found, 1):
        if not seen.node:
            raise FileError(path, f"record {number} names no node: save the list again, whole")
        if not re.fullmatch(r"[\w.:/-]*", seen.domain, re.ASCII):
            problem = f"{seen.domain[:80]!r}, of {seen.node[:80]}, is no id from {platform.witness}"
            raise FileError(path, f"{problem}: save the list again, unchanged")
    source = _source(path, platform.witness, found, platform.why_none)
    if idle := len(records) - len(found):
        source.notes.append(f"left out hosts that run no instance: {idle}")
    tokens = (("NextToken",), ("nextPageToken",), ("opc-next-page",), ("metadata", "continue"))
    if any(_text(documents[-1], *token) for token in tokens):
        source.notes.append("this is one page of a longer list: give the other pages too")
    if found and platform.witness in ("AWS", "Oracle"):
        source.instance_ids = True
    return source


def read_kubectl_table(path: Path, text: str) -> Source | None:
    """Read the columns that ``kubectl get nodes`` prints, under any headings or none."""
    rows = [
        (number, cells)
        for number, line in enumerate(text.split("\n"), 1)
        if (cells := re.findall(r"[^\s,;|\"]+", line))
        if "kubectl" not in cells and not cells[0].startswith("#")
    ]
    first = next((at for at, (_, cells) in enumerate(rows) if _cliques(cells)), None)
    above = [at for at, (_, cells) in enumerate(rows[:first]) if _is_header(cells)]
    header = rows[above[-1]][1] if above else []
    headings = list(map(letters, header))
    if first is None and _CLIQUE_HEADINGS.isdisjoint(headings):
        return None
    if first is not None and not header and not _is_node_row(rows[first][1]):
        return None
    column = next((headings.index(name) for name in NODE if name in headings), 0)
    found = []
    for number, cells in rows[above[-1] + 1 if above else 0 :]:
        if cells == header:
            continue
        if column >= len(cells) or _cliques([cells[column]]):
            problem = "this row names no node: put the names first, or head their column NAME"
            raise FileError(path, problem, number)
        if len(cliques := _cliques(cells)) > 1:
            raise FileError(path, "this row has two NVLink domains: keep one column", number)
        found.append(_Seen(cells[column], min(cliques, default="")))
    return _source(path, from_smi.WITNESS, found, _NO_LABEL)


def _cliques(cells: list[str]) -> set[str]:
    return {_clique(cell.removeprefix(f"{_LABEL}=")) for cell in cells} - {""}


def _is_node_row(cells: list[str]) -> bool:
    """Whether a row with no header is a node's: a name and a clique, or a name and a status."""
    return len(cells) == 2 or any(cell in ("Ready", "NotReady") for cell in cells[1:2])


def _is_header(cells: list[str]) -> bool:
    """Whether a row is a header. Kubernetes has no capitals in its nodes' names."""
    is_capitals = all(re.fullmatch("[A-Z][A-Z._/-]*", cell) for cell in cells)
    return is_capitals or letters(cells[0]) in NODE


def _source(path: Path, witness: str, found: list[_Seen], why_none: str) -> Source:
    entries = [Entry(seen.domain, seen.node, path, None, seen.group) for seen in found]
    unplaced = {seen.node: why_none for seen in found if not seen.domain}
    return Source([entry for entry in entries if entry.rack], witness, unplaced=unplaced)
