"""A run of the daemon that the controller's Epilog starts, ahead of cron's next."""

from __future__ import annotations

import logging
import logging.handlers
import os
import time
from pathlib import Path

from slurm_nvl.config import load_config
from slurm_nvl.daemon.state import lack_of_space
from slurm_nvl.files.logs import start_logging
from slurm_nvl.files.state import set_aside
from slurm_nvl.files.text import is_special
from slurm_nvl.model.errors import NvlError
from slurm_nvl.model.settings import Config

LOG_NAME = "hook.log"

_FENCE_TIME = 2  # seconds that the job's nodes are given to make the fence
_log = logging.getLogger(__name__)


def start_a_run(job_id: str) -> None:
    """Start a run of the daemon in the background, unless it could write no journal."""
    config = load_config()
    os.umask(0o077)
    try:
        path = Path(config.daemon.state_dir, LOG_NAME)
        if is_special(path):
            set_aside(path, ValueError("it is not a regular file"))
        file = logging.handlers.RotatingFileHandler(path, maxBytes=2**22, backupCount=1)
        start_logging(config.daemon.log_format, file)
    except OSError:
        return
    try:
        if not lack_of_space(config):
            _run_in_background(config)
    except NvlError as error:
        _log.warning("job %s: %s", job_id, error)


def _run_in_background(config: Config) -> None:
    """Fork a run outside the hook's process group, which Slurm ends after waiting for the hook."""
    parent_waits, child_is_free = os.pipe()
    if os.fork():
        os.close(child_is_free)
        os.read(parent_waits, 1)
        return
    os.setsid()
    os.close(child_is_free)
    time.sleep(_FENCE_TIME)
    from slurm_nvl.daemon.installed import installed_daemon  # not while Slurm waits

    installed_daemon(config).run_once()
