"""Keeps a job from staying COMPLETING for a minute after one of its nodes has died.

A step's slurmstepd processes report their end up a tree, and each waits 60 s or more for its
children. When a child's node is down, its ancestors keep the job COMPLETING for that long. So the
watcher on the parent's node sends the parent that report on the dead child's behalf.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.stepd import FIRST_SPECIAL_STEP, StepDaemon, child_ranges, spool_of, steps_on

_POLL = 0.5
_log = logging.getLogger(__name__)


def release_steps_forever(nodes: Sequence[str], slurm: Backend) -> None:
    spool, earlier = "", set[tuple[str, str, int, int]]()
    while True:
        time.sleep(_POLL)
        try:
            spool = spool or slurm.setting("SlurmdSpoolDir")
            ending = {step for node in nodes for step in _ending(node, spool)}
            waiting, earlier = ending & earlier, ending
            down = slurm.down_nodes() if waiting else set()
            for step in waiting if down else ():
                with contextlib.suppress(OSError):  # it has ended meanwhile
                    _release(*step, down, slurm)
        except SlurmError as error:
            _log.debug("cannot look for stuck steps: %s", error)


def _ending(node: str, spool: str) -> Iterator[tuple[str, str, int, int]]:
    """The node's step daemons whose own tasks are over."""
    for job, step, path in steps_on(node, spool_of(node, spool)):
        if step < FIRST_SPECIAL_STEP and path.endswith(f"_{job}.{step}"):
            with contextlib.suppress(OSError), StepDaemon(path) as daemon:
                if daemon.is_ending():
                    yield node, path, job, step


def _release(node: str, path: str, job_id: int, step: int, down: set[str], slurm: Backend) -> None:
    job = slurm.job(str(job_id))
    if not job or job.state != "COMPLETING":  # a --no-kill job's other ranks may still be working
        return
    ranks = slurm.step_nodes(job_id, step)
    with StepDaemon(path) as daemon:
        rank = daemon.rank()
        if ranks[rank : rank + 1] != (node,):
            return
        for child in child_ranges(rank, len(ranks)):
            if ranks[child[0]] in down:
                daemon.report_ended(child, step)
                _log.info("step %s.%s no longer waits for %s", job_id, step, ranks[child[0]])
