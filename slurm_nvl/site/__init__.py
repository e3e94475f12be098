"""The files that a site installs next to slurm.conf."""
