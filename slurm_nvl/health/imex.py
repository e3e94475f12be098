"""What ``nvidia-imex-ctl -N`` prints, as signals. Many sites start IMEX only for a job."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_nvl.model.rules import Signal

# This node's address is between stars. So is a status or a cell that has just changed.
_NODE = re.compile(r"^Node #(\d+) ([*-]) \S+(?: \*)? - \*?(\w+)", re.M)
_NO_ANSWER = re.compile("(failed|unable) to (connect|read|open)|connection refused", re.I)
_CONNECTED = "C"


class _Domain:
    def __init__(self, text: str) -> None:
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
        self.state = "".join(re.findall(r"^Domain State: ?(\w+)", text, re.M)[-1:])
        nodes = _NODE.findall(text)
        self.statuses = {number: status for number, _, status in nodes}
        self.own = next((number for number, mark, _ in nodes if mark == "*"), "")
        self.stopped = (
            self.statuses.get(self.own) == "UNAVAILABLE"
            or self.state == "DOWN"
            or bool(_NO_ANSWER.search(text) and not self.state)
        )
        heading, _, rows = text.rpartition("Nodes From\\To")[2].partition("\n")
        numbers = heading.split()
        self._cells = {  # by the node that a connection is from, and the one that it is to
            (source, target): cell
            for source, cells in re.findall(r"^(\d+) (.*)", rows, re.M)
            for target, cell in zip(numbers, cells.replace("*", "").split(), strict=False)
        }

    def _is_connected(self, number: str) -> bool:
        both_ways = ((self.own, number), (number, self.own))
        return all(self._cells.get(way, _CONNECTED) == _CONNECTED for way in both_ways)

    def cut_off(self) -> bool:
        """Whether this node is on the smaller side of a split. Both ends see a bad connection."""
        others = [target for source, target in self._cells if source == self.own != target]
        ready = [number for number in others if self.statuses.get(number) == "READY"]
        reached = sum(map(self._is_connected, ready))
        return 2 * (reached + 1) <= len(ready) + 1


def is_stopped(text: str) -> bool:
    return _Domain(text).stopped


def read_imex(text: str, busy: bool, spans_nodes: bool | None = None) -> Iterator[Signal]:
    """Yield IMEX's signal. With `spans_nodes` unknown, a one-node domain means one-node jobs."""
    domain = _Domain(text)
    if spans_nodes is None:
        spans_nodes = len(domain.statuses) != 1
    if domain.stopped:
        name = "imex-stopped-in-job" if busy and spans_nodes else "imex-stopped"
        yield Signal(name, "IMEX is not running")
    elif domain.cut_off():
        yield Signal("imex-cut-off", "IMEX on this node is cut off from the other nodes")
    elif domain.state == "DEGRADED":
        yield Signal("imex-degraded", "IMEX lacks some other node")
    elif domain.state != "UP":
        yield Signal("unreadable-imex", "nvidia-imex-ctl gives no domain state")
