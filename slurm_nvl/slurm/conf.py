"""What slurm.conf says, which is not what the controller has until it reconfigures."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from slurm_nvl.files import slurmconf
from slurm_nvl.files.text import read_text
from slurm_nvl.model.errors import FileError, HostlistError
from slurm_nvl.model.hostlist import expand


@dataclass
class SlurmConf:
    settings: dict[str, str] = field(default_factory=dict)  # keys in lower case
    nodes: set[str] = field(default_factory=set)
    default_partition: str | None = None

    @property
    def has_blocks(self) -> bool:
        return self.settings.get("topologyplugin", "").endswith("block")

    @property
    def ranks_by_block(self) -> bool:
        return "blockasnoderank" in self.settings.get("topologyparam", "").lower()


def read_slurm_conf(folder: Path) -> SlurmConf:
    """An empty one if the folder has none."""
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
