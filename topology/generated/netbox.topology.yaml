# Written by slurm-nvl from the rack inventory. Change the inventory, not this file.
---
- topology: "nvl"
  cluster_default: true
  block:
    block_sizes:
      - 2
    blocks:
      - block: "Rack-A1"
        nodes: "t[11-12]"
      - block: "Rack-A2"
        nodes: "t[21-22]"
