"""One reader per source, all giving the same Inventory."""

from slurm_nvl.inventory.read import read_inventory

__all__ = ["read_inventory"]
