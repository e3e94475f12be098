# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 2
    blocks:
      - block: "nvl-b07239eb3e"
        nodes: "t[11-12]"
      - block: "nvl-e450dcfecd"
        nodes: "t[21-22]"
