"""The ways of running a cluster that are compared, and what the simulator takes for granted."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache

from slurm_nvl.model.errors import Refused
from slurm_nvl.model.settings import Config, Shape
from slurm_nvl.model.spans import span
from slurm_nvl.policy.segments import Limits, Request, decide

RELEASES = ("24.11", "26.05")


@dataclass(frozen=True)
class SimulatedPolicy:
    name: str
    meaning: str
    blocks: bool = True
    whole_racks: bool = False
    spares: bool = False
    recovery: bool = False
    lending: bool = False
    defrag: bool = False
    standby: int = 0  # in each segment that is a whole slice
    own_segments: bool = False  # users give --segment for jobs of whole slices, and expedite
    lemons: bool = False
    as_configured: bool = False  # spares are held as the config says. The others hold them all
    evicts: bool = False  # the site names all small jobs as borrowers


_OURS = {"spares": True, "recovery": True}
POLICIES = {
    policy.name: policy
    for policy in (
        SimulatedPolicy("no-topology", "Slurm knows no racks", blocks=False),
        SimulatedPolicy("stock-blocks", "the block plugin, with no segments"),
        SimulatedPolicy(
            "whole-racks", "large jobs take every node of their racks", whole_racks=True
        ),
        SimulatedPolicy("slices", "segments, and spares that stay idle", spares=True),
        SimulatedPolicy("recovery", "slices, with restarts in place", **_OURS),
        SimulatedPolicy(
            "lending", "recovery, with spares lent to borrowers", **_OURS, lending=True
        ),
        SimulatedPolicy(
            "defrag", "lending, with defragmentation", **_OURS, lending=True, defrag=True
        ),
    )
}
_STOCK_AT_ITS_BEST = SimulatedPolicy(
    "stock-segments", "users give --segment, and expedite where they can", own_segments=True
)
_LEMONS = replace(
    POLICIES["defrag"], name="lemons", meaning="defrag, with lemons as the spares", lemons=True
)
_DEFAULT = SimulatedPolicy(
    "default",
    "what init sets up: a spare where a large job runs",
    **_OURS,
    lending=True,
    lemons=True,
    as_configured=True,
)
_EVICTING = replace(
    _DEFAULT, name="evicting", meaning="default, where all small jobs may be evicted", evicts=True
)
_STANDBYS = [
    SimulatedPolicy(
        f"standby-{count}", f"recovery, with {words} in each slice", **_OURS, standby=count
    )
    for count, words in ((1, "one standby"), (2, "two standbys"))
]
# Stock's come first, and each of ours follows the one that it builds on.
ALL_POLICIES = {
    policy.name: policy
    for policy in sorted(
        (*POLICIES.values(), _STOCK_AT_ITS_BEST, _LEMONS, *_STANDBYS, _DEFAULT, _EVICTING),
        key=lambda p: p.spares,
    )
}
USUAL_POLICIES = [
    name for name, policy in ALL_POLICIES.items() if not (policy.standby or policy.evicts)
]


@dataclass(frozen=True)
class Mishaps:
    """What a fault costs before it is known, and what befalls jobs with no fault. In seconds."""

    crash_share: float = 0  # of the faults: those that no health check can report
    our_dead_node: float = 30  # until such a node is missed
    stock_dead_node: float = 300
    hangs_per_fault: float = 0
    our_hang: float = 720  # until a hang is noticed
    stock_hang: float = 1800
    failing_share: float = 0  # of the jobs: those that fail by themselves
    hold: float = 10
    prolog_and_epilog: float = 0

    def notice(self, ours: bool) -> float:
        """Return the mean seconds until a fault is noticed, over all faults."""
        return self.crash_share * (self.our_dead_node if ours else self.stock_dead_node)

    def in_words(self) -> str:
        return (
            f"{self.crash_share:.0%} of faults are crashes, which slurm-nvl notices in "
            f"{self.our_dead_node:g} s and stock Slurm in {self.stock_dead_node:g} s; every policy "
            "sees the others at once. For every 100 faults "
            f"{100 * self.hangs_per_fault:.0f} jobs hang, and restart on their "
            f"nodes after {span(self.our_hang)}, or under stock Slurm {span(self.stock_hang)}. "
            f"{self.failing_share:.0%} of jobs fail by themselves, and keep their nodes for "
            f"{self.hold:g} s. Each start costs {self.prolog_and_epilog:g} s of prolog and epilog."
        )


# docs/admin/planning.md says which of these are measured, and which assumed.
USUAL_MISHAPS = Mishaps(
    crash_share=0.2, hangs_per_fault=1 / 9, failing_share=0.1, prolog_and_epilog=1
)


@dataclass(frozen=True)
class Assumptions:
    """What the simulator takes for granted. Times are in seconds."""

    checkpoint_interval: float = 3600
    restart_time: float = 300
    cut_loss: float = 0.43
    requeue_delay: float = 147  # this and the next are the plain lab's figures
    recovery_time: float = 3
    backfill_depth: int = 100
    defrag_look: float = 600  # after a search for moves has found none, the wait until the next
    release: str = RELEASES[0]
    swap_saves: float = 60  # of restart_time: epilogs, prologs and unpacking containers
    mishaps: Mishaps = Mishaps()
    keep_interval: float = 0  # between saves to a kept folder, under our policies. 0 for none
    keep_lag: float = 15  # from such a save until its copy is safe
    keep_restore: float = 15  # what bringing the folders back adds to a restart

    @property
    def swap_time(self) -> float:
        return max(0, self.restart_time - self.swap_saves)

    @property
    def swaps_in_words(self) -> str:
        return (
            "Standbys go to the jobs whose segments are whole slices, and those start only in "
            f"racks that have so many idle spares. A swap takes {span(self.swap_time)}, and loses "
            "the same work as a restart."
        )

    @property
    def _keeping_in_words(self) -> str:
        return (
            "Under slurm-nvl's recovery, every job also saves to a kept folder every "
            f"{span(self.keep_interval)}, at no cost. A save is safe {span(self.keep_lag)} later, "
            f"and bringing it back adds {span(self.keep_restore)} to a restart. It is lost if the "
            "job has no other node, loses two at once, or waits for over an hour."
        )

    @property
    def packs_single_nodes(self) -> bool:
        """Whether the block plugin places -N1 jobs. 26.05 gives them the first free node."""
        return self.release < "26.05"

    @property
    def can_expedite(self) -> bool:
        return self.release >= "26.05"

    def in_words(self, config: Config) -> list[str]:
        singles = "" if self.packs_single_nodes else " and a one-node job to the first free node"
        return [
            f"Slurm {self.release} is modelled: jobs have whole nodes and start in order of "
            f"submission, a segment goes to the tightest rack{singles}, and "
            "the first job that waits has nodes kept for it. Up to "
            f"{self.backfill_depth} others are backfilled by their time limits. There is no fair "
            "share, limit or preemption.",
            f"A job checkpoints every {span(self.checkpoint_interval)} at no cost, loses the work "
            f"since then when it is stopped, and spends {span(self.restart_time)} on each restart. "
            "A movable job also checkpoints when signalled. No job reaches its time limit.",
            *[self._keeping_in_words] * bool(self.keep_interval),
            f"A job with any group cut across racks runs {self.cut_loss:.0%} slower.",
            "Where a job's groups are not known, they are drawn: none for 40% of jobs, 2 nodes for "
            "30%, and 8 and 16 nodes for 15% each, or what divides the job's size.",
            self.mishaps.in_words(),
            f"Every failed node is drained. A requeued job waits {self.requeue_delay:g} s and "
            "keeps its place. One that is expedited, which takes 26.05, goes first at once. A "
            f"recovery takes {self.recovery_time:g} s.",
            f"Under whole-racks, a job of some slices of {config.rack.slice} takes as many racks "
            "and ends that much sooner. Other jobs are as under stock-blocks.",
            "A job that the segment rule would refuse, or would give a rack's spares, is cut into "
            "the largest equal segments.",
            "Moves are sought only for the first waiting job, and after a refusal not again for "
            f"{span(self.defrag_look)}.",
        ]


@cache
def shaped(policy: SimulatedPolicy, shape: Shape, nodes: int, group: int) -> tuple[int, int, int]:
    """Return a job's nodes, segment (0 for none) and group under a policy."""
    if policy.whole_racks and nodes % shape.slice == 0:
        return nodes // shape.slice * shape.nodes, shape.nodes, shape.nodes if group > 1 else 1
    if policy.own_segments and nodes % shape.slice == 0:
        return nodes, shape.slice, group
    if not policy.spares:
        return nodes, 0, group
    gpus = group * shape.gpus_per_node if group > 1 else None
    try:
        # No rack gives up its spares here, so a job that would take them is split.
        limits = Limits(shape.nodes, shape.slice, shape.gpus_per_node, run_one_rack=False)
        segment = decide(Request((nodes,), group=gpus), limits).segment
        if segment or nodes <= shape.slice * math.ceil(nodes / shape.nodes):
            return nodes, segment or 0, group
    except Refused:
        pass
    return nodes, max(size for size in range(1, shape.slice + 1) if nodes % size == 0), group
