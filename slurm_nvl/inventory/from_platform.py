"""What Kubernetes, AWS, Google Cloud and Oracle Cloud list about their nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from slurm_nvl.inventory import from_smi
from slurm_nvl.inventory.entry import Entry, Source
from slurm_nvl.inventory.table import letters
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import domain_of

_LABEL = "nvidia.com/gpu.clique"
_TABLE = re.compile(r"^NAME +.*?\b(GPU\.CLIQUE|LABELS)\b.*$", re.M)
_NO_LABEL = f"no NVLink domain in the label {_LABEL}"


class _Seen(NamedTuple):
    node: str
    domain: str
    group: str = ""


def _get(record: Any, *keys: str) -> Any:
    """A nested field. Commands and APIs spell keys differently: instance-id, instanceId."""
    for key in map(letters, keys):
        fields = record.items() if isinstance(record, dict) else ()
        record = next((value for name, value in fields if letters(name) == key), None)
    return record


def _text(record: Any, *keys: str) -> str:
    value = _get(record, *keys)
    return value.strip() if isinstance(value, str) else ""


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
    """None for a host that runs no instance."""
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
    """The nodes, out of the lists and envelopes that they come in."""
    inner = next((got for key in ("data", "items", "Instances") if (got := _get(document, key))), 0)
    if isinstance(document, list):
        for member in document:
            yield from _records(member)
    elif inner:
        yield from _records(inner)
    else:
        yield document


def read(path: Path, documents: list[Any]) -> Source | None:
    """None if these are no platform's records."""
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
    source = _source(path, platform.witness, found, platform.why_none)
    tokens = (("NextToken",), ("nextPageToken",), ("opc-next-page",), ("metadata", "continue"))
    if any(_text(documents[-1], *token) for token in tokens):
        source.notes.append("this is one page of a longer list: give the other pages too")
    if found and platform.witness in ("AWS", "Oracle"):
        source.instance_ids = True
    return source


def read_kubectl_table(path: Path, text: str) -> Source | None:
    """What ``kubectl get nodes`` prints with ``-L`` and the label, or with ``--show-labels``."""
    header = _TABLE.search(text, 0, 2**14)
    if header is None:
        return None
    found = []
    for cells in filter(None, map(str.split, text[header.end() :].split("\n"))):
        labels = [cell.removeprefix(f"{_LABEL}=") for cell in ",".join(cells[1:]).split(",")]
        found.append(_Seen(cells[0], next(filter(None, map(_clique, labels)), "")))
    return _source(path, from_smi.WITNESS, found, _NO_LABEL)


def _source(path: Path, witness: str, found: list[_Seen], why_none: str) -> Source:
    entries = [Entry(seen.domain, seen.node, path, None, seen.group) for seen in found]
    unplaced = {seen.node: why_none for seen in found if not seen.domain}
    return Source([entry for entry in entries if entry.rack], witness, unplaced=unplaced)
