"""Keeps a job from staying COMPLETING for a minute after one of its nodes has died.

A step's slurmstepd processes report their end up a tree, and each waits 60 s or more for its
children. When a child's node is down, its ancestors keep the job COMPLETING for that long. So the
watcher on the parent's node sends the parent that report on the dead child's behalf.

Steps also end slowly on healthy nodes, so a node asks only about its job and its children, and
ever less often.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.slurm.backend import EXTERN_STEP, Backend
from slurm_nvl.slurm.stepd import FIRST_SPECIAL_STEP, StepDaemon, child_ranges, spool_of, steps_on

_POLL = 0.5
_LONGEST_GAP = 3  # seconds between the questions about one step
_log = logging.getLogger(__name__)


class _Step(NamedTuple):
    node: str
    socket: str
    job: int
    number: int


def release_steps_forever(
    nodes: Sequence[str], slurm: Backend, spool: Callable[[], str] | None = None
) -> None:
    """Free each step daemon here that waits for a dead child. `spool` returns SlurmdSpoolDir."""
    spool = spool or cache(partial(slurm.setting, "SlurmdSpoolDir"))
    waits: dict[_Step, _Wait] = {}
    while True:
        time.sleep(_POLL)
        try:
            ending = [step for node in nodes for step in _ending(node, spool())]
            waits = {step: waits.get(step) or _Wait(step, slurm) for step in ending}
            for wait in waits.values():
                with contextlib.suppress(OSError):  # it has ended meanwhile
                    wait.end_if_in_vain()
        except SlurmError as error:
            _log.debug("cannot look for stuck steps: %s", error)


def _ending(node: str, spool: str) -> Iterator[_Step]:
    """The node's step daemons whose own tasks are over."""
    for job, step, path in steps_on(node, spool_of(node, spool)):
        has_tree = step < FIRST_SPECIAL_STEP or step == EXTERN_STEP
        if has_tree and path.endswith(f"_{job}.{step}"):
            with contextlib.suppress(OSError), StepDaemon(path) as daemon:
                if daemon.is_ending():
                    yield _Step(node, path, job, step)


class _Wait:
    """One step daemon's wait for its children."""

    def __init__(self, step: _Step, slurm: Backend) -> None:
        self._step, self._slurm = step, slurm
        self._began = time.monotonic()
        self._due = self._began + _POLL / 2  # which is the next round: most have ended by then
        self._children: dict[str, range] | None = None  # by node: the ranks that it reports for

    def end_if_in_vain(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + min((now - self._began) / 4, _LONGEST_GAP)
        if self._children is None:
            self._children = self._find_children()
        if self._children == {}:
            self._due = math.inf
        elif self._children:
            self._release(self._children)

    def _find_children(self) -> dict[str, range] | None:
        """Return the ranks that each child node reports for, or None if Slurm does not say."""
        ranks = self._slurm.step_nodes(self._step.job, self._step.number)
        with StepDaemon(self._step.socket) as daemon:
            rank = daemon.rank()
        if ranks[rank : rank + 1] != (self._step.node,):
            return None
        return {ranks[child[0]]: child for child in child_ranges(rank, len(ranks))}

    def _release(self, children: dict[str, range]) -> None:
        step = self._step
        job = self._slurm.job(str(step.job))
        # A --no-kill job's other ranks may still be working.
        if not job or job.state != "COMPLETING":
            return
        # Slurm lists the nodes that it still waits for. Each other one is down or has finished.
        for name in children.keys() - job.nodes:
            if "down" in self._slurm.node(name).states:
                with StepDaemon(step.socket) as daemon:
                    daemon.report_ended(children[name], step.number)
                _log.info("step %s.%s no longer waits for %s", step.job, step.number, name)
            del children[name]
