"""Setting a site up: config, topology, plugins and hooks. slurm.conf is the administrator's."""

from __future__ import annotations

import contextlib
import os
import pwd
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slurm_nvl.config import DEFAULT_PATH, load_config, named_path
from slurm_nvl.core.errors import FileError, SlurmError, UsageError
from slurm_nvl.core.racks import Inventory, Topology
from slurm_nvl.core.settings import Config
from slurm_nvl.files.text import file_errors, read_text, write_bytes, write_text
from slurm_nvl.inventory import read_inventory
from slurm_nvl.site import hooks
from slurm_nvl.slurm.conf import SlurmConf, read_slurm_conf
from slurm_nvl.submit import plugins
from slurm_nvl.submit.policy import STORED_SUFFIX, policy_of, stored_form
from slurm_nvl.topology import layout, lint, store
from slurm_nvl.topology.apply import sole_writer

_SERVICES = "nvl-services"


@dataclass
class Installation:
    conf_lines: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


def install(
    inventories: Sequence[Path],
    folder: Path,
    version: tuple[int, ...],
    config_path: Path | None,
    overrides: Mapping[str, Any] | None = None,
    force: bool = False,
) -> Installation:
    """All input is read and checked before the first write. No file of the site's is lost.

    `overrides` replace the config's topology settings.
    """
    if version < layout.OLDEST:
        found = ".".join(map(str, version))
        raise SlurmError(f"slurm-nvl needs Slurm 24.11 or later, and this is {found}: upgrade it")
    if not folder.is_dir():
        raise FileError(folder, "there is no such folder: name Slurm's with --slurm-dir")
    config_path = named_path(config_path) or folder / DEFAULT_PATH.name
    config = load_config(config_path) if config_path.exists() else Config()
    settings = replace(config.topology, **(overrides or {}))
    if not (inventories := inventories or list(map(Path, settings.inventory))):
        raise UsageError("give --inventory FILE, or set topology.inventory in the config")
    inventory = read_inventory(inventories, layout.largest_rack(config), settings)
    conf = read_slurm_conf(folder)
    user, policy = _slurm_user(conf), policy_of(config, conf.default_partition)
    writer = _Writer(folder.absolute())
    chained = {name: writer.site_plugin(name) for name in plugins.PLUGINS.values()}

    with sole_writer(folder, writer.messages.append):
        writer.topology(inventory, config, conf, version, force)
    if not config_path.exists():
        writer.write(config_path, hooks.shipped(DEFAULT_PATH.name))
    stored = stored_form(policy, config_path.read_bytes())
    write_bytes(config_path.with_name(config_path.name + STORED_SUFFIX), stored)
    lines = ["TopologyPlugin=topology/block"]
    for key, name in plugins.PLUGINS.items():
        text = plugins.render_plugin(name, policy, version, user.pw_uid, chained[name])
        writer.plugin(name, text)
        lines.append(f"{key}=lua")
    for key, name in hooks.HOOKS.items():
        path = writer.folder / f"nvl-{name}"
        writer.write(path, hooks.render_hook(name, config, config_path), 0o755)
        lines.append(f"{key}={path}")
    check = writer.folder / f"nvl-{hooks.HEALTH_CHECK}"
    writer.write(check, hooks.render_hook(hooks.HEALTH_CHECK, config, config_path), 0o755)
    with file_errors(writer.folder / _SERVICES, "make"):
        (writer.folder / _SERVICES).mkdir(exist_ok=True)
    for name in hooks.SERVICES:
        text = hooks.render_service(name, user.pw_name, config_path)
        writer.write(writer.folder / _SERVICES / name, text)
    writer.state_folder(Path(config.daemon.state_dir), user)
    lines += ["JobFileAppend=1", "SchedulerParameters=batch_sched_delay=1"]
    return Installation(lines, writer.messages)


def _slurm_user(conf: SlurmConf) -> pwd.struct_passwd:
    """SlurmUser, who runs the daemon and the controller's hook."""
    for name in (conf.settings.get("slurmuser", "slurm"), "slurm"):
        try:
            return pwd.getpwnam(name)
        except KeyError:
            continue
    return pwd.getpwuid(0)


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.messages: list[str] = []

    def write(self, path: Path, text: str, mode: int = 0o644) -> None:
        if not path.exists() or read_text(path) != text:
            write_text(path, text, mode)
            self.messages.append(f"wrote {path}")

    def topology(
        self,
        inventory: Inventory,
        config: Config,
        conf: SlurmConf,
        version: tuple[int, ...],
        force: bool,
    ) -> None:
        file, installed = store.to_write(self.folder, version), Topology()
        with contextlib.suppress(FileError):  # such as a tree, which the backup keeps
            installed = file.topology()
        known = conf.nodes or None
        wanted, findings = layout.propose(
            inventory, config, version, installed, known, conf.ranks_by_block
        )
        warnings = lint.enforce(findings, force)
        # slurm.conf is about to be edited, so these may yet be added.
        warnings += (
            [each.text for each in lint.unknown_nodes(wanted, known, version)] if known else []
        )
        self.messages += [f"warning: {text}" for text in warnings]
        if wanted != installed:
            file.begin(file.render(wanted))
            backup = file.commit()
            self.messages += [f"kept the old {file.path.name} as {backup}"] * bool(backup)
            self.messages.append(f"wrote {file.path}")

    def site_plugin(self, name: str) -> Path | None:
        """Where the site's own plugin of this name is, or will be, kept."""
        kept = self.folder / f"{name}.site.lua"
        if kept.exists() and self._is_sites(name):
            raise FileError(kept, f"{name}.lua is not ours either: merge the two into this one")
        return kept if kept.exists() or self._is_sites(name) else None

    def plugin(self, name: str, text: str) -> None:
        path = self.folder / f"{name}.lua"
        if self._is_sites(name):
            self._copy(path, path.with_suffix(".site.lua"))
            self.messages.append(f"the site's own {name} plugin runs from there, before ours")
        self.write(path, text)

    def state_folder(self, path: Path, owner: pwd.struct_passwd) -> None:
        if path.exists():
            return
        try:
            path.mkdir(0o700, parents=True)
            os.chown(path, owner.pw_uid, owner.pw_gid)
        except OSError as error:
            self.messages.append(
                f"could not set up {path} ({error.strerror}): make it, owned by {owner.pw_name}"
            )

    def _is_sites(self, name: str) -> bool:
        path = self.folder / f"{name}.lua"
        return path.exists() and not read_text(path).startswith(plugins.HEADER)

    def _copy(self, path: Path, to: Path) -> None:
        with file_errors(to, "write"):
            shutil.copy2(path, to)
        self.messages.append(f"kept the old {path.name} as {to}")
