# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 2
    blocks:
      - block: "nvl-fc6d8af69e"
        nodes: "t[11-12]"
      - block: "nvl-6c3322ff5c"
        nodes: "t[21-22]"
