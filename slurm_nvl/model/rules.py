"""Which signals blame a node. A site's own rules come before these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

HEALTHY, SUSPECT, FAILED = VERDICTS = ("healthy", "suspect", "failed")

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

    def verdict(self, site_rules: Mapping[str, str]) -> str:
        rules = (*site_rules.items(), *RULES.items())
        return next((said for name, said in rules if fnmatchcase(self.name, name)), SUSPECT)


def judge(signals: Iterable[Signal], site_rules: Mapping[str, str]) -> tuple[str, str]:
    """The worst verdict and its cause. A cause that the whole rack may share comes last."""

    def weight(signal: Signal) -> tuple[int, bool]:
        return VERDICTS.index(signal.verdict(site_rules)), not may_be_shared(signal.text)

    worst = max(signals, key=weight, default=None)
    verdict = worst.verdict(site_rules) if worst else HEALTHY
    return verdict, worst.text if worst and verdict != HEALTHY else ""


def may_be_shared(cause: str) -> bool:
    """It blames a node only if no other in the rack has it."""
    return cause.startswith("fabric ")
