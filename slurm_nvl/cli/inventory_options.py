"""The options that say how to read an inventory. Each overrides its key under ``topology``."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slurm_nvl.cli import common
from slurm_nvl.inventory import read_inventory
from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.racks import Inventory, block_sizes
from slurm_nvl.model.settings import Config, TopologySettings
from slurm_nvl.topology.layout import largest_rack


@dataclasses.dataclass(frozen=True)
class Sources:
    config: Config
    named: tuple[Path, ...]  # on the command line

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.named or tuple(map(Path, self.config.topology.inventory))

    def read(self) -> Inventory:
        if not self.paths:
            raise UsageError("name an inventory FILE, or set topology.inventory in the config")
        return read_inventory(self.paths, largest_rack(self.config), self.config.topology)


def _where(_context: object, _parameter: object, given: tuple[str, ...]) -> dict[str, str]:
    picked: dict[str, str] = {}
    for column, equals, value in (each.partition("=") for each in given):
        if not equals:
            raise click.BadParameter("write it as COLUMN=VALUE")
        column = column.lower()
        picked[column] = f"{picked[column]},{value}" if column in picked else value
    return picked


_OPTIONS = (
    click.option("--inventory", "inventories", type=common.FILE, multiple=True, help="A FILE."),
    click.option(
        "--where",
        metavar="COLUMN=VALUE",
        multiple=True,
        callback=_where,
        help="Read only these rows of a table.",
    ),
    click.option("--names", metavar="FILE", help="A table with the columns instance and node."),
    click.option("--short-names", is_flag=True, help="Cut node names at the first dot."),
    click.option(
        "--block-sizes",
        metavar="LIST",
        type=lambda text: block_sizes([text]),
        help="A rack's nodes, then those of larger blocks: 18,36,72.",
    ),
    common.config_option,
)


def with_overrides(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the inventory options, and pass them on as `files` and `overrides` of the settings."""

    @functools.wraps(command)
    def run(inventories: tuple[Path, ...], files: tuple[Path, ...] = (), **options: Any) -> Any:
        given = {
            key.name: options.pop(key.name, None) for key in dataclasses.fields(TopologySettings)
        }
        overrides = {key: value for key, value in given.items() if value}
        return command(files=files + inventories, overrides=overrides, **options)

    decorated: Callable[..., Any] = run
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def with_sources(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the inventory options, and pass them on with the config as `sources`."""

    @functools.wraps(command)
    def run(files: tuple[Path, ...], overrides: dict[str, Any], **options: Any) -> Any:
        config = common.config()
        topology = dataclasses.replace(config.topology, **overrides)
        return command(Sources(dataclasses.replace(config, topology=topology), files), **options)

    return with_overrides(run)
