"""Holding spare nodes, lending them, and steering small jobs to the nodes that slices leave."""
