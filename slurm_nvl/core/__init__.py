"""Pure decisions: a snapshot goes in, actions come out. Nothing here does I/O."""
