"""What a lab is made of, and where things are inside it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.lab.host import SYSTEM_PATH
from slurm_nvl.model.racks import Inventory, numbered_racks
from slurm_nvl.model.settings import Shape

USER, USER_ID = "researcher", 1000
USER_HOME = f"/home/{USER}"
CONTROLLER = "lab"  # its host name
MAX_RACKS = 32
RUNTIMES = ("namespaces", "docker", "vm")
SITES = ("plain", "production", "configless")
SHAPE = Shape()

SLURM_DIR = Path("/etc/slurm")
CONFIGLESS_DIR = Path("/opt/site/etc/slurm")  # which that site's nodes do not see
CODE_DIR = Path("/opt/slurm-nvl")
VM_CODE_DIR = Path("/opt/lab")  # which leaves CODE_DIR to the administrator's own installation
RUN_DIR = Path("/run/lab")
SPEC_FILE = RUN_DIR / "spec.json"
WATCHER_READY_FILE = RUN_DIR / "watcher.ready"  # made once the watcher follows every node's log
SCRATCH = Path("/scratch")
LOG_DIR = Path("/var/log/slurm")
CONTROLLER_PID_FILE = Path("/var/spool/slurmctld/pid")
BOOT = ["tini", "--", "python3", "-m", "slurm_nvl.lab.boot"]
ENVIRONMENT = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "PYTHONPATH": str(CODE_DIR)}


def kernel_log(node: str) -> Path:
    return Path("/var/log/kernel") / node


def checks_folder(node: str) -> Path:
    """Return the folder that this node sees at CHECKS_FOLDER, where its hooks look."""
    return RUN_DIR / "checks" / node


@dataclass(frozen=True)
class Spec:
    racks: int = 3
    release: str = "24.11"
    stock: bool = False
    accounting: bool = False
    paper_racks: int = 0  # further racks with no slurmd, whose jobs stay CONFIGURING
    runtime: str = RUNTIMES[0]
    poll_interval: float = 0  # the daemon's, if not its default. The watchers' is then 0.4 of it
    site: str = SITES[0]
    slurmd_timeout: int = 0  # seconds, if not the site's own
    slurm_from: str = ""  # the prefix of a build of Slurm to run in place of Debian's
    rack_size: int = SHAPE.nodes

    @property
    def in_vm(self) -> bool:
        return self.runtime == "vm"

    @property
    def shape(self) -> Shape:
        """A rack keeps as many spares as a real one, unless they would be over a quarter of it."""
        spares = SHAPE.spares if self.rack_size >= 4 * SHAPE.spares else 1
        return Shape(nodes=self.rack_size, spares=spares)

    @property
    def code_dir(self) -> Path:
        return VM_CODE_DIR if self.in_vm else CODE_DIR

    @property
    def production(self) -> bool:
        return self.site == "production"

    @property
    def configless(self) -> bool:
        return self.site == "configless"

    @property
    def slurm_dir(self) -> Path:
        return CONFIGLESS_DIR if self.configless else SLURM_DIR

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables for all that runs outside the nodes."""
        if self.configless or self.slurm_from:  # a build may look anywhere for slurm.conf
            return {"SLURM_CONF": str(self.slurm_dir / "slurm.conf")}
        return {}

    @property
    def has_slurmdbd(self) -> bool:
        return self.accounting or self.production

    @property
    def cpu_nodes(self) -> list[str]:
        return ["cpu1", "cpu2"] if self.production else []

    @property
    def inventory(self) -> Inventory:
        return Inventory(numbered_racks(self.racks + self.paper_racks, self.rack_size))

    @property
    def nodes(self) -> list[str]:
        """The racks' nodes that have a slurmd."""
        return [node for rack in self.inventory.racks[: self.racks] for node in rack.nodes]

    def save(self, path: Path) -> None:
        """Write only what differs from the defaults, so that an earlier release can read it."""
        defaults = dataclasses.asdict(Spec())
        given = dataclasses.asdict(self).items()
        path.write_text(json.dumps({key: value for key, value in given if value != defaults[key]}))

    @classmethod
    def load(cls, path: Path) -> Spec:
        return cls(**json.loads(path.read_text()))
