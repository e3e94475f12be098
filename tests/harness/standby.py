"""A job with standbys whose tasks record where they run."""

from __future__ import annotations

from harness.cluster import Cluster, wait
from slurm_nvl.lab.layout import USER_HOME
from slurm_nvl.model.marks import Marks

# Each task logs its start. It exits with 0 at SIGUSR2, and when its job is told to finish.
TASK = """#!/bin/bash
trap 'echo saved >>saved-$SLURM_JOB_ID; exit 0' USR2
run=${SLURM_RESTART_COUNT:-0}.${SLURM_NVL_ATTEMPT:-0}
echo $run $SLURM_NODEID $SLURMD_NODENAME $EPOCHREALTIME >>starts-$SLURM_JOB_ID
exec 3<>never
until [ -e finish-$SLURM_JOB_ID ]; do read -t 1 -u 3; done
exit 0
"""
TASKS = "/bin/bash .*/task.sh"  # a pattern of their command lines
SCRIPT = "#!/bin/bash\nnvl-srun ./task.sh\n"
UNCHANGED = "#!/bin/bash\nsrun ./task.sh\n"


def install_task(cluster: Cluster) -> None:
    cluster.write(f"{USER_HOME}/task.sh", TASK, "755")
    cluster.run("sh", "-c", "[ -p never ] || mkfifo never")


class StandbyJob:
    def __init__(
        self,
        cluster: Cluster,
        *options: str,
        nodes: int,
        standby: int = 1,
        script: str = SCRIPT,
        ranks: int = 0,
    ) -> None:
        """`ranks` is the number of nodes that run the task, if not all do."""
        install_task(cluster)
        self._cluster, self._nodes = cluster, ranks or nodes
        flags = (f"-N{nodes}", f"--nvl-standby={standby}", *options)
        self.id = cluster.submit(*flags, script=script, using="nvl-sbatch")
        self.first = self.ranks("0.0")
        self.held = cluster.job(self.id).nodes
        self.standbys = sorted(self.held.difference(self.first))

    def starts(self) -> dict[str, dict[int, tuple[str, float]]]:
        """By "restarts.attempt" and by rank: the node, and when its task started."""
        found: dict[str, dict[int, tuple[str, float]]] = {}
        for line in self._cluster.read(f"{USER_HOME}/starts-{self.id}").splitlines():
            run, rank, node, time = line.split()
            found.setdefault(run, {})[int(rank)] = node, float(time)
        return found

    def ranks(self, run: str, limit: float = 60) -> list[str]:
        """Waits until all of that run's tasks have started."""

        def whole() -> list[str]:
            started = self.starts().get(run, {})
            nodes = [started[rank][0] for rank in sorted(started)]
            return nodes if len(nodes) == self._nodes else []

        return wait(f"the tasks of run {run} of job {self.id}", whole, limit)

    def working(self) -> set[str]:
        return self._cluster.tasks(TASKS)

    def wait_until_without(self, *nodes: str) -> None:
        """Waits until their swaps are closed. The job may still hold them."""

        def closed() -> bool:
            swaps = Marks.parse(self._cluster.job(self.id).comment).swaps
            return set(nodes) <= set(swaps.left) and not swaps.leaving

        wait(f"job {self.id} to go on without {nodes}", closed)

    def finish(self) -> None:
        self._cluster.run("touch", f"finish-{self.id}")
        self._cluster.wait_state(self.id, "COMPLETED")
