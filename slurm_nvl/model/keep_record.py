"""What is stored of a job's kept folder, for its next run, for nvl-srun and for `why`."""

from __future__ import annotations

from dataclasses import dataclass, field

KEEP_VARIABLE = "SLURM_NVL_KEEP"  # the job's folder on each node
RECORD_VARIABLE = "SLURM_NVL_KEEP_RECORD"  # the record's path, for nvl-srun
LONGEST_STAY = 3600  # seconds for which a folder waits for its job

Address = tuple[str, int]  # a host and a TCP port


@dataclass
class Generation:
    """The finished files of every rank at one moment."""

    number: int  # the microsecond at which it was made, so that no run uses another's
    saved: float  # when the job finished writing them
    largest: int  # the bytes of the rank that has the most
    holders: list[list[str]]  # by rank: the nodes that may have its files
    safe: bool = False  # each rank's files are on a second node, if the job has one
    restores: int = 0  # how often the job has been started from it


@dataclass
class SaveHistory:
    """How many files the job's last saves have added. A key is "RANK SHAPE"; see policy/keep."""

    counts: dict[str, list[int]] = field(default_factory=dict)  # the latest last
    last: list[str] = field(default_factory=list)  # the keys of the last save
    regular: list[str] = field(default_factory=list)  # those that the one before it had too
    names_differ: bool = False  # the ranks have given one save different numbers, such as times


@dataclass
class KeepRecord:
    """Only the job's owner may read it, as it has the secret of the job's connections."""

    format: int = 1
    cluster: str = ""
    folder: str = ""  # on each node. The job's own files are in a folder inside it
    secret: str = ""
    coordinator: Address = ("", 0)
    nodes: list[str] = field(default_factory=list)  # by rank
    addresses: dict[str, Address] = field(default_factory=dict)  # of each node that has any files
    generations: list[Generation] = field(default_factory=list)  # the newest first
    history: SaveHistory = field(default_factory=SaveHistory)
    emptied: str = ""  # why the last restart found its folders empty, if it did
    trouble: str = ""  # why the newest save has no copy, if it has none


def record_name(job_id: str) -> str:
    return f".slurm-nvl-{job_id}.keep.json"
