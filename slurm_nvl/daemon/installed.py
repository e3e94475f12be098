"""The daemon as a site runs it: with its back end, its ports, and its lease if need be."""

from __future__ import annotations

import logging
import socket
import time
from dataclasses import replace

from slurm_nvl.daemon.lease import Lease
from slurm_nvl.daemon.loop import Daemon
from slurm_nvl.daemon.reminders import Reminders
from slurm_nvl.daemon.roll_call import RollCall
from slurm_nvl.daemon.silences import NoRollCall, Silences
from slurm_nvl.daemon.wakeups import listen
from slurm_nvl.model.settings import Config
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.commands import CommandBackend
from slurm_nvl.slurm.conf import Controllers, read_own_controllers
from slurm_nvl.slurm.wake import wake_daemons

_SHARED_FOLDER = "slurm-nvl"  # in StateSaveLocation
_log = logging.getLogger(__name__)


def installed_daemon(config: Config) -> Daemon:
    controllers = read_own_controllers()
    if lease := lease_of(controllers, config):
        # A fence is renewed when half of its time is left, and that half must outlast a failover.
        longer = config.recovery.fence_lease + 2 * controllers.takeover_after
        config = replace(config, recovery=replace(config.recovery, fence_lease=longer))
    elif controllers.has_backup:
        _log.warning("StateSaveLocation is missing here: run the daemon on this machine only")
    port = config.daemon.wake_port
    return Daemon(
        config,
        _backend(config),
        lease=lease,
        listen=lambda: listen(port, time),
        call_the_roll=lambda: _roll_call(config),
        remind=Reminders(CommandBackend(config.daemon.command_timeout).addresses).follow,
    )


def _roll_call(config: Config) -> Silences:
    """Make the roll call, unless we only observe: a called node stops its jobs when cut off."""
    settings = config.daemon
    if not config.recovery.silence or settings.observe_only:
        return NoRollCall()

    def wake() -> None:
        if settings.wake_port:
            wake_daemons(settings.wake_port)

    return RollCall(config, CommandBackend(settings.command_timeout).addresses, wake)


def lease_of(controllers: Controllers, config: Config) -> Lease | None:
    """Return the lease, or None with a single controller or on a machine that is no controller."""
    here = socket.gethostname().partition(".")[0]
    # On a controller the folder may be missing for now, and the daemon then waits for it.
    is_one = any(name.partition(".")[0] == here for name in controllers.names)
    if not (controllers.has_backup and (is_one or controllers.state_folder.is_dir())):
        return None
    return Lease(controllers.state_folder / _SHARED_FOLDER, config.daemon.command_timeout)


def _backend(config: Config) -> Backend:
    """Return the configured back end. Unlike the one from `connect`, it sends no wake-ups."""
    if config.daemon.backend != "pyslurm":
        return CommandBackend(config.daemon.command_timeout)
    from slurm_nvl.slurm.pyslurm_backend import PyslurmBackend

    slurm = PyslurmBackend(config.daemon.command_timeout)
    slurm.require_usable()
    return slurm
