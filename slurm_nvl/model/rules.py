"""Which signals blame a node. A site's own rules come before these."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from slurm_nvl.model import xids
from slurm_nvl.model.outcomes import (
    FAILED as FAILED,
    HEALTHY as HEALTHY,
    OUTCOMES as OUTCOMES,
    RETIRING as RETIRING,
    SUSPECT as SUSPECT,
    VERDICTS as VERDICTS,
    verdict_for,
)

# Stored formats. The tag starts the cause in a node's report if the whole rack may have the
# fault, and the last is the whole cause of a suspect that only speaks for its rack.
SHARED_TAG = "fabric "
_SHARED_STORAGE = "storage "  # likewise, as the disk may be a storage server's
IMEX_NEEDS_RECOVERY = SHARED_TAG + "needs its IMEX domain recovered"


class RecoveryAction(NamedTuple):
    """What the driver says that a GPU needs. Each source has its own signal for it."""

    meaning: str
    outcome: str
    in_log: str
    in_xml: str
    in_dcgm: str


def _action(meaning: str, outcome: str, name: str) -> RecoveryAction:
    in_xml = "gpu-recovery-action" if name == "reset" else f"gpu-recovery-{name}"
    return RecoveryAction(meaning, outcome, f"xid-154-{name}", in_xml, f"dcgm-recovery-{name}")


RECOVERY_ACTIONS = RESET, DRAIN_AND_RESET, DRAIN_P2P, RECOVER_IMEX, NO_ACTION = (
    _action("a reset of the GPU or its bus, or a reboot", FAILED, "reset"),
    _action("Drain and Reset", RETIRING, "drain-and-reset"),
    _action("Drain P2P, which a change of bandwidth mode also sets", SUSPECT, "drain-p2p"),
    _action("Recover IMEX Domain", SUSPECT, "imex"),
    _action("None", HEALTHY, "none"),
)


class Rule(NamedTuple):
    pattern: str
    outcome: str
    meaning: str  # for docs/reference/health-rules.md, whose tables are made from these


# For every signal but the Xids and the recovery actions.
PROBE_RULES = (
    Rule("gpu-missing", FAILED, "fewer GPUs than `gpus_per_node`"),
    Rule("gpu-lost", FAILED, "a GPU has fallen off the bus, by `nvidia-smi` or the log"),
    Rule("gpu-not-started", SUSPECT, "the log says that the driver could not start a GPU"),
    Rule("gpu-unpowered", SUSPECT, "the log says that a GPU lacks a power cable, as Xid 54 does"),
    Rule("gpu-hot", SUSPECT, "a GPU is slowed down by heat"),
    Rule("gpu-inforom", SUSPECT, "a GPU's InfoROM is corrupt"),
    Rule("gpu-recovery-unknown", SUSPECT, "a recovery action that this release does not know"),
    Rule("memory-uncorrectable", FAILED, "such errors since the GPU's last reset"),
    Rule("memory-contained", RETIRING, "the same, where Xid 94 or Drain and Reset explains them"),
    Rule("memory-remap-failed", FAILED, "a row could not be remapped"),
    Rule("memory-unrepairable", FAILED, "the GPU says so"),
    Rule("memory-remap-pending", SUSPECT, "a row or page is replaced at the next reset"),
    Rule("memory-repair-pending", SUSPECT, "a channel or TPC is replaced at the next reset"),
    Rule("memory-worn", SUSPECT, "SRAM errors over NVIDIA's limit, or a bank with no spare row"),
    Rule("fabric-error", FAILED, "the state is Completed, and the status is not Success"),
    Rule("fabric-no-links", FAILED, "a GPU has none of its NVLinks up"),
    Rule("fabric-not-ready", SUSPECT, "the state is not Completed"),
    Rule("fabric-unhealthy", SUSPECT, "a field under `health` shows a fault"),
    Rule("fabric-absent", SUSPECT, "a GPU is in no NVLink domain"),
    Rule("fabric-split", SUSPECT, "the node's GPUs are in different domains"),
    Rule("fabric-changed", SUSPECT, "the node's domain has changed since the boot"),
    Rule("nvlink-down", SUSPECT, "some links are down, or all while the fabric is not ready"),
    Rule("nvlink-slow", SUSPECT, "a link is slower than the node's fastest"),
    Rule("nvlink-discovery", SUSPECT, "the log says `postRxDetLinkMask failed`"),
    Rule("nvlink-recovering", SUSPECT, "one link's counter has risen twice, last within two days"),
    Rule("imex-degraded", HEALTHY, "IMEX lacks some other node"),
    Rule("imex-stopped", HEALTHY, "on an idle node, or under one-node jobs"),
    Rule("imex-stopped-in-job", SUSPECT, "under a job that spans nodes"),
    Rule("imex-cut-off", SUSPECT, "it is connected, both ways, to at most half of the READY nodes"),
    Rule("dcgm-gpu-lost", FAILED, "as `gpu-lost`"),
    Rule("dcgm-memory-uncorrectable", FAILED, "as `memory-uncorrectable`"),
    Rule("dcgm-memory-contained", RETIRING, "as `memory-contained`"),
    Rule("dcgm-memory-remap-failed", FAILED, "as `memory-remap-failed`"),
    Rule("dcgm-memory-unrepairable", FAILED, "as `memory-unrepairable`"),
    Rule("dcgm-power", HEALTHY, "power throttling, which a busy rack does by design"),
    Rule("dcgm-imex", HEALTHY, "IMEX is not up, which the `imex` probe judges"),
    Rule("dcgm-link-recovered", HEALTHY, "a link has once recovered; see `nvlink-recovering`"),
    Rule("dcgm-harmless-xid", HEALTHY, "DCGM has seen an Xid that is healthy"),
    Rule("dcgm-off", HEALTHY, "it is not running, or has had no `dcgmi health -s a`"),
    Rule("dcgm-warning", SUSPECT, "any other incident that DCGM calls a warning"),
    Rule("dcgm-failure", SUSPECT, "any other that it calls a failure, which may be a peer's"),
    Rule("ib-missing", FAILED, "one of `health.ports` is not active, or fewer than `ib_ports` are"),
    Rule("ib-down", SUSPECT, "a port that was active is not"),
    Rule("ib-flapping", SUSPECT, "a port has gone down three times within a day"),
    Rule("ib-slow", SUSPECT, "a port is under its earlier rate, or that of a needed port like it"),
    Rule("nic-failed", RETIRING, "mlx5 logs a fatal error, or that its firmware does not answer"),
    Rule("nic-cable", SUSPECT, "mlx5 logs an error of a cable or its module"),
    Rule("disk-dead", RETIRING, "the kernel has given up on an NVMe drive"),
    Rule("raid-failed", RETIRING, "a RAID 0 has lost a drive"),
    Rule("raid-degraded", SUSPECT, "another RAID has"),
    Rule("disk-read-only", RETIRING, "ext4, XFS or Btrfs has stopped writing, after an error"),
    Rule("cpu-soft-lockup", SUSPECT, "a CPU was stuck in the kernel, which a job can bring about"),
    Rule("spool-unusable", FAILED, "`SlurmdSpoolDir` is gone or read-only, so no task can start"),
    Rule("hung-imex", SUSPECT, "that probe waits for the other nodes"),
    Rule("hung-*", FAILED, "a probe has passed `health.probe_timeout`"),
    Rule("script-*", FAILED, "one of `health.scripts` has exit status 1"),
    Rule("old-*", SUSPECT, "it was logged before the node's first check, maybe before a repair"),
    Rule("unreadable-*", SUSPECT, "output that cannot be read, or a script's other failure"),
)

# A signal's own name decides, or else the first pattern that matches it. Any other is suspect.
RULES = {
    **{name: group.outcome for group in xids.GROUPS for name in group.signals},
    **{name: a.outcome for a in RECOVERY_ACTIONS for name in (a.in_log, a.in_xml, a.in_dcgm)},
    **{rule.pattern: rule.outcome for rule in PROBE_RULES},
}
_PATTERNS = {pattern: outcome for pattern, outcome in RULES.items() if "*" in pattern}
_OF_THE_RACK = (RECOVER_IMEX.in_log, RECOVER_IMEX.in_xml, RECOVER_IMEX.in_dcgm)
_SHARED = ("xid-74-fatal", "ib-missing", "disk-read-only", *_OF_THE_RACK)


class Signal(NamedTuple):
    """Something that a probe saw."""

    name: str
    text: str

    @property
    def shared(self) -> bool:
        """Whether the rack may share it. It then blames a node only if no rack-mate has one."""
        return self.name.startswith("fabric-") or self.name in _SHARED

    @property
    def cause(self) -> str:
        """Its text for a report. A shared signal's starts with a tag, however worded."""
        if self.name in _OF_THE_RACK:
            return IMEX_NEEDS_RECOVERY
        return SHARED_TAG + self.text if self.shared and not may_be_shared(self.text) else self.text

    def outcome(self, site_rules: Mapping[str, str]) -> str:
        ours = RULES.get(self.name) or self._first_match(_PATTERNS) or SUSPECT
        return self._first_match(site_rules) or ours

    def verdict(self, site_rules: Mapping[str, str]) -> str:
        return verdict_for(self.outcome(site_rules))

    def _first_match(self, rules: Mapping[str, str]) -> str | None:
        return next((said for name, said in rules.items() if fnmatchcase(self.name, name)), None)


def worst_outcome(signals: Iterable[Signal], site_rules: Mapping[str, str]) -> tuple[str, str]:
    """Return the worst outcome and its cause, preferring the node's own to a shared one."""

    def weight(signal: Signal) -> tuple[int, bool]:
        return OUTCOMES.index(signal.outcome(site_rules)), not signal.shared

    worst = max(signals, key=weight, default=None)
    outcome = worst.outcome(site_rules) if worst else HEALTHY
    return outcome, worst.cause if worst and outcome != HEALTHY else ""


def reconciled(signals: list[Signal]) -> list[Signal]:
    """Return one node's signals, with memory errors renamed if the driver has contained them.

    The counters of uncorrectable errors include those that the driver has contained. One that it
    has not contained fails the node by its own Xid and recovery action.
    """
    contained = {DRAIN_AND_RESET.in_log, DRAIN_AND_RESET.in_xml, DRAIN_AND_RESET.in_dcgm}
    contained |= {"xid-94", "old-xid-94"}
    if contained.isdisjoint(signal.name for signal in signals):
        return signals
    renamed = {f"{by}memory-uncorrectable": f"{by}memory-contained" for by in ("", "dcgm-")}
    return [Signal(renamed.get(name, name), text) for name, text in signals]


def may_be_shared(cause: str) -> bool:
    """Whether a report's cause says that the whole rack may have the fault."""
    return cause.startswith((SHARED_TAG, _SHARED_STORAGE))
