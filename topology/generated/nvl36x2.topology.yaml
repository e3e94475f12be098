# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 18
    blocks:
      - block: "d1"
        nodes: "gb[001-018]"
      - block: "d2"
        nodes: "gb[019-036]"
