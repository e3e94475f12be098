# slurm-nvl. Every key has a default. After a change, run 'slurm-nvl init' again
# and restart the daemon.
rack:
  nodes: 18
  gpus_per_node: 4
  spares: 2

# With this list, only these partitions are managed.
# partitions: [gpu]
# default_partition: gpu
