"""Leaving a request for a probe on each node of a job, with sbcast.

No step is started for this: one that is killed while it launches delays the job's end.
"""

from __future__ import annotations

import re

from slurm_nvl.files.checks import ChecksFolder
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.protocol import ProbeRequest
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.commands import CommandBackend

COPY_LIMIT = 3  # seconds, for a node that does not answer
_HAS_IT_ALREADY = "File exists"

# Until this release a job's sbcast can crash its step manager, under auth/slurm. Before 25.11.2 and
# 25.05.6 it also hangs a controller that cannot look the job's owner up, which then releases its
# locks twice: see _slurm_rpc_job_sbcast_cred.
_SAFE_FOR_A_JOB_SINCE = (25, 11, 6)


class Sbcast(CommandBackend):
    def nodes_refusing(self, job: Job, request: ProbeRequest) -> frozenset[str]:
        """Send the request as the job's owner, and return the nodes that may lack it.

        Where that could do harm, this node's watcher sends it, if there is one.
        """
        try:
            if self._version < _SAFE_FOR_A_JOB_SINCE:
                return job.nodes - ChecksFolder().pass_on(request, limit=3 * self._timeout)
        except SlurmError:
            return job.nodes
        component = f"{job.het_leader}+{int(job.id) - int(job.het_leader or 0)}"
        return self._send(request, job, f"--jobid={component if job.het_leader else job.id}")

    def nodes_refusing_root(self, job: Job, request: ProbeRequest) -> frozenset[str]:
        """Send the request as root, with a credential that has nothing to do with the job."""
        return self._send(request, job, "--no-allocation", f"--nodelist={fold(job.nodes)}")

    def _send(self, request: ProbeRequest, job: Job, *target: str) -> frozenset[str]:
        # Anyone may write to that folder, and with --force slurmd would follow a link in it.
        options = (f"--timeout={COPY_LIMIT}", "--send-libs=no", *target)
        try:
            # Only the name is read, but sbcast sends nothing for a file with no bytes.
            done = self._attempt("sbcast", *options, __file__, ChecksFolder().path_of(request))
        except SlurmError:
            return job.nodes
        errors = dict(re.findall(r"REQUEST_FILE_BCAST\(([^)]+)\): (.*)", done.stderr))
        if done.returncode and job.nodes.isdisjoint(errors):
            return job.nodes
        return job.nodes & {node for node in errors if errors[node] != _HAS_IT_ALREADY}
