"""Telling a file's form from its content."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from slurm_nvl.files import jsontext, yamltree
from slurm_nvl.files.text import MAX_BYTES, read_text, undecorated
from slurm_nvl.inventory import from_csv, from_platform, from_slurm, from_smi, from_yaml
from slurm_nvl.inventory.entry import Source
from slurm_nvl.inventory.placeholders import without_catch_alls
from slurm_nvl.inventory.table import letters
from slurm_nvl.model.errors import FileError

MAX_DUMP_BYTES = 128 * 2**20  # for what programs print; MAX_BYTES is for what people write

_YAML = re.compile(
    r"""^[ \t]*([-{\[][ \t]*)*["']?(racks|topology|apiVersion|Instances)["']?[ \t]*:""", re.I | re.M
)
_UNKNOWN = "no inventory found: start a CSV with the header 'node,rack', or YAML with 'racks:'"


def sources(paths: Iterable[Path], where: Mapping[str, str]) -> Iterator[tuple[Path, Source]]:
    """Yield each file with its Source. A folder stands for the files in it."""
    dumps: set[tuple[Path, str]] = set()
    unknown = []
    for path in (file for named in paths for file in _files(named)):
        is_table = path.suffix.lower() in (".csv", ".tsv")  # whatever its title and notes say
        text = undecorated(read_text(path, MAX_BYTES if is_table else MAX_DUMP_BYTES))
        if is_table and (table := from_csv.read(path, text, where)):
            yield path, table
        elif from_smi.looks_like(text) and not jsontext.ANY.match(text):
            dumps.add(_family(path))
            yield path, from_smi.read(path, text)
        elif source := _read(path, text, where):
            yield path, source
        else:
            unknown.append(path)
    for path in unknown:
        # Where there is one file for each node, a node that is down leaves it empty or an error.
        if _family(path) not in dumps:
            raise FileError(path, _UNKNOWN)
        unplaced = {from_smi.node_of(path): from_smi.Fabric.why_none}
        yield path, Source(witness=from_smi.WITNESS, unplaced=unplaced)


def _family(path: Path) -> tuple[Path, str]:
    return path.parent, path.suffix


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = sorted(file for file in path.glob("[!.]*") if file.is_file())
    if not found:
        raise FileError(path, "this folder has no files: name the inventory's")
    return found


def _read(path: Path, text: str, where: Mapping[str, str]) -> Source | None:
    try:
        is_json = bool(jsontext.ANY.match(text))
        if is_json and not re.match(r'\s*(\[\s*)?\{\s*"(racks|block_sizes|topology)"', text, re.I):
            return _platform(path, _json_documents(path, text))
        if len(text) > MAX_BYTES:
            raise FileError(path, f"it is over the limit of {MAX_BYTES // 2**20} MiB: split it")
        if from_slurm.looks_like_conf(text):
            return without_catch_alls(from_slurm.read_conf(path, text))
        if is_json or _YAML.search(text) or path.suffix.lower() in (".yaml", ".yml"):
            # Read as YAML, JSON has line numbers too. Its tabs can only be between values.
            return _yaml(yamltree.parse(path, text.replace("\t", " ") if is_json else text))
    except RecursionError:
        raise FileError(path, "it is nested too deeply to be an inventory") from None
    return from_csv.read(path, text, where) or from_platform.read_kubectl_table(path, text)


def _yaml(top: yamltree.Value | None) -> Source | None:
    if top is None or not (items := top.items()):
        return None
    keys = set(map(letters, items[0].fields("an inventory")))
    if top.is_list and "topology" in keys:
        return from_slurm.read_every_topology(top)
    if keys.isdisjoint({"apiversion", "instances", "resourcestatus"}):
        return from_yaml.read(top)
    return _platform(top.path, [top.plain()])


def _platform(path: Path, documents: list[Any]) -> Source:
    source = from_platform.read(path, documents)
    if source is None:
        raise FileError(
            path,
            "it lists no racks or nodes: give 'racks', or a node list from Kubernetes, AWS, "
            "Google Cloud or Oracle Cloud",
        )
    return source


def _json_documents(path: Path, text: str) -> list[Any]:
    """Parse the JSON documents in a file: several, if pages were saved one after another."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) is not value:
                raise FileError(path, f"{key[:80]!r} is given twice in one object: remove one")
        return fields

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats, parse_int=str)
    documents, at, next_value = [], 0, re.compile(r"\S")
    while start := next_value.search(text, at):
        try:
            document, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise jsontext.refusal(path, error) from None
        documents.append(document)
    return documents
