"""Whether a silent node is ours to deal with, or is left to Slurm's time-out."""

from __future__ import annotations

from slurm_nvl.model.settings import Config
from slurm_nvl.model.snapshot import Job, Node, Snapshot
from slurm_nvl.policy.restart import restart_obstacle


def would_restart(node: Node, snapshot: Snapshot, config: Config) -> bool:
    """Whether every job on the node would go on elsewhere if the node were found dead."""

    def goes_on(job: Job) -> bool:
        keeps_its_script = not (job.batch and job.batch_host == node.name)
        swaps = job.has_standbys and job.may_resize and keeps_its_script
        return config.manages(job.partitions) and (swaps or not restart_obstacle(job, config))

    return all(map(goes_on, snapshot.occupants.get(node.name, ())))
