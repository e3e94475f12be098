"""The time, as something that a test can supply. The standard module `time` is such a clock."""

from __future__ import annotations

from typing import Protocol


class Clock(Protocol):
    def time(self) -> float:
        """Seconds since the epoch, as Slurm's times are."""

    def monotonic(self) -> float:
        """Seconds that never go backwards, for intervals."""

    def sleep(self, seconds: float, /) -> None:
        """Return after `seconds`."""
