"""Telling the daemon that something has changed in Slurm. It is a hint, and may be lost."""

from __future__ import annotations

import contextlib
import socket

from slurm_nvl.model.errors import FileError
from slurm_nvl.model.protocol import Wake
from slurm_nvl.slurm.conf import read_own_controllers

_FOR_NO_JOB = Wake()


def wake_daemons(port: int, message: Wake = _FOR_NO_JOB) -> None:
    """Send each controller a datagram. It is plain text, so that a hook needs no library for it."""
    with contextlib.suppress(FileError):
        for address in read_own_controllers().addresses:
            with contextlib.suppress(OSError, UnicodeError):
                for family, kind, *_, to in socket.getaddrinfo(address, port, 0, socket.SOCK_DGRAM):
                    with contextlib.suppress(OSError), socket.socket(family, kind) as sender:
                        sender.sendto(message.job.encode() or b"wake", to)
