# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 9
    blocks:
      - block: "c01"
        nodes: "c01n[1-9]"
      - block: "c02"
        nodes: "c02n[1-9]"
