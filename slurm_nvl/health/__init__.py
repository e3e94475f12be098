"""Node probes, and verdicts on their output."""
