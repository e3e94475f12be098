"""Released functions whose signatures the package no longer has, in terms of today's code.

`_moved.py` serves each under its old path.
"""

from __future__ import annotations

from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.scontrol import as_backend


def pause(why: str, slurm: Backend) -> None:
    as_backend(slurm).pause(why)


def resume(slurm: Backend) -> None:
    as_backend(slurm).unpause()
