"""Asking NCCL's RAS, which it has from 2.24 on, about the whole job."""

from __future__ import annotations

import contextlib
import re
import socket
import time

ADDRESS = "localhost:28028"

_LIMIT, _MOST_BYTES = 3, 2**16  # the first is in seconds
# In the JSON of NCCL 2.28.7 and later. The text of earlier ones has counts only where they differ.
_COUNTS = re.compile(r'"collective_counts": *\{[^}]*}|up to operation \d+')


def report(address: str) -> str:
    """Return as much of its report as comes in time."""
    return _ask(address, b"VERBOSE STATUS\n")


def operation_counts(address: str) -> list[str]:
    """Return the first ranks' counts of collective operations. An older NCCL ignores the format."""
    return _COUNTS.findall(_ask(address, b"SET FORMAT json\nSTATUS\n"))


def _ask(address: str, commands: bytes) -> str:
    host, _, port = address.rpartition(":")
    said, deadline = b"", time.monotonic() + _LIMIT
    with (
        contextlib.suppress(OSError, ValueError, OverflowError),
        socket.create_connection((host.strip("[]"), int(port)), _LIMIT) as connection,
    ):
        connection.sendall(b"TIMEOUT 1\n" + commands)
        while len(said) < _MOST_BYTES:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (more := connection.recv(_MOST_BYTES)):
                break
            said += more
    return said[:_MOST_BYTES].decode(errors="replace")
