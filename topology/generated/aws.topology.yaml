# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 2
    blocks:
      - block: "nvl-ec96b004ab"
        nodes: "t[11-12]"
      - block: "nvl-fa9f20fdb1"
        nodes: "t[21-22]"
