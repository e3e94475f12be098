"""Block topology for Slurm."""
