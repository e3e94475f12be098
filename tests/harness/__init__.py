"""Clusters for the tests and the benchmarks to drive."""
