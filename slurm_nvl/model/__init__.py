"""What the product talks about, and how each thing is stored. Nothing here does I/O."""
