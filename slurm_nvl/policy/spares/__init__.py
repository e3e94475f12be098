"""Reserving spare nodes in each rack, and lending the idle ones."""
