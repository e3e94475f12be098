"""The rules of the kept folder: when a save is whole, who copies it, and when it is dropped."""
