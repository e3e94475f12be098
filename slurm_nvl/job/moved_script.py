"""A run of a batch script on another node than Slurm's, as the only task of a step.

Scripts take their own node for rank 0's, and some work there. So the runner moves a script whose
node has failed, or is a standby. It sends a ScriptOrder to the task's input, and then the signals.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping

from slurm_nvl.files import processes
from slurm_nvl.job.script import AGAIN, Script, block_signals, in_memory
from slurm_nvl.job.variables import without_options
from slurm_nvl.model.protocol import ScriptOrder

_OF_THE_NODE = (
    "SLURMD_NODENAME",
    "SLURM_TOPOLOGY_ADDR",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
)


def main() -> None:
    """Pass the input on, and end with the script's status.

    The script's parent leaves the task's process tree and group. A signal for the job's steps, such
    as that of --signal, would otherwise reach the script, and kill one that has no handler for it.
    """
    block_signals()
    ours, theirs = socket.socketpair()
    if not os.fork():
        if not os.fork():
            ours.close()
            os.setpgid(0, 0)
            code = _run_the_script(theirs)
            with contextlib.suppress(OSError):
                theirs.send(bytes([code if code >= 0 else 128 - code]))
        os._exit(0)
    theirs.close()
    ours.sendall(sys.stdin.buffer.readline())
    for work in (_pass_the_input_on, _pass_the_jobs_end_on):
        threading.Thread(target=work, args=(ours,), daemon=True).start()
    with contextlib.suppress(OSError):
        for status in ours.recv(1):
            os._exit(status)
    os._exit(AGAIN)


def _pass_the_input_on(parent: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while signals := sys.stdin.buffer.read(1):
            parent.sendall(signals)
        parent.shutdown(socket.SHUT_WR)


def _pass_the_jobs_end_on(parent: socket.socket) -> None:
    """Send SIGTERM as Slurm ends the job, since srun may pass on no more input by then."""
    with contextlib.suppress(OSError):
        while signal.sigwait({signal.SIGTERM}):
            if signal.sigtimedwait({signal.SIGCONT}, 0):
                parent.send(bytes([signal.SIGTERM]))


def _run_the_script(runner: socket.socket) -> int:
    messages = runner.makefile("rb")
    order = ScriptOrder(*json.loads(messages.readline()))
    variables = _on_this_node(order.variables)
    os.environ["PATH"] = order.path
    os.dup2(os.open(order.input, os.O_RDONLY), 0)
    words = [in_memory(os.fsencode(order.text)), *order.arguments]
    script = Script(words, variables, lambda: messages.read(1))

    # The script need not wait for these.
    from slurm_nvl.job.own_run import OwnRun
    from slurm_nvl.job.script_run import ScriptRun, see_through

    def watch() -> ScriptRun:
        return ScriptRun(script, OwnRun(variables, script, "slurm-nvl"), variables, order.gone)

    code = see_through(script, watch)
    script.stop()  # what it has left running would keep the step from ending
    return code


def _on_this_node(given: Mapping[str, str]) -> dict[str, str]:
    """Return the script's variables, with this node's values for those that depend on the node."""
    task = processes.environment_of("self")
    here = without_options(task) | {name: task[name] for name in task.keys() & _OF_THE_NODE}
    here |= {"HOSTNAME": socket.gethostname(), "SLURM_JOB_GPUS": task.get("SLURM_STEP_GPUS", "")}
    return {name: here.get(name, text) for name, text in given.items()}


if __name__ == "__main__":
    main()
