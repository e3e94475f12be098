"""The demo, benchmarks and soak, and the view of a lab that they share with the tests."""
