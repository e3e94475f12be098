"""The loop that turns plans into Slurm commands, and its journal."""
