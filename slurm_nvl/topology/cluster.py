"""A cluster's topology three ways: as proposed, as in its file, and as its controller has it."""

from __future__ import annotations

import contextlib
from functools import cached_property
from pathlib import Path

from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import Inventory, Topology
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.conf import SlurmConf, read_slurm_conf
from slurm_nvl.topology import layout, lint, store


class Cluster:
    """One cluster's files and controller. Each part is read once, when it is first needed."""

    def __init__(self, folder: Path, slurm: Backend, version: tuple[int, ...]) -> None:
        if not (folder / "slurm.conf").is_file():
            problem = "it has no slurm.conf: run this on the controller, or give --slurm-dir"
            raise FileError(folder, problem)
        self.folder, self.slurm, self.version = folder, slurm, version

    @cached_property
    def conf(self) -> SlurmConf:
        return read_slurm_conf(self.folder)

    @cached_property
    def live(self) -> Topology:
        return self.slurm.topology()

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return self.slurm.nodes()

    @cached_property
    def running(self) -> list[Job]:
        return [job for job in self.slurm.jobs().values() if job.on_nodes]

    @cached_property
    def known(self) -> set[str]:
        """The nodes that the controller will have after a reconfigure, which may add and remove."""
        joined = (n.name for n in self.nodes.values() if any("dynamic" in s for s in n.states))
        return {*self.conf.nodes, *joined}

    @property
    def installed(self) -> Topology:
        """The file's topology, or the controller's if the file is missing or broken."""
        with contextlib.suppress(FileError):
            if (filed := store.in_use(self.folder, self.version).topology()).blocks:
                return filed
        return self.live

    def propose(self, inventory: Inventory, config: Config) -> layout.Proposal:
        topology, findings = layout.propose(
            inventory, config, self.version, self.installed, self.known, self.conf.ranks_by_block
        )
        return layout.Proposal(topology, [*findings, *self.findings(topology)])

    def findings(self, topology: Topology) -> list[lint.Finding]:
        """Return the problems that loading this topology would cause on this cluster."""
        staying = {name: node for name, node in self.nodes.items() if name in self.known}
        return [
            *lint.unknown_nodes(topology, self.known, self.version),
            *lint.missing_nodes(topology, staying),
            *lint.doomed_jobs(self.running, self.known),
        ]
