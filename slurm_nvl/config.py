"""Finding, reading and validating nvl.yaml."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
from pathlib import Path
from typing import Any, TypeVar

from slurm_nvl.files import yamltree
from slurm_nvl.files.places import CONFIG_VARIABLE, DEFAULT_CONFIG, SHIPPED_CONFIG, found_config
from slurm_nvl.files.text import read_text
from slurm_nvl.files.yamltree import Value
from slurm_nvl.model.errors import suggest
from slurm_nvl.model.settings import Config, Shape

DEFAULT_PATH = Path(DEFAULT_CONFIG)

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_RETIRED = {"daemon": ["start_from_hook"]}  # keys of earlier releases, which now do nothing
_Section = TypeVar("_Section")


def named_path(path: Path | None = None) -> Path | None:
    """The config file that the user named, by argument or in the environment."""
    return path or (Path(named) if (named := os.environ.get(CONFIG_VARIABLE)) else None)


def load_config(path: Path | None = None) -> Config:
    """Read the site's settings. A named file must exist; with no file at all, defaults apply."""
    found = named_path(path) or found_config()
    if found is None:
        return Config()
    path = Path(found)
    text = read_text(path, 2**20)
    if path.name == SHIPPED_CONFIG:
        text = re.sub("^#", "", text, flags=re.M)
    top = yamltree.parse(path, text)
    return _config(top) if top else Config()


def _config(top: Value) -> Config:
    given = top.fields("the config", [spec.name for spec in dataclasses.fields(Config)])
    given = {name: value for name, value in given.items() if not value.is_empty}
    defaults = Config()
    rack = _shape(given.pop("rack"), "rack", defaults.rack) if "rack" in given else defaults.rack
    values: dict[str, Any] = {"rack": rack}
    for name, value in given.items():
        if name == "partitions":
            values[name] = _partitions(value, rack)
        elif name == "default_partition":
            values[name] = value.text(name)
        else:
            values[name] = _section(value, name, getattr(defaults, name))
    return Config(**values)


def _partitions(value: Value, rack: Shape) -> dict[str, Shape]:
    if value.is_list:
        return {item.text("a partition"): rack for item in value.items()}
    return {
        name: _shape(shape, f"partitions.{name}", rack)
        for name, shape in value.fields("partitions").items()
    }


def _shape(value: Value, where: str, base: Shape) -> Shape:
    shape = _section(value, where, base)
    if shape.slice < 1:
        raise value.error(
            f"{where} keeps {shape.spares} spares of {shape.nodes} nodes, "
            "which leaves none for jobs: lower 'spares'"
        )
    return shape


def _section(value: Value, where: str, base: _Section) -> _Section:
    section: Any = base
    specs = {spec.name: spec for spec in dataclasses.fields(section)}
    changes = {
        name: _setting(given, f"{where}.{name}", specs[name])
        for name, given in value.fields(where, [*specs, *_RETIRED.get(where, ())]).items()
        if name in specs and not (given.is_empty and specs[name].default == "")
    }
    changed: _Section = dataclasses.replace(section, **changes)
    return changed


def _setting(value: Value, where: str, spec: dataclasses.Field[Any]) -> object:
    """One setting, read as the type of its default and checked against its field's metadata."""
    # msgspec, which types the state files, refuses spellings that sites use here: yes, off, 010
    # and .5. Its errors also have no line number.
    default = spec.default
    if spec.default_factory is dict:
        entries = value.fields(where).items()
        return {name: _text(given, f"{where}.{name}", spec) for name, given in entries}
    if "read" in spec.metadata:
        try:
            return spec.metadata["read"](item.text(where) for item in value.items())
        except ValueError as error:
            raise value.error(f"{where}: {error}") from None
    if isinstance(default, tuple) and spec.metadata:
        return tuple(_text(item, where, spec) for item in value.items())
    if isinstance(default, tuple):
        names = (name for item in value.items() for name in item.text(where).split(","))
        return tuple(name.strip() for name in names if name.strip())
    text = value.text(where)
    if isinstance(default, bool):
        if text.lower() not in _BOOLEANS:
            raise value.error(f"{where} is {text!r}: use true or false")
        return _BOOLEANS[text.lower()]
    if isinstance(default, (int, float)):
        least, most = spec.metadata["range"]
        try:
            if least <= (number := type(default)(text)) <= most:
                return number
        except ValueError:
            pass
        kind = "a whole number" if isinstance(default, int) else "a number of seconds"
        raise value.error(f"{where} is {text!r}: use {kind} from {least} to {most}")
    return _text(value, where, spec)


def _text(value: Value, where: str, spec: dataclasses.Field[Any]) -> str:
    text, choices = value.text(where), spec.metadata.get("one_of")
    if choices and text.lower() not in choices:
        raise value.error(f"{where} is {text!r}: {suggest(text, choices)}")
    if spec.metadata.get("path") and not text.startswith("/"):
        raise value.error(f"{where} is {text!r}: use an absolute path")
    if spec.metadata.get("url") and not text.startswith(("http://", "https://")):
        raise value.error(f"{where} is not a web address: start it with https://")
    if spec.metadata.get("command"):
        try:
            shlex.split(text)
        except ValueError:
            raise value.error(f"{where} is {text!r}: close its quotes") from None
    return text.lower() if choices else text
