"""The commands in the docs. A block marked `sh` is run by a test."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M)


def run_here(script, folder, path=PATH, **variables):
    done = subprocess.run(
        ["timeout", "600", "bash", "-ec", script],
        cwd=folder,
        env=os.environ | {"PATH": path, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
