"""Run inside a lab: `daemon --once`, which kills itself at one point of its journal.

Point 2n-1 is after step n is journalled and before it is taken. Point 2n is after it is taken and
before its outcome is journalled. A step that is repeated counts once, since how often the scheduler
has to be woken depends on its timing.
"""

import os
import signal
import sys
from pathlib import Path

from slurm_nvl.config import load_config
from slurm_nvl.daemon.journal import Journal
from slurm_nvl.daemon.loop import Daemon
from slurm_nvl.slurm.commands import CommandBackend


class Fatal(Journal):
    points_left = int(sys.argv[1])
    taken = ()

    def begin(self, action):
        step = super().begin(action)
        self.kind, self.repeat = type(action).__name__, str(action) in self.taken
        self.taken += (str(action),)
        self.pass_point()
        return step

    def end(self, step, outcome):
        self.pass_point()
        super().end(step, outcome)

    def pass_point(self):
        self.points_left -= not self.repeat
        if not self.points_left:
            print(self.kind, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


config = load_config()
Daemon(config, CommandBackend(), journal=Fatal(Path(config.daemon.state_dir))).run_once()
