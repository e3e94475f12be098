"""What runs on a compute node, as root: the watcher, its side of the roll call, and the Epilog."""
