"""What a node can learn of its own jobs without fetching the whole queue."""

from __future__ import annotations

from collections.abc import Callable

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.stepd import spool_of, steps_on


class LocalJobs:
    def __init__(self, node: str, slurm: Backend, spool: Callable[[], str]) -> None:
        """`spool` returns SlurmdSpoolDir, or "" if Slurm is to be asked for it."""
        self._node, self._slurm, self._spool = node, slurm, spool
        self._spans: dict[int, bool | None] = {}  # by job, so that each costs one call

    def span_nodes(self) -> bool | None:
        """Return whether a job with a step here has other nodes too. None if none is known here."""
        try:
            spool = spool_of(self._node, self._spool() or self._slurm.setting("SlurmdSpoolDir"))
            jobs, known = {job for job, _, _ in steps_on(self._node, spool)}, self._spans
            self._spans = {job: known[job] if job in known else self._ask(job) for job in jobs}
        except (SlurmError, OSError):
            return None
        return max((spans for spans in self._spans.values() if spans is not None), default=None)

    def _ask(self, number: int) -> bool | None:
        job = self._slurm.job(str(number))
        return None if job is None else job.size > 1 or bool(job.het_leader)
