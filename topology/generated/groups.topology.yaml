# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 18
      - 36
    blocks:
      - block: "a1"
        nodes: "a1n[01-18]"
      - block: "b1"
        nodes: "b1n[01-18]"
      - block: "a2"
        nodes: "a2n[01-18]"
