"""Gathering the evidence of a stall from the job's nodes, and saving it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from slurm_nvl.files.logs import printable
from slurm_nvl.files.programs import run_all
from slurm_nvl.files.text import file_errors, write_text
from slurm_nvl.model.errors import SlurmError
from slurm_nvl.model.evidence import Activity, Evidence, OutputFile, Task
from slurm_nvl.model.hostlist import fold
from slurm_nvl.model.protocol import EVIDENCE_STEP, ProbeRequest
from slurm_nvl.model.reports import found_suspect, report_in
from slurm_nvl.model.rules import FAILED, RETIRING, SUSPECT
from slurm_nvl.model.snapshot import Job
from slurm_nvl.policy.culprit import Finding
from slurm_nvl.slurm.own_job import OwnJob

_LIMIT = 20  # seconds for the step that looks


def gather(job: Job, slurm: OwnJob, window: float) -> Evidence:
    """Look at the job's tasks, while its nodes are probed. A failed one is the daemon's affair.

    Their activity is measured for `window` seconds, unless that is 0.
    """
    nodes = sorted(job.nodes.difference(job.swaps.left))
    evidence = Evidence(activity=dict.fromkeys(nodes))
    request = ProbeRequest(job.id, int(time.time()))
    threading.Thread(target=slurm.nodes_refusing, args=(job, request), daemon=True).start()
    ((_, result),) = run_all({"look": [*_step(job, nodes), str(window)]}, _LIMIT + 1.5 * window)
    read_lines(result.output, nodes, evidence)
    evidence.errors = result.errors[-2000:]
    if result.status is None:
        evidence.unanswered = [node for node in nodes if node not in evidence.names]
    with contextlib.suppress(SlurmError):
        for name, node in slurm.nodes(f"--nodes={fold(nodes)}").items():
            said = report_in(node.comment, FAILED) or report_in(node.comment, RETIRING)
            if said or found_suspect(node.comment) or node.drained_by_us:
                evidence.suspects[name] = said or report_in(node.comment, SUSPECT) or node.reason
    return evidence


def _step(job: Job, nodes: list[str]) -> list[str]:
    count = len(nodes)
    where = [f"--jobid={job.id}", f"--nodelist={fold(nodes)}", f"--nodes={count}"]
    light = [f"--ntasks={count}", "--overlap", "--gres=none", "--cpus-per-task=1", "--mpi=none"]
    plain = ["--cpu-bind=none", "--chdir=/", "--input=none", "--kill-on-bad-exit=0", "--wait=0"]
    program = [sys.executable, "-I", "-m", "slurm_nvl.job.look"]
    return ["srun", *where, *light, *plain, f"--job-name={EVIDENCE_STEP}", *program]


def read_lines(output: str, nodes: list[str], evidence: Evidence) -> None:
    """Add the lines of job/look.py to `evidence`, and skip any that a site's TaskProlog prints."""
    known = set(nodes)
    for line in output.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            node, kind, *values = json.loads(line)
            if node not in known:
                continue
            if kind == "task":
                evidence.tasks.setdefault(node, []).append(Task(*values))
            elif kind == "activity":
                evidence.activity[node] = Activity(*values)
            elif kind == "output":
                evidence.outputs.append(OutputFile(*values))
            elif kind == "ras":
                evidence.ras += f"{''.join(values)}\n"
            elif kind == "names":
                evidence.names[node] = values


def save(path: Path, heading: str, finding: Finding, evidence: Evidence) -> None:
    lines = [heading, finding.sentence, ""]
    lines += [f"{node}: its probes report {said}" for node, said in evidence.suspects.items()]
    lines += [f"{node}: no answer" for node in evidence.unanswered]
    lines += [f"{node}: {_in_words(each)}" for node, each in evidence.activity.items() if each]
    for node, tasks in sorted(evidence.tasks.items()):
        lines += [f"{node}: {_describe(task)}" for task in tasks]
    for title, text in (("NCCL's RAS report:", evidence.ras), ("srun said:", evidence.errors)):
        lines += ["", title, *text.splitlines()] if text.strip() else []
    write_text(path, "".join(f"{printable(line)}\n" for line in lines), 0o600)


def tell(outputs: Sequence[str], text: str) -> None:
    """Append a line to the job's errors, or else its output. Raise FileError if the disk fails."""
    for path in [Path(each) for each in outputs if os.path.isfile(each)][-1:]:
        with file_errors(path, "write"), open(path, "a") as file:
            print(f"slurm-nvl: {printable(text)}", file=file, flush=True)
            os.fsync(file.fileno())


def _in_words(activity: Activity) -> str:
    return (
        f"each second, {activity.network} bytes on the network, {activity.storage} read or written "
        f"and {activity.page_faults} page faults; {activity.busy_processes} busy processes; "
        f"{activity.busy_gpus} busy GPUs; GPU memory in use {activity.gpu_memory}% of the time"
    )


def _describe(task: Task) -> str:
    doing = f"waits in {task.waits_in}" if task.waits_in else "waits"
    if task.stuck_in:
        doing = f"is stuck in {task.stuck_in}"
    elif task.stopped or task.spins:
        doing = "is stopped" if task.stopped else "runs"
    who = f"{task.name} (process {task.pid}, step {task.step}, rank {task.rank.removeprefix('s')})"
    return f"{who} {doing}, after {task.age:.0f} s and {task.cpu_time:.0f} s of CPU time"
