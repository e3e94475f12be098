"""How strictly the segment rule is applied. Apart from the settings, which are slow to import."""

MODES = ("enforce", "advise", "off")  # strictest first
