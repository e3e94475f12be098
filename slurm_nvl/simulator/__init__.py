"""The capacity model, the simulator, and their inputs and reports."""
