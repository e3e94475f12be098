"""A pause is kept in Slurm, where every node sees it and only administrators can change it.

It is a reservation that is too far in the future to be in any job's way.
"""

from __future__ import annotations

import re

from slurm_nvl.core.snapshot import PAUSE
from slurm_nvl.slurm.client import Client


def pause(why: str, slurm: Client) -> None:
    slurm.control(
        "create",
        ReservationName=PAUSE,
        StartTime="now+3650days",
        Duration=1,
        Nodes="ALL",
        Users="root",
        Flags="OVERLAP,IGNORE_JOBS",
        Comment=re.sub(r"[^\w .,:;()/-]", " ", why)[:200],
    )


def resume(slurm: Client) -> None:
    slurm.control("delete", ReservationName=PAUSE)
