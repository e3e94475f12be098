"""Setting a site up: config, topology, plugins and hooks, and the lines that slurm.conf needs."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slurm_nvl.config import DEFAULT_PATH, load_config, named_path
from slurm_nvl.inventory import read_inventory
from slurm_nvl.model.errors import FileError, UsageError
from slurm_nvl.model.racks import Inventory, Topology
from slurm_nvl.model.settings import Config
from slurm_nvl.site import conf_block, configless, generated, hooks
from slurm_nvl.site.changes import Change, writing
from slurm_nvl.slurm.commands import require_supported
from slurm_nvl.slurm.conf import SlurmConf, read_slurm_conf
from slurm_nvl.submit.policy import STORED_SUFFIX, policy_of, stored_form
from slurm_nvl.topology import layout, lint, store
from slurm_nvl.topology.apply import sole_writer

_OBSERVING = """
# While these two lines stand, no job or node is touched. Delete them to let slurm-nvl act.
daemon: {observe_only: true}
submit: {mode: advise}
"""


@dataclass
class Installation:
    conf_lines: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    observing: bool = False
    warnings: list[str] = field(default_factory=list)  # the messages that `approve` was given
    missing_lines: list[str] = field(default_factory=list)  # which are left to the site to add
    configless: bool = False


def install(
    inventories: Sequence[Path],
    folder: Path,
    version: tuple[int, ...],
    config_path: Path | None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
    *,
    observe: bool = False,
    edit_conf: bool = False,
    approve: Callable[[list[Change], list[str]], bool] = lambda changes, warnings: True,
) -> Installation:
    """Install slurm-nvl's files. All input is checked before any write, and no site file is lost.

    `overrides` replace the config's topology settings. With `observe`, a config that has to be
    created gets daemon.observe_only and submit.mode: advise. Nothing is written unless `approve`,
    which is given the changes and the warnings, returns true. Lines that an earlier run has added
    to slurm.conf are kept up to date, even without `edit_conf`.
    """
    require_supported(version)
    if not folder.is_dir():
        raise FileError(folder, "there is no such folder: name Slurm's with --slurm-dir")
    folder = folder.absolute()
    config_path = named_path(config_path) or folder / DEFAULT_PATH.name
    text, config = store.content(config_path), Config()
    if config_path.exists():
        config = load_config(config_path)
    else:
        text = hooks.shipped(DEFAULT_PATH.name).encode()
        if observe:
            text += _OBSERVING.encode()
            daemon = replace(config.daemon, observe_only=True)
            config = Config(daemon=daemon, submit=replace(config.submit, mode="advise"))
    settings = replace(config.topology, **(overrides or {}))
    if not (inventories := inventories or list(map(Path, settings.inventory))):
        raise UsageError("give --inventory FILE, or set topology.inventory in the config")
    inventory = read_inventory(inventories, layout.largest_rack(config), settings)
    done = Installation(observing=config.daemon.observe_only)
    with sole_writer(folder, done.messages.append):
        conf = read_slurm_conf(folder)
        done.configless = configless.applies(config, conf)
        done.conf_lines = generated.conf_lines(folder, done.configless)
        done.missing_lines = conf_block.missing(folder, done.conf_lines)
        changes, warnings = _topology(folder, inventory, config, conf, version, force)
        stored = stored_form(policy_of(config, conf.default_partition), text)
        changes += writing(config_path, text)
        changes += writing(config_path.with_name(config_path.name + STORED_SUFFIX), stored)
        new_text = None if config_path.exists() else text.decode()
        changes += generated.changes(folder, config, config_path, conf, version, new_text)
        changes += _state_folder(Path(config.daemon.state_dir), generated.slurm_user(conf))
        if edit_conf or conf_block.is_present(folder):
            changes += conf_block.adding(folder, done.conf_lines)
            done.missing_lines = []
        done.warnings = warnings
        done.messages += warnings
        if approve(changes, warnings):
            done.messages += [message for change in changes for message in change.make()]
    return done


def _topology(
    folder: Path,
    inventory: Inventory,
    config: Config,
    conf: SlurmConf,
    version: tuple[int, ...],
    force: bool,
) -> tuple[list[Change], list[str]]:
    file, installed = store.to_write(folder, version), Topology()
    with contextlib.suppress(FileError):  # such as a tree, which the backup keeps
        installed = file.topology()
    known = conf.nodes or None
    wanted, findings = layout.propose(
        inventory, config, version, installed, known, conf.ranks_by_block
    )
    warnings = lint.enforce(findings, force)
    if known:
        # Only a warning here: slurm.conf is about to be edited, and may get the missing nodes then.
        warnings += [each.text for each in lint.unknown_nodes(wanted, known, version)]
    warnings = [f"warning: {text}" for text in warnings]
    if wanted == installed:
        return [], warnings
    data = file.render(wanted)

    def make() -> list[str]:
        file.begin(data)
        backup = file.commit()
        kept = [f"kept the old {file.path.name} as {backup}"] if backup else []
        return [*kept, f"wrote {file.path}"]

    return [replace(change, make=make) for change in writing(file.path, data)], warnings


def _state_folder(path: Path, owner: pwd.struct_passwd) -> list[Change]:
    def make() -> list[str]:
        try:
            path.mkdir(0o700, parents=True)
            os.chown(path, owner.pw_uid, owner.pw_gid)
        except OSError as error:
            return [
                f"could not set up {path} ({error.strerror}): make it, owned by {owner.pw_name}"
            ]
        return []

    return [] if path.exists() else [Change(f"make {path}, private to {owner.pw_name}", make)]
