"""A fault of Slurm's that stops a whole cluster's accounting, and why we resize no job there.

A job that loses a node is resized, and gets a second row in the database. A requeue then makes the
controller forget that it has sent that row. If it sends it anew while the job is COMPLETING, the
two rows collide. slurmdbd refuses the message, and the controller repeats it for ever.
Anyone may requeue a job, and much else sends that row, so only the resize can be avoided.
"""

from __future__ import annotations

import re

from slurm_nvl.files.programs import run_all

# The first release that was seen to be free of it. 26.05.3's source still has the cause.
MENDED_IN = (26, 5, 5)
LONG_BACKLOG = 100  # records. A sound controller sends them within seconds
HELP = 'see "Accounting has stopped" in the runbook'

_PATIENCE = 10  # seconds


def backlog() -> int:
    """Return how many records the controller has yet to send to slurmdbd, or 0 if unknown."""
    ((_, result),) = run_all({"sdiag": ["sdiag"]}, _PATIENCE)
    found = re.search(r"^DBD Agent queue size: *(\d+)", result.output, re.M)
    return int(found[1]) if found else 0
