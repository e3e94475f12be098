"""The epilogs' part: hold the nodes of a job that has left RUNNING, before anyone takes them.

It does not judge why the job ended. The daemon does, and lifts the fence if no node is to blame.

    --fence-only  on a node: make the fence
    --wake        on the controller of a site that runs the daemon from cron: do a run's work now
"""

from __future__ import annotations

import logging
import logging.handlers
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from slurm_nvl.config import load_config
from slurm_nvl.daemon.clock import Clock
from slurm_nvl.daemon.executor import execute, log_step
from slurm_nvl.files.logs import start_logging
from slurm_nvl.files.state import set_aside
from slurm_nvl.files.text import is_special
from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.hostlist import expand
from slurm_nvl.model.settings import Config
from slurm_nvl.policy.recovery.at_exit import EndedJob, plan_exit
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.commands import connect

LOG_NAME = "hook.log"

_FENCE_TIME = 2  # seconds that the job's nodes are given to make the fence

_log = logging.getLogger(__name__)


def hold(
    environment: Mapping[str, str], config: Config, slurm: Backend, clock: Clock = time
) -> None:
    """Open an incident for the job that the epilog's environment describes, and fence its nodes."""
    job = EndedJob(
        environment["SLURM_JOB_ID"],
        environment.get("SLURM_JOB_USER", ""),
        frozenset(expand(environment["SLURM_JOB_NODELIST"])),
        environment.get("SLURM_JOB_RESERVATION", ""),
        int(environment.get("SLURM_JOB_START_TIME", 0)),
        environment.get("SLURM_JOB_EXIT_CODE") != "0",
    )
    held, listed = slurm.reservations(), slurm.job(job.id) if job.started else None
    for step in plan_exit(job, held, config, int(clock.time()), listed):
        execute(step, slurm)
        log_step(step)


def _recover_in_background(config: Config) -> None:
    """Do a cron run's work now. Slurm waits for the hook and ends its process group."""
    parent_waits, child_is_free = os.pipe()
    if os.fork():
        os.close(child_is_free)
        os.read(parent_waits, 1)
        return
    os.setsid()
    os.close(child_is_free)
    time.sleep(_FENCE_TIME)
    from slurm_nvl.daemon.installed import installed_daemon  # not before the fence: nodes wait

    installed_daemon(config).run_once()


def main() -> None:
    config = load_config()
    if "--fence-only" in sys.argv:
        hold(os.environ, config, connect(config))
        return
    os.umask(0o077)
    try:
        path = Path(config.daemon.state_dir, LOG_NAME)
        if is_special(path):
            set_aside(path, ValueError("it is not a regular file"))
        file = logging.handlers.RotatingFileHandler(path, maxBytes=2**22, backupCount=1)
        start_logging(config.daemon.log_format, file)
    except OSError:
        return  # with no journal there will be no recovery, so a fence would only idle the nodes
    from slurm_nvl.daemon.state import lack_of_space  # which a node has no need to import

    if lack_of_space(config):
        return  # likewise
    if config.daemon.start_from_hook:
        try:
            _recover_in_background(config)
        except NvlError as error:
            _log.warning("job %s: %s", os.environ["SLURM_JOB_ID"], error)


if __name__ == "__main__":
    main()
