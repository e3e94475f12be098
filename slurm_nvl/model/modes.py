"""How strictly the segment rule is applied. It is not in settings.py, which is slow to import."""

MODES = ("enforce", "advise", "off")  # strictest first
