"""Whether a job that has gone quiet is at work, by signs that need no help from it.

Each threshold is meant to be above what an idle node shows. A sign that errs makes a hung job look
busy, and so never has one restarted.
"""

from __future__ import annotations

from slurm_nvl.model.evidence import Activity

# A second:
_NETWORK, _STORAGE = 256_000, 64_000  # bytes
_PAGE_FAULTS = 100
# A GPU that waits in a collective is fully used, and hardly touches its memory.
_GPU_MEMORY = 3  # percent of the time


def is_at_work(activity: Activity) -> bool:
    return (
        activity.network >= _NETWORK
        or activity.storage >= _STORAGE
        or activity.page_faults >= _PAGE_FAULTS
        or activity.gpu_memory >= _GPU_MEMORY
        or activity.collectives
    )


def may_be_computing(activity: Activity) -> bool:
    """Whether a process is busy that does not wait for a GPU. It may work, or only spin."""
    return activity.busy_processes > activity.busy_gpus
