"""A job that has answered its checkpoint signal by submitting itself again.

The new job goes on with the work, so a requeue would have it done twice at once.
"""

from __future__ import annotations

import contextlib
import os

from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm.own_job import OwnJob


def hand_over(job: Job, slurm: OwnJob, since: float) -> bool:
    """Keep the job from restarting, and return True, if it has submitted its heir since `since`.

    A job whose script went on running has been requeued by now, and so is cancelled.
    """
    session = os.getsid(0)  # the step daemon's, which the script had too
    if not (heir := slurm.heir_of(job, session, max(since, job.marks.run))):
        return False
    if job.on_nodes:
        slurm.forbid_requeue(job)
    else:
        slurm.cancel(job)
    with contextlib.suppress(SlurmError, OSError):
        if os.path.isfile(path := slurm.errors_file(job)):
            with open(path, "a") as errors:
                errors.write(f"slurm-nvl: this job has submitted job {heir}, so is not restarted\n")
    return True
