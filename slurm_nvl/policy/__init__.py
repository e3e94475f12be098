"""The planners: pure functions from a snapshot to actions."""
