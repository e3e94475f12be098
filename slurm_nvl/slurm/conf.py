"""What slurm.conf says, which is not what the controller has until it reconfigures."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.files import slurmconf
from slurm_nvl.files.places import DEFAULT_CONFIG, SHIPPED_FOLDER
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError, HostlistError
from slurm_nvl.model.hostlist import expand

_HOST = r"([^,()]+)(?:\(([^)]*)\))?"  # each one in ctl1(10.0.0.1),ctl2
_EARLIER_KEYS = (("controlmachine", "controladdr"), ("backupcontroller", "backupaddr"))


@dataclass
class SlurmConf:
    settings: dict[str, str] = field(default_factory=dict)  # keys in lower case
    nodes: set[str] = field(default_factory=set)
    default_partition: str | None = None

    @property
    def has_slurmdbd(self) -> bool:
        return self.settings.get("accountingstoragetype", "").endswith("slurmdbd")

    @property
    def has_blocks(self) -> bool:
        return self.settings.get("topologyplugin", "").endswith("block")

    @property
    def ranks_by_block(self) -> bool:
        return "blockasnoderank" in self.settings.get("topologyparam", "").lower()


def read_slurm_conf(folder: Path) -> SlurmConf:
    """Read the folder's slurm.conf, or return an empty SlurmConf if it has none."""
    path, conf = folder / "slurm.conf", SlurmConf()
    for line in slurmconf.lines(path, read_text(path) if path.exists() else ""):
        values = line.values
        if "partitionname" in values:
            if values.get("default", "").upper() in ("YES", "TRUE", "UP", "1"):
                conf.default_partition = values["partitionname"]
        elif "nodename" not in values:
            conf.settings |= values
        elif values["nodename"].upper() != "DEFAULT":
            try:
                conf.nodes.update(expand(values["nodename"]))
            except HostlistError as error:
                raise FileError(line.path, str(error), line.number) from None
    return conf


class Controllers(NamedTuple):
    names: tuple[str, ...] = ()  # the primary's first
    addresses: tuple[str, ...] = ()
    state_folder: Path = Path("/var/spool")  # StateSaveLocation
    takeover_after: int = 120  # SlurmctldTimeout

    @property
    def has_backup(self) -> bool:
        return len(self.names) > 1


def read_controllers(path: Path) -> Controllers:
    """Read the controllers from a slurm.conf. No node list is expanded, as hooks call this."""
    hosts, settings = dict[str, str](), dict[str, str]()
    for line in slurmconf.lines(path, read_text(path)):
        settings |= line.values
        hosts.update(re.findall(_HOST, line.values.get("slurmctldhost", "")))
    for name, address in () if hosts else _EARLIER_KEYS:
        if name in settings:
            hosts[settings[name]] = settings.get(address, "")
    default, timeout = Controllers(), settings.get("slurmctldtimeout", "")
    return Controllers(
        tuple(hosts),
        tuple(address or name for name, address in hosts.items()),
        Path(settings.get("statesavelocation", default.state_folder)),
        int(timeout) if timeout.isdecimal() else default.takeover_after,
    )


def read_own_controllers() -> Controllers:
    """Read the controllers from the slurm.conf that this machine's commands use, if any."""
    usual = Path(DEFAULT_CONFIG).parent, Path(SHIPPED_FOLDER)
    for path in (Path(os.environ.get("SLURM_CONF", "")), *(each / "slurm.conf" for each in usual)):
        if os.path.isfile(path):
            return read_controllers(path)
    return Controllers()
