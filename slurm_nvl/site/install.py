"""Setting a site up: config, topology, plugins and hooks. slurm.conf is the administrator's."""

from __future__ import annotations

import os
import pwd
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.config import DEFAULT_PATH, load_config, named_path
from slurm_nvl.core.errors import FileError, SlurmError
from slurm_nvl.core.settings import Config
from slurm_nvl.files.text import read_text, write_bytes, write_text
from slurm_nvl.inventory import read_inventory
from slurm_nvl.site import hooks
from slurm_nvl.submit import plugins
from slurm_nvl.submit.policy import STORED_SUFFIX, policy_of, stored_form
from slurm_nvl.topology import render

_OLDEST = (24, 11)


@dataclass
class Installation:
    conf_lines: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


def install(
    inventories: Sequence[Path], folder: Path, version: tuple[int, ...], config_path: Path | None
) -> Installation:
    """All input is read and checked before the first write. No file of the site's is lost."""
    if version < _OLDEST:
        found = ".".join(map(str, version))
        raise SlurmError(f"slurm-nvl needs Slurm 24.11 or later, and this is {found}: upgrade it")
    if not folder.is_dir():
        raise FileError(folder, "there is no such folder: name Slurm's with --slurm-dir")
    if (folder / "topology.yaml").exists():
        raise FileError(
            folder / "topology.yaml", "Slurm would read this instead of our topology: move it away"
        )
    config_path = named_path(config_path) or folder / DEFAULT_PATH.name
    config = load_config(config_path) if config_path.exists() else Config()
    inventory = read_inventory(inventories, render.largest_rack(config))
    conf = read_text(folder / "slurm.conf") if (folder / "slurm.conf").exists() else ""
    user, policy = _slurm_user(conf), policy_of(config, _default_partition(conf))
    writer = _Writer(folder.absolute())
    chained = {name: writer.site_plugin(name) for name in plugins.PLUGINS.values()}

    if not config_path.exists():
        writer.write(config_path, hooks.shipped(DEFAULT_PATH.name))
    stored = stored_form(policy, config_path.read_bytes())
    write_bytes(config_path.with_name(config_path.name + STORED_SUFFIX), stored)
    writer.topology(render.render_conf(inventory, render.block_size(inventory, config)))
    lines = ["TopologyPlugin=topology/block"]
    for key, name in plugins.PLUGINS.items():
        text = plugins.render_plugin(name, policy, version, user.pw_uid, chained[name])
        writer.plugin(name, text)
        lines.append(f"{key}=lua")
    for key, name in hooks.HOOKS.items():
        path = writer.folder / f"nvl-{name}"
        writer.write(path, hooks.render_hook(name, config, config_path), 0o755)
        lines.append(f"{key}={path}")
    writer.state_folder(Path(config.daemon.state_dir), user)
    lines += ["JobFileAppend=1", "SchedulerParameters=batch_sched_delay=1"]
    return Installation(lines, writer.messages)


def _default_partition(conf: str) -> str | None:
    line = r'^\s*PartitionName="?([^\s"]+)[^#\n]*\sDefault="?(?:YES|TRUE|UP|1)\b'
    found = re.findall(line, conf.replace("\\\n", ""), re.I | re.M)
    return str(found[-1]) if found else None


def _slurm_user(conf: str) -> pwd.struct_passwd:
    """SlurmUser, who runs the daemon and the controller's hook."""
    named = re.findall(r'^\s*SlurmUser\s*=\s*"?([^\s#"]+)', conf, re.I | re.M)
    for name in [*named[-1:], "slurm"]:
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

    def topology(self, text: str) -> None:
        path = self.folder / "topology.conf"
        if path.exists() and read_text(path) != text:
            names = (path.with_name(f"{path.name}.{number}.bak") for number in range(1, 10**6))
            self._copy(path, next(name for name in names if not name.exists()))
        self.write(path, text)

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
        try:
            shutil.copy2(path, to)
        except OSError as error:
            raise FileError(to, f"cannot write it: {error.strerror}") from None
        self.messages.append(f"kept the old {path.name} as {to}")
