"""Commands and their output. No decisions are made here."""
