"""YAML read as text with line numbers, so that ``010`` and ``no`` stay what was typed."""

from __future__ import annotations

import itertools
import sys
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from slurm_nvl.model.errors import FileError, suggest

MAX_VALUES = 1_000_000

_LIST = "tag:yaml.org,2002:seq"
_TEXT = "tag:yaml.org,2002:str"
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Value:
    """One value of a YAML file, which knows where it stands."""

    path: Path
    node: yaml.Node

    @property
    def line(self) -> int:
        return int(self.node.start_mark.line) + 1

    @property
    def is_empty(self) -> bool:
        return bool(self.node.tag == _NULL)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def error(self, problem: str) -> FileError:
        return FileError(self.path, problem, self.line)

    def text(self, what: str) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.error(f"{what} needs a single value")
        return str(self.node.value).strip()

    def items(self) -> list[Value]:
        """The members of a list. A lone value counts as a list of one."""
        if self.is_list:
            return [Value(self.path, node) for node in self.node.value]
        return [] if self.is_empty else [self]

    def fields(self, what: str, known: Collection[str] | None = None) -> dict[str, Value]:
        """The entries of a mapping. With `known`, keys match in any case and others are errors."""
        if self.is_empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error(f"{what} must be made of 'key: value' lines")
        merged: dict[str, Value] = {}
        found: dict[str, Value] = {}
        for key_node, value_node in self.node.value:
            key, value = Value(self.path, key_node), Value(self.path, value_node)
            if key_node.tag == _MERGE:
                for source in value.items():
                    merged = source.fields(what, known) | merged
                continue
            name = key.text("a key")
            if known is not None and (name := name.lower()) not in known:
                raise key.error(f"unknown key {name!r} in {what}: {suggest(name, known)}")
            if name in found:
                raise key.error(f"{name!r} is given twice in {what}: remove one")
            found[name] = value
        return merged | found

    def plain(self) -> Any:
        """Return the value as plain lists, dictionaries and text."""
        if isinstance(self.node, yaml.ScalarNode):
            return None if self.is_empty else self.node.value
        if self.is_list:
            return [item.plain() for item in self.items()]
        return {name: value.plain() for name, value in self.fields("this").items()}


def as_list(values: Iterable[Value]) -> str:
    """The values as the lines of a list, without their comments."""
    nodes = [value.node for value in values]
    return str(yaml.serialize(yaml.SequenceNode(_LIST, nodes, flow_style=False))) if nodes else ""


class Quoted(str):
    """Text that `dump` puts in double quotes, so that no reader takes it for a number or null."""


class _Dumper(yaml.SafeDumper):
    """safe_dump's dumper, with the layout of the files that sites already have installed."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)  # a list is indented under its key


_Dumper.add_representer(
    Quoted, lambda dumper, text: dumper.represent_scalar(_TEXT, str(text), style='"')
)


def dump(data: object) -> str:
    """Return the data as YAML, with keys in their own order and no line folded."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)


def _weigh(value: Value, weights: dict[int, int]) -> int:
    """How many values this is once its aliases are followed."""
    node = value.node
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 100
    if weights.get(id(node)) == 0:
        raise value.error("this value holds an alias of itself: remove the alias")
    if id(node) not in weights:
        weights[id(node)] = 0
        members = node.value if value.is_list else itertools.chain(*node.value)
        weights[id(node)] = 1 + sum(_weigh(Value(value.path, each), weights) for each in members)
    if weights[id(node)] > MAX_VALUES:
        raise value.error(f"this expands to more than {MAX_VALUES:,} values: use fewer aliases")
    return weights[id(node)]


def parse(path: Path, text: str) -> Value | None:
    """The file's one document, or None if it has none."""
    plain = textwrap.dedent(text.replace("\N{NO-BREAK SPACE}", " "))
    try:
        documents = yaml.compose_all(plain, Loader=yaml.SafeLoader)
        values = [value for node in documents if not (value := Value(path, node)).is_empty]
        for value in values:
            _weigh(value, {})
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        fix = "check indents and quotes"
        if "\\t" in str(error.problem):
            fix = "use spaces, not tabs"
        elif "'`'" in str(error.problem):
            fix = "remove Markdown's backticks"
        raise FileError(path, f"this is not valid YAML ({error.problem}): {fix}", line) from None
    except (yaml.YAMLError, RecursionError):
        problem = "this is not valid YAML: remove control characters and deep nesting"
        raise FileError(path, problem) from None
    if len(values) > 1:
        raise values[1].error("a second YAML document starts here: merge it into the first")
    return values[0] if values else None
