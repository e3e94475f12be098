alerts:
  command: /bin/true
  gather: 0
daemon:
  log_format: json
health:
  kernel_log: /var/log/kernel/{node}
metrics:
  file: /tmp/nvl.prom
rack:
  gpus_per_node: 4
  nodes: 18
  spares: 2
topology:
  inventory: /etc/slurm/inventory.csv
  remote_shell: srun --quiet --no-allocate -w {node}
