alerts:
  command: /bin/true
  gather: 0
health:
  kernel_log: /var/log/kernel/{node}
metrics:
  file: /tmp/nvl.prom
partitions:
- batch
- interactive
- preemptible
rack:
  nodes: 18
  spares: 2
