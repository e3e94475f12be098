"""Which node is to blame for a stall. A kind of evidence counts only if it names just one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from slurm_nvl.model.evidence import Evidence, Task

# Parts of the names of the kernel's functions in which a task waits for a disk or a file server.
_STORAGE = re.compile(
    r"nfs|^rpc_|lustre|ptlrpc|^(ll|cl|osc|mdc|ldlm)_|gpfs|cxi[A-Z]|ceph|fuse|request_wait_answer"
    r"|beegfs|weka|cifs|folio_wait|wait_on_page|io_schedule|balance_dirty|jbd2|^xfs_|^xlog_|^blk_"
    r"|rwsem_down|d_alloc_parallel|^percpu_rwsem"
)
_FEWEST_TO_COMPARE = 3
# In NCCL's RAS report:
_ON_NODE = re.compile(r"\bon node ([\w.:-]*\w)")
_IN_A_MISMATCH = re.compile(r"  (Rank \d|\d+ ranks )")
_LAUNCHED = re.compile(r"launched (?:up to operation (\d{1,18})|any operations)")


class Finding(NamedTuple):
    node: str  # empty if none is named
    why: str
    storage: bool = False  # then it is not a hang at all

    @property
    def sentence(self) -> str:
        return f"{self.node or 'No node'} is named: {self.why}."


def name_culprit(evidence: Evidence) -> Finding:
    def nodes_with(what: str) -> list[str]:
        return [n for n, tasks in evidence.tasks.items() if any(getattr(t, what) for t in tasks)]

    stopped, stuck = nodes_with("stopped"), nodes_with("stuck_in")
    waits = sorted({task.stuck_in for tasks in evidence.tasks.values() for task in tasks})
    if on_storage := [name for name in waits if _STORAGE.search(name)]:
        return Finding("", f"its tasks wait for storage, in {on_storage[0]}", storage=True)
    if len(evidence.unanswered) > 1:
        return Finding("", "no program starts on several of its nodes", storage=True)
    kinds = (
        (list(evidence.suspects), "its probes find fault with it"),
        (evidence.unanswered, "no program starts there"),
        (stopped, "its tasks there are stopped"),
        (stuck, "its tasks there are stuck in the kernel"),
        (_missed_by_nccl(evidence), "NCCL misses its ranks there"),
        (_behind_for_nccl(evidence), "NCCL finds its ranks there behind the others"),
        (_waited_for(evidence), "a rank sleeps there, while those of every other node spin"),
    )
    for nodes, why in kinds:
        if len(nodes) == 1:
            return Finding(nodes[0], why)
    return Finding("", "the evidence points at no single node")


def _missed_by_nccl(evidence: Evidence) -> list[str]:
    errors = evidence.ras.partition("\nErrors\n")[2].partition("\nWarnings\n")[0]
    return _nodes_called(_ON_NODE.findall(errors), evidence)


def _behind_for_nccl(evidence: Evidence) -> list[str]:
    """Return the nodes of the ranks that have launched fewer operations than others.

    NCCL lists the ranks of small groups only, whether those are behind or ahead.
    """
    behind = []
    for mismatch in evidence.ras.split(" operation counts\n")[1:]:
        groups: list[tuple[int, list[str]]] = []  # a count, and the listed nodes that have it
        for line in itertools.takewhile(_IN_A_MISMATCH.match, mismatch.splitlines()):
            if launched := _LAUNCHED.search(line):
                groups.append((int(launched[1] or 0), []))
            for _, nodes in groups[-1:]:
                nodes += _ON_NODE.findall(line)
        most = max((count for count, _ in groups), default=0)
        if any(count < most and not nodes for count, nodes in groups):
            return []  # many are behind
        behind += [node for count, nodes in groups if count < most for node in nodes]
    return _nodes_called(behind, evidence)


def _nodes_called(names: Iterable[str], evidence: Evidence) -> list[str]:
    """Return the nodes that have these names or addresses, or none if any is in doubt."""
    owners = [[node for node, own in evidence.names.items() if name in own] for name in set(names)]
    return sorted({each[0] for each in owners}) if all(len(each) == 1 for each in owners) else []


def _waited_for(evidence: Evidence) -> list[str]:
    """Return the nodes that have a sleeping rank, if all ranks of enough others spin.

    A rank spins while it waits in a collective, so one that spins alone may just be ahead.
    """
    spins = {node: _all_ranks_spin(tasks) for node, tasks in evidence.tasks.items() if tasks}
    return [node for node in spins if not spins[node]] if len(spins) >= _FEWEST_TO_COMPARE else []


def _all_ranks_spin(tasks: list[Task]) -> bool:
    launched = [task for task in tasks if not task.rank.startswith("s")] or tasks
    # A rank is its busiest process, which leaves out launchers, data loaders and loggers.
    busiest = {task.rank: task for task in sorted(launched, key=lambda task: task.cpu_time)}
    return all(task.spins for task in busiest.values())
