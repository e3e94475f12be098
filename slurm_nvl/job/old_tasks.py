"""A task that waits until some killed steps of its job have no task left on this node.

Slurm does not show which nodes a step has ended on, and a dead node can delay the kill for others.
The arguments are SlurmdSpoolDir, the seconds to wait at most, and the steps' numbers.
"""

from __future__ import annotations

import os
import sys
import time

from slurm_nvl.slurm import stepd

_GLANCE = 0.05  # seconds


def main() -> None:
    setting, seconds, *steps = sys.argv[1:]
    node, job = os.environ["SLURMD_NODENAME"], int(os.environ["SLURM_JOB_ID"])
    deadline = time.monotonic() + float(seconds)
    for owner, step, path in stepd.steps_on(node, stepd.spool_of(node, setting)):
        while owner == job and str(step) in steps and None in stepd.statuses_at(path):
            if time.monotonic() > deadline:
                sys.exit(1)
            time.sleep(_GLANCE)


if __name__ == "__main__":
    main()
