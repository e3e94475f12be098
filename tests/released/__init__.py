"""What earlier releases offered and stored, recorded by running them. No test may rewrite these.

`commands.json` and `outputs.json` are what the functions of `surface.py` gave at 6320bfe. Each
folder has what a lab of that commit had written in the middle of a recovery.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent
STORED_V1 = FOLDER / "6320bfe"  # version 1 of the journal
STORED_V2 = FOLDER / "96fa89e"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
