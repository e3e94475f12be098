"""Whether a machine can be reached, found with no call to the controller."""

from __future__ import annotations

import socket

from slurm_nvl.model.silence import Address

_LIMIT = 0.4  # seconds. A kernel answers however busy its programs are


def knock(address: Address) -> bool:
    """Connect to a slurmd's port, and return whether the machine took or refused that."""
    try:
        socket.create_connection(address, _LIMIT).close()
    except ConnectionRefusedError:
        return True
    except OSError:
        return False
    return True
