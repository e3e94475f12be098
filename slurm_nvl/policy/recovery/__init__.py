"""Restarting a job that lost a node, in the same racks."""
