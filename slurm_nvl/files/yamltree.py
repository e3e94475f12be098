"""YAML read as text with line numbers, so that ``010`` and ``no`` stay what was typed."""

from __future__ import annotations

import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from slurm_nvl.core.errors import FileError, suggest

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
                    if source.node.end_mark.index > key_node.start_mark.index and (
                        source.node.start_mark.index < key_node.start_mark.index
                    ):
                        raise key.error("this mapping merges itself: remove the '<<' line")
                    merged = source.fields(what, known) | merged
                continue
            name = key.text("a key")
            if known is not None and (name := name.lower()) not in known:
                raise key.error(f"unknown key {name!r} in {what}: {suggest(name, known)}")
            if name in found:
                raise key.error(f"{name!r} is given twice in {what}: remove one")
            found[name] = value
        return merged | found


def parse(path: Path, text: str) -> Value | None:
    """The file's one document, or None if it has none."""
    plain = textwrap.dedent(text.replace("\N{NO-BREAK SPACE}", " "))
    try:
        documents = yaml.compose_all(plain, Loader=yaml.SafeLoader)
        values = [value for node in documents if not (value := Value(path, node)).is_empty]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        fix = "use spaces, not tabs" if "\\t" in str(error.problem) else "check indents and quotes"
        raise FileError(path, f"this is not valid YAML ({error.problem}): {fix}", line) from None
    except (yaml.YAMLError, RecursionError):
        problem = "this is not valid YAML: remove control characters and deep nesting"
        raise FileError(path, problem) from None
    if len(values) > 1:
        raise values[1].error("a second YAML document starts here: merge it into the first")
    return values[0] if values else None
