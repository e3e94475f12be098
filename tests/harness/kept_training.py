"""programs/train_kept.py as a job, with the recipes of docs/users/kept-folders.md."""

from __future__ import annotations

import itertools
import time

from harness import pytorch
from harness.cluster import Cluster, wait
from harness.pytorch import LoggedStep
from harness.service import recipe
from slurm_nvl.lab.layout import USER_HOME

STEPS, LOCAL_EVERY = 75, 5  # as in the program
PLAIN, MANAGED, NONE = "with_torch_save", "with_the_manager", "none"

_SCRIPT = """#!/bin/bash
export MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=$((20000 + SLURM_JOB_ID)) PYTHONPATH=/opt/nvrx
srun --kill-on-bad-exit=1 sh -c \\
  'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NNODES exec python train_kept.py $SLURM_JOB_NAME {}'
"""
_LIMIT = 240  # seconds
_names = (f"training{number}" for number in itertools.count())


def install(cluster: Cluster) -> None:
    pytorch.install(cluster)
    for name, words in ((PLAIN, "torch.save"), (MANAGED, "manager")):
        cluster.write(f"{USER_HOME}/{name}.py", recipe(words, "kept-folders", "python"))


class Training:
    def __init__(
        self, cluster: Cluster, module: str, *options: str, timeout: int = 60, waits_after: int = 0
    ) -> None:
        """`timeout` is the collectives'. The first run goes no further than step `waits_after`."""
        self._cluster, self._name = cluster, next(_names)
        cluster.run("mkdir", self._name)
        flags = ["-J", self._name, *options, *["--nvl-keep=/dev/shm"] * (module != NONE)]
        script = _SCRIPT.format(f"{module} {timeout} {waits_after}")
        self.id = cluster.submit(*flags, script=script, using="nvl-sbatch")

    def until(self, number: int) -> list[LoggedStep]:
        """Wait for this step, and return all so far."""

        def reached() -> list[LoggedStep]:
            time.sleep(0.1)
            steps = pytorch.logged_steps(self._cluster, self._name)
            return steps if steps and steps[-1].number >= number else []

        try:
            return wait(f"step {number}", reached, _LIMIT)
        except TimeoutError as error:
            raise TimeoutError(f"{error}: {self._cluster.output(self.id)[-3000:]}") from None


def restart_in(steps: list[LoggedStep]) -> tuple[LoggedStep, int]:
    """Return the first step after the job's one restart, and the number that it had lost."""
    pairs = itertools.pairwise(steps)
    ((last, first),) = [(a, b) for a, b in pairs if a.process_began != b.process_began]
    return first, last.number - first.number + 1
