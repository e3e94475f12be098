"""EpilogSlurmctld, for a site that runs the daemon from cron: recover a fenced job at once."""

from __future__ import annotations

import os
import sys

from slurm_nvl.policy.job_end import Move, decide, told_to_an_epilog

if __name__ == "__main__":
    end = told_to_an_epilog(os.environ)._replace(preempted=False)
    if decide(end, grace=float(sys.argv[1])).move is Move.FENCE:
        from slurm_nvl.daemon.early_run import start_a_run  # slow to import, and rarely needed

        start_a_run(os.environ["SLURM_JOB_ID"])
