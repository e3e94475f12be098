"""Where a node's rack-mates listen."""

from __future__ import annotations

import re

from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.silence import Address
from slurm_nvl.slurm.commands import CommandBackend


class RackMates(CommandBackend):
    def rack_of(self, node: str) -> dict[str, Address]:
        """Return the IPv4 address of each slurmd in the node's block, or of the node's alone.

        sinfo would fetch every node of the cluster for this.
        """
        rack = next((rack.nodes for rack in self.topology().blocks if node in rack.nodes), (node,))
        listed = self._run("scontrol", "getaddrs", fold(rack))
        found = re.findall(r"^(\S+): ([0-9.]+):([0-9]+)$", listed, re.M)
        return {name: Address(host, int(port)) for name, host, port in found}
