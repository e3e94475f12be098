"""The cluster and its jobs in figures and sentences, for people to read."""
