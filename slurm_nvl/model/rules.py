"""Which signals blame a node. A site's own rules come before these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

HEALTHY, SUSPECT, FAILED = VERDICTS = ("healthy", "suspect", "failed")

# Starts the cause in a node's report if the whole rack may have the fault. It is a stored format.
SHARED_TAG = "fabric "

# The first pattern that matches a signal's name decides, and one that none matches is suspect.
RULES = {
    **{f"xid-{number}": FAILED for number in (48, 64, 79, 95, 119, 120, 140, 143)},
    "xid-*-fatal": FAILED,
    "xid-154-reset": FAILED,
    # An application's fault, or the echo of a fault elsewhere in the rack.
    **{f"xid-{number}": HEALTHY for number in (13, 31, 43, 45, 137)},
    "xid-145-nonfatal": HEALTHY,
    "xid-149-peer": HEALTHY,
    "xid-154-none": HEALTHY,
    "gpu-missing": FAILED,
    "gpu-lost": FAILED,
    "gpu-recovery-action": FAILED,
    "memory-uncorrectable": FAILED,
    "memory-remap-failed": FAILED,
    "fabric-error": FAILED,
    "ib-missing": FAILED,
    "imex-degraded": HEALTHY,
    "imex-stopped": HEALTHY,
    "dcgm-off": HEALTHY,
    "hung-imex": SUSPECT,  # it waits for the other nodes
    "hung-*": FAILED,
    "script-*": FAILED,
}


class Signal(NamedTuple):
    """Something that a probe saw."""

    name: str
    text: str

    @property
    def shared(self) -> bool:
        """It blames a node only if no other in the rack has such a signal."""
        return self.name.startswith("fabric-")

    @property
    def cause(self) -> str:
        """Its text as a report holds it: with the tag, however the text is worded."""
        return SHARED_TAG + self.text.removeprefix(SHARED_TAG) if self.shared else self.text

    def verdict(self, site_rules: Mapping[str, str]) -> str:
        rules = (*site_rules.items(), *RULES.items())
        return next((said for name, said in rules if fnmatchcase(self.name, name)), SUSPECT)


def judge(signals: Iterable[Signal], site_rules: Mapping[str, str]) -> tuple[str, str]:
    """The worst verdict and its cause. A cause that the whole rack may share comes last."""

    def weight(signal: Signal) -> tuple[int, bool]:
        return VERDICTS.index(signal.verdict(site_rules)), not signal.shared

    worst = max(signals, key=weight, default=None)
    verdict = worst.verdict(site_rules) if worst else HEALTHY
    return verdict, worst.cause if worst and verdict != HEALTHY else ""


def may_be_shared(cause: str) -> bool:
    """Whether a report's cause has the tag."""
    return cause.startswith(SHARED_TAG)
