"""Node probes, and the readers of their output. Nothing here changes a process or calls Slurm."""
