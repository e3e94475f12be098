"""Inside a job: where its ranks really are, and whether a group is cut."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from slurm_nvl.job.variables import counts_in, seen_by_the_script
from slurm_nvl.model.errors import SlurmError, UsageError
from slurm_nvl.model.hostlist import expand, fold
from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job
from slurm_nvl.policy.ranks import Cut, cuts, gpu_ranks
from slurm_nvl.policy.segments import default_unit
from slurm_nvl.policy.swaps.lineup import Lineup
from slurm_nvl.slurm.backend import Backend
from slurm_nvl.slurm.stepd import FIRST_SPECIAL_STEP


@dataclass(frozen=True)
class Place:
    node: str
    rack: str
    segment: int


@dataclass(frozen=True)
class Layout:
    places: list[Place]  # in the order of SLURM_NODEID
    group: int  # GPUs
    cuts: list[Cut]

    def variables(self, node: str) -> dict[str, str]:
        """Return variables for launchers: lists indexed by SLURM_NODEID, and `node`'s entries."""
        found = {
            "SLURM_NVL_RACKS": ",".join(place.rack for place in self.places),
            "SLURM_NVL_SEGMENTS": ",".join(str(place.segment) for place in self.places),
        }
        for place in (place for place in self.places if place.node == node):
            found |= {"SLURM_NVL_RACK": place.rack, "SLURM_NVL_SEGMENT": str(place.segment)}
        return found


def layout(
    environment: Mapping[str, str], group: int | None, config: Config, slurm: Backend
) -> Layout:
    """Return where this job's nodes are, and which of its groups are cut.

    `group` overrides what the job declared. With neither, whole segments are checked.
    """
    job_id = environment.get("SLURM_JOB_ID")
    job = slurm.job(job_id) if job_id else None
    if not job or not job.on_nodes:
        raise UsageError("this is not inside a running job: call it from the job's script")
    step = environment.get("SLURM_STEP_ID", "")
    if step.isdigit() and int(step) < FIRST_SPECIAL_STEP:
        tasks = _step_tasks(environment)
    elif job.has_standbys and not seen_by_the_script(environment):
        tasks = _supervised_tasks(job, slurm)
    else:
        tasks = slurm.launch_order()
    nodes = list(dict.fromkeys(tasks))
    rack_of = {node: rack.name for rack in slurm.racks(set(nodes)) for node in rack.nodes}
    if stray := set(nodes) - rack_of.keys():
        raise SlurmError(f"{fold(stray)} is in no block, so its rack is unknown: tell your admin")
    shape = config.shape_of(job.partitions[0]) or config.rack
    gpus = int(environment.get("SLURM_GPUS_ON_NODE") or 0) or shape.gpus_per_node
    unit = len(nodes) if len(nodes) <= shape.slice else default_unit(len(nodes), shape.slice)
    segment, ranks = job.marks.segment - job.marks.standby or unit, gpu_ranks(tasks, gpus)
    group = group or job.marks.group or segment * max(1, len(ranks) // len(nodes))
    places = [Place(node, rack_of[node], index // segment) for index, node in enumerate(nodes)]
    return Layout(places, group, cuts(ranks, rack_of, group))


def _supervised_tasks(job: Job, slurm: Backend) -> list[str]:
    """Return the node of each task, as nvl-srun places them where plain srun is refused."""
    lineup = Lineup(slurm.racks(job.ran_on), job.ran_on, job.marks, job.shunned)
    lineup.drop([*job.swaps.left, *job.swaps.leaving, *sorted(job.lost_nodes)])
    return [node for node in lineup.working for _ in range(job.marks.tasks or 1)]


def _step_tasks(environment: Mapping[str, str]) -> list[str]:
    """Return the node of each task of this step, from the environment.

    Every task of the step runs this, so it must not start another step to ask Slurm.
    """
    each = counts_in(environment["SLURM_STEP_TASKS_PER_NODE"])
    nodes = expand(environment["SLURM_STEP_NODELIST"])
    tasks = [node for node, count in zip(nodes, each, strict=False) for _ in range(count)]
    mine = environment["SLURMD_NODENAME"]
    if any(tasks[int(task)] != mine for task in environment["SLURM_GTIDS"].split(",")):
        raise UsageError("this step's tasks are not in block order: call it from the job's script")
    return tasks
