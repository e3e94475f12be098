"""Which node is to blame for a stall. A kind of evidence counts only if it names just one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from slurm_nvl.model.evidence import Evidence, Task

# Parts of the names of the kernel's functions in which a task waits for a disk or a file server.
_STORAGE = re.compile(
    r"nfs|^rpc_|lustre|ptlrpc|^(ll|cl|osc|mdc|ldlm)_|gpfs|cxi[A-Z]|ceph|fuse|request_wait_answer"
    r"|beegfs|weka|cifs|folio_wait|wait_on_page|io_schedule|balance_dirty|jbd2|^xfs_|^xlog_|^blk_"
    r"|rwsem_down|d_alloc_parallel|^percpu_rwsem"
)
_FEWEST_TO_COMPARE = 3


class Finding(NamedTuple):
    node: str  # empty if none is named
    why: str
    storage: bool = False  # then it is not a hang at all


def name_culprit(evidence: Evidence) -> Finding:
    def nodes_with(what: str) -> list[str]:
        return [n for n, tasks in evidence.tasks.items() if any(getattr(t, what) for t in tasks)]

    stopped, stuck = nodes_with("stopped"), nodes_with("stuck_in")
    waits = sorted({task.stuck_in for tasks in evidence.tasks.values() for task in tasks})
    if on_storage := [name for name in waits if _STORAGE.search(name)]:
        return Finding("", f"its tasks wait for storage, in {on_storage[0]}", storage=True)
    if len(evidence.unanswered) > 1:
        return Finding("", "no program starts on several of its nodes", storage=True)
    ras_errors, ras_warnings = _named_by_ras(evidence)
    kinds = (
        (list(evidence.suspects), "its probes find fault with it"),
        (evidence.unanswered, "no program starts there"),
        (stopped, "its tasks there are stopped"),
        (stuck, "its tasks there are stuck in the kernel"),
        (ras_errors, "NCCL misses its ranks there"),
        (ras_warnings, "NCCL finds its ranks there out of step"),
        (list(_odd_nodes(evidence)), "its ranks there differ from those of every other node"),
    )
    for nodes, why in kinds:
        if len(nodes) == 1:
            return Finding(nodes[0], why)
    return Finding("", "no node differs from all the others")


def _named_by_ras(evidence: Evidence) -> tuple[list[str], list[str]]:
    """The nodes that the report's errors list, and those that its warnings do."""
    errors, _, warnings = evidence.ras.partition("\nErrors\n")[2].partition("\nWarnings\n")

    def nodes(section: str) -> list[str]:
        found = set()
        for name in re.findall(r"\bon node ([\w.:-]*\w)", section):
            owners = [node for node, names in evidence.names.items() if name in names]
            if len(owners) != 1:
                return []
            found.add(owners[0])
        return sorted(found)

    return nodes(errors), nodes(warnings)


def _odd_nodes(evidence: Evidence) -> Iterator[str]:
    states = {node: _state_of_ranks(tasks) for node, tasks in evidence.tasks.items() if tasks}
    counts = Counter(states.values())
    if len(states) >= _FEWEST_TO_COMPARE and len(counts) == 2:
        yield from (node for node, state in states.items() if counts[state] == 1)


def _state_of_ranks(tasks: list[Task]) -> frozenset[str]:
    """Return what a node's ranks are doing: "spins", or the kernel function that one waits in."""
    launched = [task for task in tasks if not task.rank.startswith("s")] or tasks
    # A rank is its busiest process, which leaves out launchers, data loaders and loggers.
    busiest = {task.rank: task for task in sorted(launched, key=lambda task: task.cpu_time)}
    return frozenset("spins" if task.spins else task.waits_in for task in busiest.values())
