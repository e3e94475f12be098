"""What the daemon's loop asks of the roll call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from slurm_nvl.model.silence import Silence
from slurm_nvl.model.snapshot import Snapshot


class Silences(Protocol):
    def follow(self, snapshot: Snapshot) -> None:
        """Learn which nodes to call."""

    def silences(self) -> Mapping[str, Silence]: ...

    def unanswered(self) -> Mapping[str, float] | None:
        """Return since when each node has missed its calls, or None if none has been made.

        Unlike `silences`, this has the nodes that this run of the daemon has never heard.
        """


class NoRollCall:
    def follow(self, snapshot: Snapshot) -> None:
        pass

    def silences(self) -> Mapping[str, Silence]:
        return {}

    def unanswered(self) -> None:
        return None
