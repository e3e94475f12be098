"""What the released commit offers, recorded by running it. No test may rewrite these records.

`names.json`, `commands.json` and `outputs.json` are what the functions of `surface.py` gave there.
`stored/` has what a lab of that commit had written in the middle of a recovery.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent
STORED = FOLDER / "stored"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
