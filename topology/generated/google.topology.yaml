# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 2
    blocks:
      - block: "nvl-11747720cc"
        nodes: "t[11-12]"
      - block: "nvl-039fe05f81"
        nodes: "t[21-22]"
