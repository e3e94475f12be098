# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 18
    blocks:
      - block: "r01"
        nodes: "r01n[01-18]"
      - block: "r02"
        nodes: "r02n[01-06,08-18]"
