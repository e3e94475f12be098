"""What runs on the controller, as SlurmUser: the loop, its journal, and the roll call."""
