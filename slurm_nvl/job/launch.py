"""The steps that we start in a job with standbys: srun's arguments and variables for each."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from slurm_nvl.job.variables import ATTEMPT, NODE_COUNTS, NODE_LISTS, TASK_COUNTS, without_options
from slurm_nvl.model.errors import SlurmError, UsageError
from slurm_nvl.model.hostlist import fold, fold_in_order, natural
from slurm_nvl.model.protocol import (
    KEEP_STEP,
    OLD_TASKS_STEP,
    SCRIPT_STEP,
    SUPERVISED,
    WARM_UP_STEP,
)

# srun would take these for the step's own, and a host file goes with none of them.
_KEPT_FROM_SRUN = (
    *("SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU", "SLURM_GPUS", "SLURM_DISTRIBUTION"),
    *("SLURM_SEGMENT_SIZE", "SLURM_NO_KILL"),
    "SLURM_MEM_PER_CPU",  # with which even --overlap finds no CPU beside a step that has them all
)
# Our own options put these in the tasks' environment.
_SET_BY_SRUN = ("SLURM_HOSTFILE", "SLURM_ARBITRARY_NODELIST", "SLURM_JOB_NAME")
_OLD_TASKS_END = 30  # seconds
_ODD = "SLURM_NVL_ODD_"  # and a number: a variable whose name a shell would drop it for
# srun looks for a command in the working folder too.
_FIND_THE_COMMAND = (
    'command -v "$1" >/dev/null || [ ! -x "./$1" ] || { nvl=./$1; shift; set -- "$nvl" "$@"; }'
)


@dataclass(frozen=True)
class StepRequest:
    """The step that nvl-srun was asked for. Each count is 0 if it was not given."""

    srun: str  # the path of the real one
    options: Sequence[str]  # as typed, but for those below
    command: Sequence[str]
    name: str = ""
    nodes: int = 0
    tasks: int = 0
    tasks_per_node: int = 0
    reads_input: bool = True  # srun passes on its own standard input
    nodelist: Collection[str] = ()
    exclude: Collection[str] = ()
    relative: int | None = None
    exports: bool = True  # the tasks get all of the script's variables
    container_name: str = ""  # pyxis's

    def shape(self, usable: int, jobs_tasks_per_node: int) -> tuple[int, int]:
        """Return the step's node count and tasks per node, if it may use so many nodes."""
        if self.nodes > usable or not usable:
            chosen = self.nodelist or self.exclude or self.relative
            has = f"its other options leave {usable}" if chosen else f"the job works on {usable}"
            raise UsageError(f"the step needs {self.nodes or 1} nodes, and {has}: ask for fewer")
        if not self.tasks:
            return self.nodes or usable, self.tasks_per_node or jobs_tasks_per_node or 1
        wanted = self.tasks // self.tasks_per_node if self.tasks_per_node else usable
        nodes = max(1, min(self.nodes or wanted, self.tasks, usable))
        if self.tasks % nodes or self.tasks_per_node not in (0, self.tasks // nodes):
            raise UsageError(
                f"{self.tasks} tasks cannot be shared equally by {nodes} working nodes: "
                "give --ntasks-per-node, and leave --ntasks out"
            )
        return nodes, self.tasks // nodes


class Launcher:
    def __init__(self, request: StepRequest, variables: Mapping[str, str], repeats: bool) -> None:
        """Unless it `repeats`, the step's name tells the daemon that no one starts it again."""
        self._request, self._suffix = request, SUPERVISED if repeats else ""
        self._variables = dict(variables)
        self._hosts = os.memfd_create("hosts")  # which leaves no file behind if we are killed

    def step(
        self, nodes: Sequence[str], others: Sequence[str], each: int, attempt: int
    ) -> tuple[list[str], dict[str, str]]:
        """Write the host file, whose line i gets task i, and return srun's words and variables.

        `others` are the rest of the job's working nodes.
        """
        request = self._request
        os.ftruncate(self._hosts, 0)
        os.pwrite(self._hosts, "".join(f"{node}\n" * each for node in nodes).encode(), 0)
        name = (request.name or os.path.basename(request.command[0])) + self._suffix
        ours = [f"--job-name={name}", f"--ntasks={len(nodes) * each}", "--distribution=arbitrary"]
        # Slurm counts a killed step's GPUs as taken until its dead node has answered. --overlap can
        # lose GPUs before 26.05.3, but by _cores_on_gres only in a job of one node.
        ours += ["--overlap", "--open-mode=append"] if attempt else ["--overlap"]
        if attempt and request.container_name and ":" not in request.container_name:
            # pyxis would otherwise enter the old step's container, which is dying.
            ours.append(f"--container-name={request.container_name}:no_exec")
        left_out = (*_KEPT_FROM_SRUN, *NODE_COUNTS, *TASK_COUNTS, *NODE_LISTS)
        variables = {k: v for k, v in self._variables.items() if k not in left_out}
        odd = [f"{k}={v}" for k, v in variables.items() if not re.fullmatch(r"(?a)(?!\d)\w+", k)]
        carried = {f"{_ODD}{n}": text for n, text in enumerate(odd) if request.exports}
        variables |= carried | {
            "SLURM_HOSTFILE": f"/proc/{os.getpid()}/fd/{self._hosts}",
            ATTEMPT: str(attempt),
            "SLURM_NVL_NNODES": str(len(nodes)),
            "SLURM_NVL_FIRST_NODE": nodes[0],
        }
        shell = ["/bin/sh", "-c", self._on_each_node(nodes, others, each, carried), "nvl-srun"]
        return [request.srun, *request.options, *ours, *shell, *request.command], variables

    def follow(self, old: str, new: str) -> None:
        """Have MASTER_ADDR name the new node if it names the old, as scripts work it out once."""
        given = self._variables.get("MASTER_ADDR", "")
        with contextlib.suppress(OSError):
            if given and (given.partition(".")[0] == old or given == socket.gethostbyname(old)):
                self._variables["MASTER_ADDR"] = new

    def _on_each_node(
        self, nodes: Sequence[str], others: Sequence[str], each: int, carried: Collection[str]
    ) -> str:
        """Return shell commands that give a task the variables of a plain srun, and then start it.

        Slurm sorts a step's nodes by name, whatever their ranks, and launchers take the first
        of a list for rank 0.
        """
        request, names = self._request, (*_KEPT_FROM_SRUN, *_SET_BY_SRUN)
        wanted = {name: self._variables[name] for name in names if name in self._variables}
        wanted |= dict.fromkeys(NODE_LISTS, fold_in_order([*nodes, *others]))
        wanted["SLURM_STEP_NODELIST"] = fold_in_order(nodes)
        wanted["SLURM_JOB_NUM_NODES"] = str(len(nodes) + len(others))
        wanted["SLURM_DISTRIBUTION"] = "block" if each > 1 else "cyclic"
        if request.name:
            wanted["SLURM_JOB_NAME"] = request.name
        if request.tasks_per_node:
            wanted["SLURM_NTASKS_PER_NODE"] = str(each)
        lines = [
            f"export SLURM_NVL_NODE_RANK=$((SLURM_PROCID / {each}))",
            "export SLURM_NODEID=$SLURM_NVL_NODE_RANK",
            f"unset {' '.join(names)}",
            "export " + " ".join(f"{name}={shlex.quote(text)}" for name, text in wanted.items()),
            _FIND_THE_COMMAND,
        ]
        if "MASTER_ADDR" not in self._variables:  # enroot's PyTorch hook sets it, before this runs
            by_name = min(nodes, key=natural)
            lines.append(f'[ "$MASTER_ADDR" != {by_name} ] || MASTER_ADDR={nodes[0]}')
        if carried:  # such as the functions that bash exports
            values = " ".join(f'"${name}"' for name in carried)
            lines += [f'set -- env -- {values} "$@"', f"unset {' '.join(carried)}"]
        return "; ".join([*lines, 'exec "$@"'])


def warm_standbys_up(standbys: Sequence[str], variables: Mapping[str, str]) -> None:
    """Start a step that runs the standbys' Prolog, which may put them in an IMEX domain."""
    if standbys:
        quiet = ["--input=none", "--output=none", "/bin/true"]
        words = ["srun", *_on_each_of(standbys, WARM_UP_STEP), *quiet]
        _start(words, variables, subprocess.DEVNULL, subprocess.DEVNULL)


def start_a_moved_script(node: str, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start the step of moved_script.py. It has all that the job has of that node."""
    program = [sys.executable, "-I", "-m", "slurm_nvl.job.moved_script"]
    words = ["srun", *_on_each_of([node], SCRIPT_STEP), "--whole", "--cpu-bind=none", *program]
    return _start(words, variables, subprocess.PIPE, None)


def start_keepers(nodes: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start the step of keep/keeper.py. It takes none of the job's share of any node."""
    program = [sys.executable, "-I", "-m", "slurm_nvl.job.keep.keeper"]
    shares = ["--whole", "--cpu-bind=none", "--mem=0", "--gres=none"]
    options = [*_on_each_of(nodes, KEEP_STEP), *shares, "--chdir=/", "--kill-on-bad-exit=1"]
    return _start(["srun", *options, *program], variables, subprocess.PIPE, subprocess.PIPE)


def old_tasks_end(
    nodes: Sequence[str], steps: Collection[int], spool: str, variables: Mapping[str, str]
) -> bool:
    """Run old_tasks.py on these nodes, and return whether the steps have no task left there."""
    program = [sys.executable, "-I", "-m", "slurm_nvl.job.old_tasks", spool, str(_OLD_TASKS_END)]
    words = ["srun", *_on_each_of(nodes, OLD_TASKS_STEP), "--chdir=/", *program, *map(str, steps)]
    srun = _start(words, variables, subprocess.DEVNULL, subprocess.DEVNULL)
    try:
        return srun.wait(2 * _OLD_TASKS_END) == 0
    except subprocess.TimeoutExpired:
        srun.kill()
        return False


def _on_each_of(nodes: Sequence[str], name: str) -> list[str]:
    sizes = [f"--nodelist={fold(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    return [*sizes, "--overlap", "--quiet", "--mpi=none", f"--job-name={name}"]


def _start(
    words: Sequence[str], variables: Mapping[str, str], source: int, output: int | None
) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        os.setpgid(0, 0)  # so that no signal to the script's group reaches it
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    # The job's own PATH may lack Slurm's commands, and its options are not for these steps.
    path, variables = shutil.which(words[0]), without_options(variables)
    try:
        return subprocess.Popen(
            words,
            executable=path,
            env=variables,
            stdin=source,
            stdout=output,
            stderr=subprocess.STDOUT if output else None,
            preexec_fn=prepare,
        )
    except OSError as error:
        raise SlurmError(f"cannot run {words[0]}: {error.strerror}") from None
