"""What a job's watchdog keeps, for its next run and for `why`."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Stall:
    at: int
    node: str = ""
    finding: str = ""  # why that node is named, or none is
    evidence: str = ""  # a file's name beside the output, or its whole path
    last_line: int = 0  # a checksum of where its output had got to, or 0
    fruitless: int = 0  # how many restarts in a row before it brought no progress


@dataclass
class ProgressRecord:
    """A job's rhythm and stalls. Lengths of time are in seconds, and 0 if unknown."""

    run: int = 0  # how often the job had been restarted
    written: int = 0
    last_progress: int = 0
    usual_pace: float = 0  # from one sign of progress to the next
    recent_pace: float = 0
    longest_pause: float = 0
    restarts_after: float = 0  # without progress
    warns_after: float = 0  # without progress or activity
    unwatched: str = ""  # why the watchdog cannot see its progress
    stalls: list[Stall] = field(default_factory=list)


def record_name(job_id: str) -> str:
    return f".slurm-nvl-{job_id}.json"
