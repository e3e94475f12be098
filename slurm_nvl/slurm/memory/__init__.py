"""A Slurm in memory, with a clock of its own, for tests that need neither root nor a controller."""

from slurm_nvl.slurm.memory.backend import MemoryBackend
from slurm_nvl.slurm.memory.cluster import MemoryCluster

__all__ = ["MemoryBackend", "MemoryCluster"]
