"""The step that a supervisor is asked for, and srun's arguments and variables for it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slurm_nvl.model.errors import UsageError
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.protocol import SUPERVISED

ATTEMPT = "SLURM_NVL_ATTEMPT"

# The job's sizes count its standbys, and srun would take them, and --no-kill, for the step's.
_JOB_SIZES = (
    *("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_NPROCS", "SLURM_NTASKS"),
    *("SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU", "SLURM_GPUS", "SLURM_DISTRIBUTION"),
    *("SLURM_SEGMENT_SIZE", "SLURM_NO_KILL"),
)
# Slurm numbers a step's nodes by their names, so its SLURM_NODEID would change for survivors.
_ON_EACH_NODE = (
    "export SLURM_NVL_NODE_RANK=$((SLURM_PROCID / $1)); "
    'export SLURM_NODEID=$SLURM_NVL_NODE_RANK; unset SLURM_HOSTFILE; shift; exec "$@"'
)


@dataclass(frozen=True)
class StepRequest:
    """The step that nvl-srun was asked for. Each count is 0 if it was not given."""

    srun: str  # the path of the real one
    options: Sequence[str]  # as typed, but for the counts and the name
    command: Sequence[str]
    name: str = ""
    nodes: int = 0
    tasks: int = 0
    tasks_per_node: int = 0
    reads_input: bool = True  # srun passes on its own standard input

    def shape(self, working: int, jobs_tasks_per_node: int) -> tuple[int, int]:
        """Return the step's node count and tasks per node. It runs on the first ranks."""
        if self.nodes > working:
            raise UsageError(
                f"--nodes is {self.nodes}, and the job has {working} beside its standbys: "
                "leave --nodes out"
            )
        if not self.tasks:
            return self.nodes or working, self.tasks_per_node or jobs_tasks_per_node or 1
        wanted = self.tasks // self.tasks_per_node if self.tasks_per_node else working
        nodes = max(1, min(self.nodes or wanted, self.tasks, working))
        if self.tasks % nodes or self.tasks_per_node not in (0, self.tasks // nodes):
            raise UsageError(
                f"{self.tasks} tasks cannot be shared equally by {nodes} working nodes: "
                "give --ntasks-per-node, and leave --ntasks out"
            )
        return nodes, self.tasks // nodes


class Launcher:
    def __init__(self, request: StepRequest, environment: Mapping[str, str], repeats: bool) -> None:
        """Unless it `repeats`, the step's name has the daemon requeue the job at a fault."""
        self._request, self._suffix = request, SUPERVISED if repeats else ""
        self._environment = {k: v for k, v in environment.items() if k not in _JOB_SIZES}
        self._hosts = os.memfd_create("hosts")  # which leaves no file behind if we are killed

    def step(
        self, nodes: Sequence[str], each: int, attempt: int
    ) -> tuple[list[str], dict[str, str]]:
        """Write the host file, whose line i gets task i, and return srun's words and variables."""
        request = self._request
        os.ftruncate(self._hosts, 0)
        os.pwrite(self._hosts, "".join(f"{node}\n" * each for node in nodes).encode(), 0)
        name = (request.name or os.path.basename(request.command[0])) + self._suffix
        ours = [f"--job-name={name}", f"--ntasks={len(nodes) * each}", "--distribution=arbitrary"]
        # Slurm counts a killed step's GPUs as taken until its dead node has answered.
        ours += ["--overlap", "--open-mode=append"] if attempt else ["--overlap"]
        shell = ["/bin/sh", "-c", _ON_EACH_NODE, "nvl-srun", str(each)]
        variables = {
            "SLURM_HOSTFILE": f"/proc/{os.getpid()}/fd/{self._hosts}",
            ATTEMPT: str(attempt),
            "SLURM_NVL_NNODES": str(len(nodes)),
            "SLURM_NVL_FIRST_NODE": nodes[0],
        }
        words = [request.srun, *request.options, *ours, *shell, *request.command]
        return words, self._environment | variables

    def warm_up(self, standbys: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return a step that runs the standbys' Prolog, which may put them in an IMEX domain."""
        count = len(standbys)
        sizes = [f"--nodelist={fold(standbys)}", f"--nodes={count}", f"--ntasks={count}"]
        quiet = ["--overlap", "--quiet", "--input=none", "--output=none", "--mpi=none"]
        words = [self._request.srun, *sizes, *quiet, f"--job-name=standbys{SUPERVISED}"]
        return [*words, "/bin/true"], self._environment | {ATTEMPT: "0"}
