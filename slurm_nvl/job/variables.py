"""Slurm's variables in a job that has standbys, as they would be in a job of just some nodes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_nvl.files.places import CONFIG_VARIABLE
from slurm_nvl.job.run_files import REQUEUES
from slurm_nvl.model.hostlist import expand, fold_in_order
from slurm_nvl.model.protocol import NODES_VARIABLE, REQUEUE_VARIABLE

ATTEMPT = "SLURM_NVL_ATTEMPT"  # cli_filter.lua leaves any srun alone that has this

NODE_LISTS = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
NODE_COUNTS = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS")
_TASKS_BY_NODE = "SLURM_TASKS_PER_NODE"
# srun takes options from these, and so do SPANK plugins such as pyxis.
_OPTIONS = ("SLURM_", "SRUN_", "_SLURM_", "PYXIS_")
_NO_OPTIONS = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", CONFIG_VARIABLE, REQUEUE_VARIABLE)


class Seen(NamedTuple):
    """The job's nodes when the runner started the script, in Slurm's order."""

    working: Sequence[str]
    held: Sequence[str]
    old_steps: bool = False  # Slurm still counted steps of the script's last run


def seen_by_the_script(variables: Mapping[str, str]) -> Seen | None:
    """Return what the runner has told the script, or None if it has not started this job's."""
    job, *lists = variables.get(NODES_VARIABLE, "").split(" ")
    if len(lists) != 3 or job != variables.get("SLURM_JOB_ID"):
        return None
    return Seen(expand(lists[0]), expand(lists[1]), lists[2] == "1")


def for_the_script(
    variables: Mapping[str, str], working: Sequence[str], standby: int, old_steps: bool
) -> dict[str, str]:
    """Return the job's variables as if it had only its working nodes, and so no standbys."""
    found = of_nodes(variables, working)
    job, held = variables["SLURM_JOB_ID"], variables["SLURM_JOB_NODELIST"]
    found[NODES_VARIABLE] = f"{job} {fold_in_order(working)} {held} {old_steps:d}"
    for name in found.keys() & {"SLURM_JOB_SEGMENT_SIZE", "SLURM_SEGMENT_SIZE"}:
        found[name] = str(int(found[name]) - standby)
    found.setdefault(REQUEUES, variables.get("SLURM_RESTART_COUNT", "0"))
    found.pop(ATTEMPT, None)  # of the job that has submitted this one
    return found


def of_nodes(variables: Mapping[str, str], nodes: Sequence[str]) -> dict[str, str]:
    """Return the variables with these as the job's nodes. A new node is like the first old one."""
    found = dict(variables) | dict.fromkeys(NODE_LISTS, fold_in_order(nodes))
    found |= dict.fromkeys(NODE_COUNTS, str(len(nodes)))
    before = expand(variables.get("SLURM_JOB_NODELIST", ""))
    for name in variables.keys() & {_TASKS_BY_NODE, "SLURM_JOB_CPUS_PER_NODE"}:
        old = counts_in(variables[name])
        of_node = dict(zip(before, old, strict=False))
        counts = [of_node.get(node, old[0]) for node in nodes]
        found[name] = _written(counts)
        if name == _TASKS_BY_NODE:
            found |= dict.fromkeys(variables.keys() & TASK_COUNTS, str(sum(counts)))
    return found


def without_options(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a step of our own, on which none of the job's options may act."""
    kept = (name for name in variables if name in _NO_OPTIONS or not name.startswith(_OPTIONS))
    return {name: variables[name] for name in kept} | {ATTEMPT: "0"}


def counts_in(text: str) -> list[int]:
    """Return the number for each node in a list such as "4(x3),2"."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in found for _ in range(int(times or 1))]


def _written(counts: Sequence[int]) -> str:
    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
