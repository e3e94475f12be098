"""What a lab is made of, and where things are inside it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from slurm_nvl.core.racks import Inventory, Rack
from slurm_nvl.core.settings import Shape

USER, USER_ID = "researcher", 1000
USER_HOME = f"/home/{USER}"
MAX_RACKS = 32
SHAPE = Shape()

SLURM_DIR = Path("/etc/slurm")
CODE_DIR = Path("/opt/slurm-nvl")
RUN_DIR = Path("/run/lab")
SPEC_FILE = RUN_DIR / "spec.json"
LOG_DIR = Path("/var/log/slurm")
CONTROLLER_PID_FILE = Path("/var/spool/slurmctld/pid")


def kernel_log(node: str) -> Path:
    return Path("/var/log/kernel") / node


@dataclass(frozen=True)
class Spec:
    racks: int = 3
    release: str = "24.11"
    stock: bool = False

    @property
    def inventory(self) -> Inventory:
        names = [f"r{rack:02}" for rack in range(1, self.racks + 1)]
        numbers = range(1, SHAPE.nodes + 1)
        return Inventory(tuple(Rack(r, tuple(f"{r}n{n:02}" for n in numbers)) for r in names))

    @property
    def nodes(self) -> list[str]:
        return [node for rack in self.inventory.racks for node in rack.nodes]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Spec:
        return cls(**json.loads(path.read_text()))
