"""slurm-nvl with a fault: STEP kills it before that step, and "junk" spoils the file it writes."""

import os
import signal
import sys
from pathlib import Path

from slurm_nvl.cli.main import main
from slurm_nvl.slurm.commands import CommandBackend
from slurm_nvl.topology import render

faults = sys.argv.pop(1).split(",")
steps = []


def counted(function):
    def step(*arguments, **keywords):
        steps.append(function)
        if str(len(steps)) in faults:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)

    return step


Path.replace, Path.rename = counted(Path.replace), counted(Path.rename)
CommandBackend.control = counted(CommandBackend.control)
if "junk" in faults:
    render.HEADER = "junk"
main()
