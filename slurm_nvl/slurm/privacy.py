"""What Slurm's PrivateData keeps from the user who runs a command."""

from __future__ import annotations

import os

from slurm_nvl.model.errors import NvlError
from slurm_nvl.slurm.backend import Backend

_HIDES = {"jobs": "other users' jobs", "reservations": "reservations"}


def hidden_from_user(slurm: Backend) -> tuple[str, ...]:
    """Return, in words, what Slurm hides from this user.

    An operator sees everything, as root does, but only Slurm's database says who is one.
    """
    if os.geteuid() == 0:
        return ()
    settings = slurm.settings()
    if settings.get("SlurmUser", "").endswith(f"({os.geteuid()})"):
        return ()
    private = settings.get("PrivateData", "").split(",")
    return tuple(words for name, words in _HIDES.items() if name in private)


def require_reservations(slurm: Backend, question: str) -> None:
    """Raise NvlError if reservations are hidden. Call it before saying that we have none."""
    if _HIDES["reservations"] in hidden_from_user(slurm):
        raise NvlError(
            f"cannot tell whether {question}, as Slurm hides reservations from this user "
            "(PrivateData): run this as root or as the SlurmUser"
        )
