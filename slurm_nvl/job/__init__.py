"""What runs inside a job, as its owner. It may ask for a check, and never gives a verdict."""
