"""Rack-sized segments, spares and in-place recovery for NVL72 racks on unpatched Slurm."""

__version__ = "0.1.0"
